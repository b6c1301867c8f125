"""Gathers what an ended job left in the spool, and has the run recorded."""

from collections.abc import Mapping
from functools import partial

from heldout.formats.base import printable
from heldout.formats.record import Job, Member, Stop
from heldout_control.courier.retry import SiteUnavailable
from heldout_control.courier.run_context import RunContext
from heldout_control.courier.run_folder import (
    JOB_LOG,
    has_receipt,
    lacking_for_record,
    signed_results,
)

_SMALL = (*(name for name in Member.FROM_NODE if name != Member.RESULTS), JOB_LOG)
_LATE_RECEIPT_FACTOR = 3  # times the site's receipt_seconds, once a key has been released
AFTER_OUTAGE_SECONDS = 600  # for a node to try again, once the spool is back
UNWRITABLE_SECONDS = 86400  # for the spool to take files again
STOPPED_SECONDS = 600  # the same, for a run that was stopped


def close(
    context: RunContext, job: Job | None, *, expect_evidence: bool, last_try: bool = False
) -> bool:
    """Collect the job's evidence and have the run recorded, or return False to wait for more.

    A record is final, so only the last try goes without what the spool fails to give.
    """
    shared, results = context.shared, None
    messages: dict[str, bytes] = {}
    try:
        messages = context.run_folder.read(_SMALL)
        waits = expect_evidence and not context.waited("evidence", shared.site.receipt_seconds)
        if expect_evidence and context.run.got_a_key and not has_receipt(messages):
            if _awaits_late_receipt(context, job, messages):
                context.stop_waiting("evidence")  # what comes with the receipt gets its own time
                return False
            waits = False
        if waits and (lacking := lacking_for_record(messages)):
            what = "the wipe receipt" if lacking == Member.RECEIPT else f"the whole of {lacking}"
            context.say(f"waiting for {what}")
            return False
        only = signed_results(messages) if waits else None
        fetch = partial(context.run_folder.fetch_results, shared.plane.results, only)
        if not (task := shared.downloads.poll(context.plan.nonce, fetch)):
            context.say("fetching the results")
            return False
        if not (results := task.result()) and only:
            context.say(f"waiting for the whole of {Member.RESULTS}")
            return False
    except SiteUnavailable:
        context.stop_waiting("evidence")  # the wait runs only while the spool answers
        context.run_folder.had_outage = True
        context.stop_waiting("receipt")
        if not last_try:
            raise
    stop = _early_death(job, messages.pop(JOB_LOG, b""), messages)
    summary = shared.plane.close(context.run.number, messages, job, stop, results)
    context.say("recording")
    if summary.reason in ("image-mismatch", "ciphertext-mismatch"):
        shared.staging.drop_changed(context.plan)
    return True


def _awaits_late_receipt(
    context: RunContext, job: Job | None, messages: Mapping[str, bytes]
) -> bool:
    """Whether to go on waiting for the receipt of a run whose key was released.

    A record without it says that the data may still be on the node. A node keeps a receipt that
    it could not deliver and tries again, so the wait is longer after any sign of an outage.
    """
    run_folder = context.run_folder
    if fault := run_folder.write_fault():
        run_folder.had_outage = True
        context.stop_waiting("receipt")
        context.say(f"waiting for the wipe receipt, while the spool takes no files: {fault}")
        given_up = context.run.stop and context.waited("spool, stopped", STOPPED_SECONDS)
        return not (given_up or context.waited("spool", UNWRITABLE_SECONDS))
    state = job.state if job else None
    # A runner that cannot write its statement fails, which shows an outage that we did not see.
    outage = run_folder.had_outage or (state == "FAILED" and Member.RUN not in messages)
    seconds = context.shared.site.receipt_seconds
    if state != "NODE_FAIL":
        seconds = max(_LATE_RECEIPT_FACTOR * seconds, AFTER_OUTAGE_SECONDS if outage else 0)
    context.say("waiting for the wipe receipt")
    return not context.waited("receipt", seconds)


def _early_death(job: Job | None, log: bytes, messages: dict[str, bytes]) -> Stop | None:
    """The job's log is quoted only if it ended before the key request, and so holds no data."""
    silent = Member.REQUEST not in messages and Member.RUN not in messages
    if not (log and silent and job and job.state == "FAILED"):
        return None
    reason = "runner-died" if Member.PROLOG in messages else "no-node-evidence"
    return Stop(reason=reason, detail=printable(log[-500:].decode(errors="replace")))
