"""Decides what the courier does next for one run. Every function here is pure.

In each step `run_driver` asks three questions in turn, and carries out each answer before it asks
the next: `status_actions`, `next_action` and `deadline_action`.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from heldout import slurm
from heldout.formats.record import Job, Member
from heldout_control.ledger.run_state import Run
from heldout_control.scheduler.base import Status

GRACE_SECONDS = 600  # for a job to end once it is overdue or cancelled, or a site to come back

# "gone" is a failure that has outlasted the grace.
SiteState = Literal["answers", "fails", "gone"]


@dataclass(frozen=True)
class TimeLimits:
    """A run's limits, in seconds."""

    queue: int  # from admission until the job starts
    submit: int  # for a job to appear after its submission
    job: int  # from the job's start until its end


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What this courier knows of a run, beyond the run's events in the ledger."""

    limits: TimeLimits
    unsent: bool = False  # its job has yet to be submitted
    rejected: bool = False  # the scheduler refused the submission
    asked: bool = False  # the scheduler was asked in this step
    fresh: bool = False  # and it has answered
    status: Status | None = None  # the job, in the scheduler's last answer
    ended: Job | None = None  # the job, once it is known to have ended
    outstayed: bool = False  # this courier itself has watched the job past its limit and the grace
    site: SiteState = "answers"  # in the last step that tried it
    messages: frozenset[str] | None = None  # in the spool; None unless just looked at
    recorded: bool = False


class Do(Enum):
    """The things that a courier can do for a run."""

    NOTHING = auto()
    SUBMIT = auto()  # take the next step of staging, claiming and submitting
    CANCEL = auto()  # ask the scheduler to end the job
    LOG_JOB = auto()  # log the job's submission and start, and note its end
    REPORT_STATUS = auto()  # say that the job is queued or starting
    LOOK_FOR_JOB = auto()  # wait for the scheduler to say whether there is one
    GIVE_UP_ON_JOB = auto()  # record that it was never submitted, or was lost
    ATTEND = auto()  # carry the key request and its answer, and report progress
    COLLECT = auto()  # gather the ended job's evidence, and have the run recorded
    LOOK_AT_SPOOL = auto()  # list the run's messages, and decide again
    ASSUME_ENDED = auto()  # treat the job as ended, though the scheduler has not said so
    STOP = auto()  # log that the run is stopping, for `reason`
    RECORD_NOW = auto()  # have the run recorded with whatever evidence can be had


@dataclass(frozen=True)
class Wait:
    """Holds an action back until the courier has watched one cause for so many seconds."""

    cause: str
    seconds: int


@dataclass(frozen=True)
class Action:
    """One thing to do, at once or after a wait."""

    do: Do
    reason: str = ""
    after: Wait | None = None


NOTHING = Action(Do.NOTHING)


def was_restored(run: Run) -> bool:
    """Whether the run was open in a ledger that was restored from a backup."""
    return bool(run.stop and run.stop.reason == "ledger-restored")


def past_queue_deadline(run: Run, queue_seconds: int, now: int) -> bool:
    """Whether the run was admitted too long ago for its job to start now."""
    return now > run.first.time + queue_seconds


def newly_started(run: Run, status: Status) -> bool:
    """Whether the job has left the queue, and the ledger does not say so yet."""
    return status.state != "PENDING" and "started" not in run


def status_actions(run: Run, seen: Seen) -> list[Action]:
    """Return what the scheduler's answer in this step calls for, in order."""
    status = seen.status
    if seen.unsent or not (status and seen.fresh):
        return []
    actions, finished = [], slurm.is_finished(status.state)
    if run.stop and not finished and status.state != "COMPLETING":
        actions.append(Action(Do.CANCEL))
    if not seen.ended and (newly_started(run, status) or finished or not run.job):
        actions.append(Action(Do.LOG_JOB))
    return actions


def next_action(run: Run, seen: Seen) -> Action:
    """Return the run's main work in this step."""
    if seen.unsent:
        return Action(Do.SUBMIT)
    if seen.ended:
        return Action(Do.COLLECT)
    if "started" in run:
        # This needs no scheduler, so a job gets its key while the controller is down.
        return Action(Do.ATTEND)
    if seen.status:
        return Action(Do.REPORT_STATUS)
    if run.job:
        return NOTHING
    # After a crash the job is looked for by its nonce, and never submitted again.
    if not seen.fresh:
        return Action(Do.LOOK_FOR_JOB)
    if seen.rejected or was_restored(run):
        return Action(Do.GIVE_UP_ON_JOB)
    return Action(Do.GIVE_UP_ON_JOB, after=Wait("submit", seen.limits.submit))


def deadline_action(run: Run, seen: Seen, now: int) -> Action:
    """Return what a deadline that has passed calls for. `now` is the control plane's time."""
    if not _deadlines_apply(seen):
        return NOTHING
    if run.stop:
        return Action(Do.RECORD_NOW, after=Wait("stop", GRACE_SECONDS))
    if started := run.events.get("started"):
        overdue = run.job and now > started.time + seen.limits.job + GRACE_SECONDS
        return _when_overdue(seen) if overdue else NOTHING
    if past_queue_deadline(run, seen.limits.queue, now):
        return _when_queued_too_long(seen)
    return NOTHING


def _deadlines_apply(seen: Seen) -> bool:
    """A deadline is acted on only with what the site says, or fails to say, in this very step."""
    if not seen.asked:
        return False
    if seen.site == "answers":
        # Once the job has ended only the record is left, and the plane may take its time.
        return bool(seen.status) and not (seen.ended or seen.recorded)
    # A courier that comes back before the site does must not end every overdue run.
    return seen.site == "gone"


def _when_overdue(seen: Seen) -> Action:
    """The scheduler keeps the time limit, so a late clock alone proves nothing of the job."""
    if seen.ended:
        return Action(Do.STOP, "spool-error") if seen.fresh else NOTHING
    still_runs = seen.fresh and seen.status and not slurm.is_finished(seen.status.state)
    if not still_runs:
        if seen.messages is None:
            return Action(Do.LOOK_AT_SPOOL)
        if Member.RECEIPT in seen.messages:  # it ended while the scheduler was away
            return Action(Do.ASSUME_ENDED)
    return Action(Do.STOP, "job-timeout") if seen.outstayed else NOTHING


def _when_queued_too_long(seen: Seen) -> Action:
    if seen.fresh and seen.status:
        just_started = seen.status.state != "PENDING"
    elif seen.messages is None:
        return Action(Do.LOOK_AT_SPOOL)
    else:
        just_started = Member.PROLOG in seen.messages
    return Action(Do.STOP, "queue-timeout", Wait("start", GRACE_SECONDS) if just_started else None)
