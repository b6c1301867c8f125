"""The courier's decisions, as tables from a run and what was seen of it to the action."""

import pytest

from heldout.formats.ledger import Event
from heldout.formats.record import Job, Member, Stop
from heldout_control.courier import decisions
from heldout_control.courier.decisions import GRACE_SECONDS as GRACE
from heldout_control.courier.decisions import NOTHING, Action, Do, Seen, TimeLimits, Wait
from heldout_control.ledger.run_state import Run
from heldout_control.scheduler.base import Status

LIMITS = TimeLimits(queue=10_000, submit=60, job=1000)
ADMITTED_AT, STARTED_AT = 100, 5000
QUEUE_END, JOB_END = ADMITTED_AT + LIMITS.queue, STARTED_AT + LIMITS.job + GRACE
JOB = Job(
    scheduler="slurm",
    id="7",
    state="RUNNING",
    exit_code=None,
    partition="sealed",
    node="n1",
    exclusive=True,
    sharing="",
    config=None,
)


def run(*kinds, stop=None):
    def event(kind, **fields):
        time = ADMITTED_AT if kind == "admitted" else STARTED_AT
        job = JOB if kind in ("submitted", "started") else None
        where = {"ciphertext": "c" * 64, "terms": "d" * 64, "run": 1}
        return Event(kind=kind, time=time, job=job, **where, **fields)

    events = {kind: event(kind) for kind in ("admitted", *kinds)}
    if stop:
        events["stopping"] = event("stopping", stop=Stop(reason=stop))
    return Run(number=1, events=events)


NEW, CLAIMED = run(), run("submitting")
QUEUED, STARTED = run("submitting", "submitted"), run("submitting", "submitted", "started")
CANCELLED = run("submitting", "submitted", "started", stop="cancelled")
RESTORED = run(stop="ledger-restored")


def answered(state=None, **fields):
    """The scheduler has answered in this step. Without a state, it does not list the job."""
    status = state and Status("7", state, "None")
    return Seen(**{"limits": LIMITS, "asked": True, "fresh": True, "status": status} | fields)


def unasked(state=None, **fields):
    return answered(state, asked=False, fresh=False, **fields)


def gone(state=None, **fields):
    """The scheduler has failed for longer than the grace, and again in this step."""
    return answered(state, **{"fresh": False, "site": "gone"} | fields)


def table(rows):
    return pytest.mark.parametrize("row", rows.values(), ids=list(rows))


@table(
    {
        "a new job": (CLAIMED, answered("PENDING"), [Do.LOG_JOB]),
        "still queued": (QUEUED, answered("PENDING"), []),
        "just started": (QUEUED, answered("RUNNING"), [Do.LOG_JOB]),
        "still running": (STARTED, answered("RUNNING"), []),
        "finished": (STARTED, answered("COMPLETED"), [Do.LOG_JOB]),
        "an unknown state is not an end": (STARTED, answered("NOVEL"), []),
        "its end is known": (STARTED, answered("COMPLETED", ended=JOB), []),
        "an old answer": (QUEUED, unasked("RUNNING"), []),
        "not listed": (STARTED, answered(), []),
        "not sent": (NEW, answered("RUNNING", unsent=True), []),
        "stopped": (CANCELLED, answered("RUNNING"), [Do.CANCEL]),
        "stopped, in its epilog": (CANCELLED, answered("COMPLETING"), []),
        "stopped and finished": (CANCELLED, answered("CANCELLED"), [Do.LOG_JOB]),
        "found after a restore": (RESTORED, answered("RUNNING"), [Do.CANCEL, Do.LOG_JOB]),
    }
)
def test_what_the_schedulers_answer_calls_for(row):
    of, seen, expected = row
    assert decisions.status_actions(of, seen) == [Action(do) for do in expected]


@table(
    {
        "new": (NEW, answered(unsent=True), Action(Do.SUBMIT)),
        "a claim in doubt": (CLAIMED, answered(unsent=True), Action(Do.SUBMIT)),
        "claimed, no answer yet": (CLAIMED, unasked(), Action(Do.LOOK_FOR_JOB)),
        "claimed, no job": (CLAIMED, answered(), Action(Do.GIVE_UP_ON_JOB, "", Wait("submit", 60))),
        "rejected": (CLAIMED, answered(rejected=True), Action(Do.GIVE_UP_ON_JOB)),
        "rejected, no answer yet": (CLAIMED, unasked(rejected=True), Action(Do.LOOK_FOR_JOB)),
        "rejected, yet there": (
            CLAIMED,
            answered("PENDING", rejected=True),
            Action(Do.REPORT_STATUS),
        ),
        "restored, no job": (RESTORED, answered(), Action(Do.GIVE_UP_ON_JOB)),
        "queued": (QUEUED, answered("PENDING"), Action(Do.REPORT_STATUS)),
        "taken over, no answer yet": (QUEUED, unasked(), NOTHING),
        "started": (STARTED, answered("RUNNING"), Action(Do.ATTEND)),
        "started, scheduler down": (STARTED, gone(), Action(Do.ATTEND)),
        "ended": (STARTED, answered(ended=JOB), Action(Do.COLLECT)),
        "ended in the queue": (QUEUED, answered("CANCELLED", ended=JOB), Action(Do.COLLECT)),
    }
)
def test_the_next_action(row):
    of, seen, expected = row
    assert decisions.next_action(of, seen) == expected


LOOK, RECORD = Action(Do.LOOK_AT_SPOOL), Action(Do.RECORD_NOW, after=Wait("stop", GRACE))
EMPTY, PROLOG, RECEIPT = frozenset(), frozenset({Member.PROLOG}), frozenset({Member.RECEIPT})


@table(
    {
        "running": (answered("RUNNING"), RECORD),
        "the scheduler was not asked": (unasked("RUNNING"), NOTHING),
        "no job is listed": (answered(), NOTHING),
        "only the record is left": (answered("CANCELLED", ended=JOB), NOTHING),
        "recorded": (answered("RUNNING", recorded=True), NOTHING),
        "the site has only just failed": (gone("RUNNING", site="fails"), NOTHING),
        "the site is gone": (gone(), RECORD),
        "the site is gone, and the job ended": (gone(ended=JOB), RECORD),
        "the site is gone, and was not asked": (gone(asked=False), NOTHING),
    }
)
def test_the_deadline_of_a_stopped_run(row):
    seen, expected = row
    assert decisions.deadline_action(CANCELLED, seen, STARTED_AT) == expected


JOB_TIMEOUT = Action(Do.STOP, "job-timeout")


@table(
    {
        "late by the clock alone": (answered("RUNNING"), NOTHING),
        "watched for too long": (answered("RUNNING", outstayed=True), JOB_TIMEOUT),
        "an old answer": (gone("RUNNING", outstayed=True), LOOK),
        "finished, but not described": (gone("COMPLETED", fresh=True, outstayed=True), LOOK),
        "a receipt": (gone(messages=RECEIPT, outstayed=True), Action(Do.ASSUME_ENDED)),
        "no receipt, late by the clock alone": (gone(messages=PROLOG), NOTHING),
        "no receipt, watched for too long": (gone(messages=PROLOG, outstayed=True), JOB_TIMEOUT),
        "ended, spool gone": (gone(ended=JOB, fresh=True), Action(Do.STOP, "spool-error")),
        "ended, whole site gone": (gone(ended=JOB, outstayed=True), NOTHING),
    }
)
def test_the_deadline_of_a_started_job(row):
    seen, expected = row
    assert decisions.deadline_action(STARTED, seen, JOB_END) == NOTHING
    assert decisions.deadline_action(STARTED, seen, JOB_END + 1) == expected


QUEUE_TIMEOUT = Action(Do.STOP, "queue-timeout")
AFTER_GRACE = Action(Do.STOP, "queue-timeout", Wait("start", GRACE))


@table(
    {
        "still queued": (answered("PENDING"), QUEUE_TIMEOUT),
        "just started": (answered("RUNNING"), AFTER_GRACE),
        "an old answer": (gone("PENDING"), LOOK),
        "nothing in the spool": (gone(messages=EMPTY), QUEUE_TIMEOUT),
        "a prolog in the spool": (gone(messages=PROLOG), AFTER_GRACE),
    }
)
def test_the_deadline_of_a_queued_job(row):
    seen, expected = row
    assert decisions.deadline_action(QUEUED, seen, QUEUE_END) == NOTHING
    assert decisions.deadline_action(QUEUED, seen, QUEUE_END + 1) == expected
