"""The whole page of a run as one value. No disk, network or clock."""

from dataclasses import dataclass

from heldout.formats.record import Member
from heldout.reasons import explain
from heldout.scores import in_words
from heldout.verdict.result import Verdict
from heldout_control.console.diagram import (
    advice,
    boundary,
    centre,
    control_plane,
    data_plane,
    timeline,
)
from heldout_control.console.diagram.facts import REPORTED, Fact, Link, Part, Tone, event, member
from heldout_control.console.diagram.known import LATE_RELEASE, Known
from heldout_control.ledger.run_state import State

_HEADLINES: dict[State, str] = {
    "admitted": "Admitted",
    "queued": "Queued",
    "starting": "Starting",
    "awaiting-key": "Awaiting the key",
    "running": "Running",
    "stopping": "Stopping",
}


@dataclass(frozen=True, kw_only=True)
class Picture:
    """Everything that the template of a run's page shows."""

    headline: str
    tone: Tone
    why: str
    faults: list[str]
    simulated: bool
    silent: bool
    unreported: bool
    ended: bool
    unwitnessed: bool
    stoppable: bool
    word: str
    data_path: Fact
    job: Fact
    allocation: Fact
    next_steps: list[str]
    model_name: str | None
    has_job: bool
    start_log: bool  # whether the page can show it
    isolation: Fact
    probes: Fact
    harness: Part
    socket: Link
    relay: Part
    loopback: Link
    model: Part
    branches: list[data_plane.Branch]
    ways_out: list[Link]
    spool: Link
    control: list[Part | Link]
    centre: list[Fact]
    wipe: Part
    hosts: list[Fact]
    timeline: list[timeline.Step]
    metrics: list[Fact]
    verdict: Verdict | None


def draw(k: Known, console_host: str) -> Picture:
    """Turn what is known of a run into the contents of its page."""
    headline, tone, why = _headline(k)
    scores = in_words(k.verdict.metrics) if k.verdict else {}
    return Picture(
        headline=headline,
        tone=tone,
        why=why,
        faults=k.faults,
        simulated=k.simulated,
        silent=k.silent,
        unreported=k.run.state == "admitted" and not k.report,
        ended=k.ended,
        unwitnessed=k.unwitnessed,
        stoppable=not k.ended and "stopping" not in k.run,
        word=_whose_word(k),
        data_path=_data_path(k),
        job=_job(k),
        allocation=_allocation(k),
        next_steps=advice.next_steps(k),
        model_name=k.e.plan.body.tested.label if k.e.plan else None,
        has_job="submitting" in k.run or bool(k.run.job),
        start_log=Member.START_LOG in k.e.digests and not k.run.offer,
        isolation=boundary.isolation(k),
        probes=boundary.probes(k),
        harness=data_plane.part(k, "harness"),
        socket=data_plane.socket(k),
        relay=data_plane.part(k, "relay"),
        loopback=data_plane.loopback(k),
        model=data_plane.part(k, "model"),
        branches=data_plane.branches(k),
        ways_out=boundary.ways_out(k),
        spool=control_plane.spool(k),
        control=control_plane.row(k),
        centre=centre.facts(k),
        wipe=centre.wipe(k),
        hosts=centre.hosts(k, console_host),
        timeline=timeline.steps(k.run),
        metrics=[Fact(name, words, member(Member.RUN)) for name, words in scores.items()],
        verdict=k.verdict,
    )


def _headline(k: Known) -> tuple[str, Tone, str]:
    if k.discredited:
        return "NOT VERIFIED", "bad", ""
    if k.unwitnessed:
        why = (
            "Not verified yet: too few of the witnesses that the trust file requires have cosigned "
            "the record. No other check failed. The outcome and any score follow once they have."
        )
        return "Awaiting witnesses", "warn", why
    if verdict := k.verdict:
        if verdict.outcome == "succeeded":
            return "Succeeded, verified", "good", ""
        if verdict.reason == "cancelled":
            by = k.run.stop.detail if k.run.stop else "at the site, through its scheduler"
            return "Cancelled", "warn", f"The run was cancelled{' ' if by else ''}{by}."
        return str(verdict.outcome).capitalize(), "bad", f"{verdict.reason}: {verdict.message}"
    if stop := (k.e.denial.body if k.e.denial else k.run.stop):
        return "Stopping", "warn", f"{stop.reason}: {explain(stop.reason, stop.detail)}"
    return "Wiping" if k.wiping else _HEADLINES[k.run.state], "plain", ""


def _data_path(k: Known) -> Fact:
    """Open from the key's release until a clean receipt."""
    label, receipt = "Data path", k.e.receipt
    signed = member(Member.RECEIPT)
    if k.released:
        since = member(Member.RELEASE) if k.e.release else event("released")
        if receipt and receipt.body.clean:
            return Fact(label, "closed", signed, "the node signed a clean wipe", "good")
        if receipt:
            return Fact(label, "open", signed, "the wipe FAILED: data may remain", "bad")
        if k.ended:
            return Fact(label, "open", since, "no wipe receipt verifies: data may remain", "bad")
        return Fact(label, "open", since, "the node has the key; no wipe yet", "warn")
    if k.discredited:
        return Fact(label, note="the record does not verify", tone="bad")
    basis = member(Member.DENIAL) if k.e.denial else k.latest
    unwiped = centre.wipe(k).state == "failing"
    if "lapsed" in k.run:
        if unwiped:
            return Fact(
                label, "never opened", event("lapsed"), f"{LATE_RELEASE}; no clean wipe", "bad"
            )
        return Fact(label, "closed", event("lapsed"), LATE_RELEASE)
    if unwiped:
        return Fact(label, "never opened", basis, "no key, but no clean wipe either", "bad")
    return Fact(label, "closed", basis, "no key was released" if k.ended else "no key released yet")


def _allocation(k: Known) -> Fact:
    label, job = "Node", k.run.job
    if not (job and job.node):
        if k.ended or not k.e.plan:
            return Fact(label, "none", k.latest, "the run got no node")
        return Fact(label, "exclusive", member(Member.PLAN, "planned"), "once one is free")
    others = k.e.receipt.body.other_jobs if k.e.receipt else []
    if job.exclusive and not others:
        return Fact(label, "exclusive", k.scheduled, f"{job.node}, for this job alone", "good")
    return Fact(label, "shared", member(Member.RECEIPT) if others else k.scheduled, job.node, "bad")


def _job(k: Known) -> Fact:
    label, job = "Job state", k.run.job
    if not job:
        if "submitting" in k.run:
            return Fact(label, note="the scheduler has named no job")
        return Fact(
            label, "no job", k.latest, "never submitted" if k.ended else "not yet submitted"
        )
    where = f"job {job.id}" + (f" on {job.node}" if job.node else "")
    if k.silent:
        return Fact(label, note=f"{where} was last logged as {job.state}")
    if k.wiping:
        return Fact(label, "wiping", REPORTED, where)
    if k.run.state == "queued" and k.report and k.report.pending_reason:
        return Fact(label, "pending", REPORTED, f"{where}: {k.report.pending_reason}")
    state = job.state.lower().replace("_", " ")
    tone: Tone = "bad" if k.ended and job.state != "COMPLETED" else "plain"
    return Fact(label, state, k.scheduled, where, tone)


def _whose_word(k: Known) -> str:
    e = k.e
    if k.discredited:
        return "This rests on nobody's word: the record does not verify against this trust file."
    if k.simulated:
        rests = "This rests on the word of whoever ran the simulator"
    elif not (e.site and e.prolog):
        rests = "This rests on the operator's word: the ledger holds nothing that a node signed"
    elif e.level == "centre":
        what = "a throw-away lab, not a centre" if e.site.kind == "lab" else "not on hardware"
        rests = (
            f"The node's state rests on the key of site {e.site.name} ({what}), and the "
            "scheduler's on the operator's word"
        )
    else:
        rests = "The node's state rests on the operator's word"
    if e.terms and not e.terms.body.data.files:
        return f"{rests}. The data is public: nothing is held out."
    holder = f" The {e.terms.body.key_holder} holds the data key." if e.terms else ""
    return f"{rests}.{holder}"
