"""The parts that never hold the data, in the order in which a run passes them."""

from dataclasses import replace

from heldout.formats.record import Member
from heldout_control.console.diagram.facts import (
    REPORTED,
    Basis,
    Fact,
    Link,
    LinkState,
    Part,
    event,
    member,
)
from heldout_control.console.diagram.known import LATE_RELEASE, Known


def row(k: Known) -> list[Part | Link]:
    """Draw the control plane's parts and the links between them, from console to scheduler."""
    key = _link(k, "Key", k.released)
    if "denied" in k.run:
        key = Link("Key", "no run", event("denied"))
    return [
        Part("Console", "ready", Basis("reported"), "reads the ledger"),
        _gate(k),
        Link("Plan", "closed", event(k.run.first.kind)),
        _ledger(k),
        _link(k, "Request", "requested" in k.run),
        _broker(k),
        key,
        _courier(k),
        _link(k, "Job", bool(k.run.job)),
        _scheduler(k),
    ]


def spool(k: Known) -> Link:
    """Draw the link between the control plane and the node."""
    return _link(k, "Spool", "started" in k.run)


def scheduler_name(k: Known) -> str:
    """Return the scheduler's label, which says whether it is simulated."""
    return "Simulated scheduler" if k.simulated else "Slurm controller"


def _link(k: Known, name: str, used: bool) -> Link:
    if k.silent and used:
        return Link(name)
    state: LinkState = "connected" if used else "not yet connected"
    if k.ended:
        state = "closed" if used else "no run"
    return Link(name, state, k.latest)


def _gate(k: Known) -> Part:
    if stop := k.run.first.stop:
        return Part("Gate", "failing", event("refused"), f"refused the plan: {stop.reason}")
    facts = (Fact("Plan", "signed", member(Member.PLAN)),) if k.e.plan else ()
    return Part("Gate", "completed", event("admitted"), "admitted the plan", facts)


def _ledger(k: Known) -> Part:
    facts = (Fact("Events", str(len(k.run.events)), k.latest),)
    if k.discredited:
        return Part("Ledger", "failing", k.latest, "its record does not verify", facts)
    if k.unwitnessed:
        return Part("Ledger", "pending", k.latest, "its record awaits witnesses", facts)
    if k.ended:
        return Part("Ledger", "completed", member(Member.CHECKPOINT), "holds the record", facts)
    return Part("Ledger", "ready", k.latest, "no record yet", facts)


def _broker(k: Known) -> Part:
    name, e = "Key broker", k.e
    if e.release:
        part = Part(
            name, "completed", member(Member.RELEASE), f"key release {e.release.body.number}"
        )
    elif e.denial:
        part = Part(name, "failing", member(Member.DENIAL), f"refused: {e.denial.body.reason}")
    elif "lapsed" in k.run:
        part = Part(name, "completed", event("lapsed"), LATE_RELEASE)
    elif k.released or "denied" in k.run or k.discredited:
        part = Part(name, note="no answer that verifies")
    elif k.ended or k.run.stop:
        part = Part(name, "not running", k.latest, "gave no key")
    elif "requested" in k.run:
        part = Part(name, "pending", event("requested"), "its answer is awaited")
    else:
        part = Part(name, "pending", k.latest, "not yet asked")
    if not e.terms:
        return replace(part, facts=(Fact("Run by"),))
    run_by = Fact("Run by", e.terms.body.key_holder, member(Member.TERMS))
    return replace(part, facts=(run_by, _model_key(k)) if k.run.offer else (run_by,))


def _model_key(k: Known) -> Fact:
    """What the provider's broker has answered."""
    name, e = "Model's key", k.e
    if e.model_release:
        return Fact(name, f"release {e.model_release.body.number}", member(Member.MODEL_RELEASE))
    if e.model_denial:
        return Fact(name, "refused", member(Member.MODEL_DENIAL))
    if "model-released" in k.run or "model-denied" in k.run:
        return Fact(name)
    return Fact(name, "awaited" if k.run.state == "awaiting-key" else "not given", k.latest)


def _courier(k: Known) -> Part:
    name = "Courier"
    if k.ended:
        if "submitting" in k.run or k.run.job:
            return Part(name, "completed", k.latest, "carried the run to the site")
        return Part(name, "not running", k.latest)
    if k.silent:
        said = f"silent; last said: {k.report.doing}" if k.report else "never heard"
        return Part(name, "failing", REPORTED, said)
    if k.report:
        return Part(name, "moving", REPORTED, k.report.doing)
    return Part(name, "pending", k.latest, "not yet heard")


def _scheduler(k: Known) -> Part:
    name, job = scheduler_name(k), k.run.job
    if not job:
        facts = (Fact("Job"), Fact("Partition"))
        if "submitting" in k.run and (k.ended or k.silent):
            return Part(name, note="no job was seen", facts=facts)
        return Part(name, "not running" if k.ended else "pending", k.latest, facts=facts)
    facts = (Fact("Job", job.id, k.scheduled), Fact("Partition", job.partition, k.scheduled))
    if k.silent or (k.ended and job.state == "UNKNOWN"):
        return Part(name, facts=facts)
    if k.ended:
        return Part(name, "completed", k.scheduled, "", facts)
    return Part(name, "moving" if "started" in k.run else "pending", k.scheduled, "", facts)
