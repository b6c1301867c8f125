"""Works out how a run ended from its checked evidence. Courier and verifier must agree on it."""

from heldout.formats.base import Outcome, printable
from heldout.formats.record import ImageUse, Job, Member, Stop, Summary, Wipe
from heldout.reasons import REFUSALS
from heldout.verdict.chain import Evidence

_ENDED_BY_SCHEDULER = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "job-timeout",
    "OUT_OF_MEMORY": "out-of-memory",
    "NODE_FAIL": "node-failed",
    "UNKNOWN": "job-lost",
}


def summarise(e: Evidence, job: Job | None, stop: Stop | None) -> Summary:
    ending = _ending(e, job, stop)
    outcome: Outcome = "succeeded"
    if ending:
        outcome = "refused" if ending.reason in REFUSALS and not e.release else "failed"
    observed = e.observed
    images = {}
    for role, copies in observed.copies.items() if observed else ():
        processes = observed.processes.get(role, []) if observed else []
        uid = next((uid for process in processes for uid in process.uids), None)
        images[role] = ImageUse(digest=copies.image, uid=uid)
    return Summary(
        outcome=outcome,
        reason=ending.reason if ending else None,
        detail=ending.detail if ending else "",
        level=e.level,
        runtime=observed.runtime if observed else None,
        images=images,
        probes=observed.probes if observed else [],
        counts=e.run.body.counts if e.run else None,
        wipe=Wipe(receipt=e.receipt.digest, clean=e.receipt.body.clean) if e.receipt else None,
        metrics=e.run.body.metrics if e.run and not ending else {},
    )


def _ending(e: Evidence, job: Job | None, stop: Stop | None) -> Stop | None:
    """The gravest reason why the run did not succeed, or None if it did."""
    by_scheduler = _ENDED_BY_SCHEDULER.get(job.state) if job else None
    if e.receipt and not e.receipt.body.clean:
        reset = "memory was wiped, but the site's command did not reset the GPUs"
        return Stop(reason="wipe-failed", detail=reset if e.receipt.body.wiped else "")
    if (e.release or e.model_release) and not e.receipt:
        state = f"the job's state is {job.state}" if job else ""
        return Stop(reason="no-receipt", detail=printable(state))
    if e.model_denial:
        said = e.model_denial.body
        detail = f"said the provider's broker{': ' if said.detail else ''}{said.detail}"
        return Stop(reason=said.reason, detail=printable(detail))
    if e.denial:
        return Stop(reason=e.denial.body.reason, detail=e.denial.body.detail)
    if stop:
        return stop
    if not (e.run and job):
        if e.receipt and e.receipt.body.run:
            return Stop(reason="evidence-damaged", detail="the run statement is missing")
        return Stop(reason=by_scheduler or ("runner-died" if e.prolog else "no-node-evidence"))
    if e.run.body.reason == "cancelled":  # the runner sees a signal, not why it was sent
        return Stop(reason=by_scheduler or "cancelled")
    if e.run.body.reason:
        return Stop(reason=e.run.body.reason, detail=e.run.body.detail)
    if e.receipt and e.receipt.body.other_jobs:
        others = ", ".join(e.receipt.body.other_jobs[:10])
        return Stop(reason="node-shared", detail=f"the node saw job {others}")
    if shortfall := e.tpm_shortfall:
        return Stop(reason="tpm-failed", detail=shortfall)
    if not e.has_results:
        return Stop(reason="evidence-damaged", detail="the sealed results are missing")
    if e.run.body.start_log and Member.START_LOG not in e.digests:
        return Stop(reason="evidence-damaged", detail="the model's start-up log is missing")
    if (job.state, job.exit_code) not in (("COMPLETED", "0:0"), ("UNKNOWN", None)):
        return Stop(reason=by_scheduler or "job-failed")
    return None
