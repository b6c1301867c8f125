"""Gathers what an ended job left in the spool, and has the run recorded."""

from collections.abc import Mapping
from functools import partial

from heldout.formats.base import printable
from heldout.formats.record import Job, Member, Stop
from heldout_control.courier.retry import SiteTrouble
from heldout_control.courier.run_context import Case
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


def close(case: Case, job: Job | None, *, expect_evidence: bool, last_try: bool = False) -> bool:
    """False while there is more to wait for.

    A record is final, so only the last try goes without what the spool fails to give.
    """
    means, results = case.means, None
    messages: dict[str, bytes] = {}
    try:
        messages = case.mailbox.read(_SMALL)
        patient = expect_evidence and not case.waited("evidence", means.site.receipt_seconds)
        if expect_evidence and "released" in case.run and not has_receipt(messages):
            if _awaits_late_receipt(case, job, messages):
                case.stop_waiting("evidence")  # what comes with the receipt gets its own time
                return False
            patient = False
        if patient and (lacking := lacking_for_record(messages)):
            what = "the wipe receipt" if lacking == Member.RECEIPT else f"the whole of {lacking}"
            case.say(f"waiting for {what}")
            return False
        only = signed_results(messages) if patient else None
        fetch = partial(case.mailbox.fetch_results, means.plane.results, only)
        if not (task := means.homeward.poll(case.plan.nonce, fetch)):
            case.say("fetching the results")
            return False
        if not (results := task.result()) and only:
            case.say(f"waiting for the whole of {Member.RESULTS}")
            return False
    except SiteTrouble:
        case.stop_waiting("evidence")  # patience runs only while the spool answers
        case.mailbox.had_outage = True
        case.stop_waiting("receipt")
        if not last_try:
            raise
    stop = _early_death(job, messages.pop(JOB_LOG, b""), messages)
    summary = means.plane.close(case.run.number, messages, job, stop, results)
    case.say("recording")
    if summary.reason in ("image-mismatch", "ciphertext-mismatch"):
        means.staging.drop_changed(case.plan)
    return True


def _awaits_late_receipt(case: Case, job: Job | None, messages: Mapping[str, bytes]) -> bool:
    """Whether to go on waiting for the receipt of a run whose key was released.

    A record without it says that the data may still be on the node. A node keeps a receipt that
    it could not deliver and tries again, so the wait is longer after any sign of an outage.
    """
    mailbox = case.mailbox
    if fault := mailbox.write_fault():
        mailbox.had_outage = True
        case.stop_waiting("receipt")
        case.say(f"waiting for the wipe receipt, while the spool takes no files: {fault}")
        given_up = case.run.stop and case.waited("spool, stopped", STOPPED_SECONDS)
        return not (given_up or case.waited("spool", UNWRITABLE_SECONDS))
    state = job.state if job else None
    # A runner that cannot write its statement fails, which shows an outage that we did not see.
    outage = mailbox.had_outage or (state == "FAILED" and Member.RUN not in messages)
    seconds = case.means.site.receipt_seconds
    if state != "NODE_FAIL":
        seconds = max(_LATE_RECEIPT_FACTOR * seconds, AFTER_OUTAGE_SECONDS if outage else 0)
    case.say("waiting for the wipe receipt")
    return not case.waited("receipt", seconds)


def _early_death(job: Job | None, log: bytes, messages: dict[str, bytes]) -> Stop | None:
    """The job's log is quoted only if it ended before the key request, and so holds no data."""
    silent = Member.REQUEST not in messages and Member.RUN not in messages
    if not (log and silent and job and job.state == "FAILED"):
        return None
    reason = "runner-died" if Member.PROLOG in messages else "no-node-evidence"
    return Stop(reason=reason, detail=printable(log[-500:].decode(errors="replace")))
