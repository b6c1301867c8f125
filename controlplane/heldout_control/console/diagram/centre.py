"""What the centre gave the job, how it cleaned up, and the hosts on which the parts run."""

import re
from dataclasses import replace

from heldout.formats.record import Member
from heldout_control.console.diagram import control_plane, data_plane
from heldout_control.console.diagram.facts import REPORTED, Basis, Fact, Part, event, member
from heldout_control.console.diagram.known import Known

_CONTROLLER = re.compile(rb"^SlurmctldHost = ([\w.-]{1,253})", re.MULTILINE)


def facts(k: Known) -> list[Fact]:
    """List the run's site, allocation, exit code, runtime, duration and scheduler configuration."""
    job, seen, run = k.run.job, k.e.observed, k.e.run
    label = "Scheduler configuration" if k.simulated else "Slurm configuration"
    site, code, config = Fact("Site"), Fact("Exit code"), Fact(label)
    runtime, duration = Fact("Runtime"), Fact("Duration")
    if k.e.site and k.e.prolog:
        name = f"{k.e.site.name} (kind {k.e.site.kind}, level {k.e.level})"
        site = Fact("Site", name, member(Member.CERTIFICATE))
    elif k.e.plan:
        site = Fact("Site", k.e.plan.body.site, member(Member.PLAN, "planned"))
    if job and job.exit_code and k.ended:  # Slurm prints 0:0 for a job that has not ended
        code = Fact("Exit code", job.exit_code, k.scheduled, "status:signal")
    if job and job.config:
        config = Fact(label, job.config, member(Member.SCHEDULER_CONFIG, "logged"), digest=True)
    if seen:
        runtime = Fact("Runtime", f"{seen.runtime.name} {seen.runtime.version}", k.seen)
    if run:
        length = f"{run.body.minutes} min, rounded down" if run.body.minutes else "under a minute"
        duration = Fact("Duration", length, member(Member.RUN))
    return [site, _allocation(k), code, runtime, duration, config]


def wipe(k: Known) -> Part:
    """Draw the epilog's wipe, with each step that its receipt reports."""
    name, signed = "Epilog's wipe", member(Member.RECEIPT)
    if k.e.receipt:
        body = k.e.receipt.body
        steps = {
            "Processes ended": body.processes_ended,
            "Files overwritten": body.files_overwritten,
            "Memory unmounted": body.unmounted,
        }
        done = tuple(
            Fact(step, "yes" if held else "NO", signed, tone="plain" if held else "bad")
            for step, held in steps.items()
        )
        if body.clean:
            return Part(name, "completed", signed, "node memory was wiped", done)
        return Part(name, "failing", signed, "node memory was NOT wiped", done)
    if k.discredited or k.silent:
        return Part(name, note="no receipt that verifies")
    if k.ended and (k.e.prolog or "started" in k.run):
        return Part(name, "failing", event("recorded"), "no receipt: the node may not be wiped")
    if k.ended:
        return Part(name, "not running", event("recorded"), "no job was seen to start")
    if k.wiping:
        return Part(name, "moving", REPORTED, "no receipt yet")
    return Part(name, "pending", k.latest, "follows the job")


def hosts(k: Known, console_host: str) -> list[Fact]:
    """List the hosts. Each fact's label names some parts, and its value is where they run."""
    here = Basis("reported")
    broker, scheduler = Fact("Key broker"), Fact(control_plane.scheduler_name(k))
    if k.e.terms:
        whose = f"the {k.e.terms.body.key_holder}'s host"
        broker = Fact("Key broker", whose, member(Member.TERMS, "planned"))
    if named := _CONTROLLER.search(k.e.content.get(Member.SCHEDULER_CONFIG, b"")):
        logged = member(Member.SCHEDULER_CONFIG, "logged")
        scheduler = Fact(scheduler.label, named[1].decode(), logged)
    kernel = f"kernel {k.e.prolog.body.kernel}" if k.e.prolog else ""
    return [
        Fact("Console, gate, ledger", console_host, here, "as you reached it"),
        broker,
        Fact("Courier", note="no evidence names its host"),
        scheduler,
        replace(data_plane.node(k), label="Harness, relay, model", note=kernel),
    ]


def _allocation(k: Known) -> Fact:
    label, job, e = "Allocation", k.run.job, k.e
    for name, body in (
        (Member.RECEIPT, e.receipt and e.receipt.body),
        (Member.REQUEST if e.request else Member.RUN, e.observed),
        (Member.PROLOG, e.prolog and e.prolog.body),
    ):
        if body and body.other_jobs:
            saw = f"the node saw job {', '.join(body.other_jobs)}"
            return Fact(label, "shared", member(name), saw, "bad")
    if job and job.node:
        if job.exclusive:
            return Fact(label, f"{job.node}, exclusive", k.scheduled, job.sharing)
        return Fact(label, f"{job.node}, shared", k.scheduled, job.sharing, "bad")
    if e.plan:
        return Fact(label, "one exclusive node", member(Member.PLAN, "planned"))
    return Fact(label)
