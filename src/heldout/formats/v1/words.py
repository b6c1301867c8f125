"""The closed lists of words in version 1. A released reader refuses any other word."""

from typing import Annotated, Literal

from pydantic import AfterValidator

Level = Literal["simulated", "operator", "centre"]
SiteKind = Literal["simulator", "account", "lab", "centre"]
Outcome = Literal["succeeded", "failed", "refused"]
Role = Literal["model", "relay", "harness"]

_REASONS = """
    unknown-signer terms-mismatch plan-reused site-not-allowed level-too-low network-not-allowed
    allow-list-not-allowed site-policy max-runs-reached dataset-revoked dataset-frozen
    bad-key-request node-certificate-expired key-already-requested image-mismatch
    ciphertext-mismatch node-shared node-swap node-core-dumps node-processes-visible
    network-not-isolated probe-not-refused sandbox-mismatch key-refused cancelled
    ledger-restored submit-failed queue-timeout job-timeout job-lost job-failed out-of-memory
    node-failed no-node-evidence evidence-damaged runner-died runner-error node-memory-full
    spool-error image-unusable probe-failed relay-failed model-exited model-never-listened
    model-crashed key-timeout data-unreadable harness-crashed harness-timeout output-invalid
    output-too-large metrics-missing metrics-invalid metrics-undeclared metrics-out-of-range
    validation-failed no-receipt wipe-failed
"""
REASONS = frozenset(_REASONS.split())


def _reason(code: str) -> str:
    if code not in REASONS:
        raise ValueError("not a known reason code")
    return code


Reason = Annotated[str, AfterValidator(_reason)]
