"""Gathers what an ended job left in the spool, and has the run recorded."""

from functools import partial

from heldout.formats.base import printable
from heldout.formats.record import Job, Member, Stop
from heldout_control.courier.case import Case
from heldout_control.courier.mailbox import JOB_LOG, lacking_for_record, signed_results
from heldout_control.courier.trouble import SiteTrouble

_SMALL = (*(name for name in Member.FROM_NODE if name != Member.RESULTS), JOB_LOG)


def close(case: Case, job: Job | None, *, expect_evidence: bool, last_try: bool = False) -> bool:
    """False while there is more to wait for.

    A record is final, so only the last try goes without what the spool fails to give.
    """
    means, results = case.means, None
    messages: dict[str, bytes] = {}
    try:
        messages = case.mailbox.read(_SMALL)
        patient = expect_evidence and not case.waited("evidence", means.site.receipt_seconds)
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
        if not last_try:
            raise
    stop = _early_death(job, messages.pop(JOB_LOG, b""), messages)
    summary = means.plane.close(case.run.number, messages, job, stop, results)
    case.say("recording")
    if summary.reason in ("image-mismatch", "ciphertext-mismatch"):
        means.staging.drop_changed(case.plan)
    return True


def _early_death(job: Job | None, log: bytes, messages: dict[str, bytes]) -> Stop | None:
    """The job's log is quoted only if it ended before the key request, and so holds no data."""
    silent = Member.REQUEST not in messages and Member.RUN not in messages
    if not (log and silent and job and job.state == "FAILED"):
        return None
    reason = "runner-died" if Member.PROLOG in messages else "no-node-evidence"
    return Stop(reason=reason, detail=printable(log[-500:].decode(errors="replace")))
