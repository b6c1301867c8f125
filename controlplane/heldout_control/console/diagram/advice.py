"""What to do next about a run that failed, was refused, or waits."""

from heldout.formats.record import Member
from heldout.reasons import REFUSALS
from heldout_control.console.diagram.known import Known

_AT_THE_SITE = (
    "This is the site's to mend: tell the operator. `heldout site check` names the setting."
)
# By how a reason's code starts. The first that fits counts.
_CURES = {
    "cancelled": "To try again, submit the plan again.",
    "max-runs-": "The terms allow no more runs. Seal the data again, with a higher `--max-runs`.",
    "dataset-frozen": "The dataset's owner must run `heldout resume`.",
    "dataset-revoked": "Seal the data again, and name the new file in the plan.",
    "offer-": "Run `heldout check` on the plan, or ask the provider for another offer.",
    "key-timeout": "Keep `heldout broker` running in the key holder's home, and submit it again.",
    "out-of-memory": "Raise `resources.memory`, or make the images and inputs smaller.",
    "harness-timeout": "Raise `limits.seconds`, or split the run with `heldout run --shards`.",
    "model-never-": "Check `model.port`, and raise `model.startup_seconds` if it loads slowly.",
    **dict.fromkeys(
        ("model-", "harness-", "service-", "metrics-", "output-", "validation-"),
        "Try the plan on sample data with `heldout rehearse`, which spends no key release.",
    ),
    **dict.fromkeys(
        ("node-", "no-", "wipe-", "probe-", "network-not-isolated", "tpm-"), _AT_THE_SITE
    ),
}


def next_steps(k: Known) -> list[str]:
    """Sentences with commands in backticks. There are none for a run that goes well."""
    if k.discredited or k.unwitnessed:
        return ["Ask the missing witnesses to run `heldout witness`."] if k.unwitnessed else []
    if not k.verdict:
        return [] if k.run.stop else _while_waiting(k)
    if not (reason := k.verdict.reason):
        return []
    other = "Submit the plan again. If this repeats, tell the operator."
    if reason in REFUSALS:
        other = "Run `heldout check` on the plan, mend what it names, and submit it again."
    steps = [next((cure for start, cure in _CURES.items() if reason.startswith(start)), other)]
    if k.verdict.outcome == "failed" and Member.RESULTS in k.e.digests:
        steps.append(
            f"The logs are sealed. Their owner reads them with `heldout logs {k.run.number}`."
        )
    return steps


def _while_waiting(k: Known) -> list[str]:
    number, report, steps = k.run.number, k.report, []
    if k.run.state == "running":
        return []
    if report and k.run.state == "admitted":
        steps.append(f"The courier says: {report.doing}.")
    if k.run.state == "queued":
        why = f" Its reason is {report.pending_reason}." if report and report.pending_reason else ""
        steps.append(f"The scheduler has no node for the job yet.{why}")
    if k.e.terms and k.e.terms.body.key_holder == "evaluator":
        steps.append(
            f"The evaluator must keep `heldout broker` or `heldout wait {number}` running. A job "
            "waits ten minutes for its key."
        )
    if k.run.offer and "model-released" not in k.run:
        steps.append("The provider must keep `heldout broker` running.")
    return [
        *steps,
        f"`heldout wait {number}` follows the run, and `heldout cancel {number}` ends it.",
    ]
