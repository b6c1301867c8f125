"""Version 1 of `heldout.formats.node`."""

from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.formats.base import (
    Count,
    Digest,
    Format,
    KeyText,
    Nonce,
    Positive,
    Recipient,
    Statement,
    Text,
    Word,
)
from heldout.formats.v1.observed import Observed
from heldout.formats.v1.plan import MetricName
from heldout.formats.v1.words import Level, Reason


class Certificate(Statement):
    KIND = "node-certificate"

    site: Word
    node: Word
    key: KeyText
    expires: Count | None = None

    def subjects(self) -> dict[str, str]:
        return {"key": sha256(PublicKey.from_text(self.key).raw)}


class Prolog(Statement):
    KIND = "prolog"
    SUBJECT = "certificate"

    certificate: Digest
    level: Level
    nonce: Nonce
    job: Word
    job_uid: Count
    job_key: KeyText
    boot: Text
    kernel: Text
    time: Count
    policy: Digest
    code: Digest
    swap: bool
    core_dumps: bool
    processes_hidden: bool
    kernel_log_hidden: bool
    memory_noswap: bool
    other_jobs: list[Word]


class KeyRequest(Statement):
    KIND = "key-request"
    SUBJECT = "plan"

    plan: Digest
    prolog: Digest
    nonce: Nonce
    recipient: Recipient
    observed: Observed


class Release(Statement):
    KIND = "release"
    SUBJECT = "request"

    request: Digest
    plan: Digest
    terms: Digest
    number: Positive
    time: Count


class Denial(Statement):
    KIND = "denial"
    SUBJECT = "request"

    request: Digest
    plan: Digest
    reason: Reason
    detail: Text


class Counts(Format):
    sent: Count
    answered: Count
    refused: Count
    too_large: Count
    over_budget: Count
    failed: Count


class RunStatement(Statement):
    KIND = "run"
    SUBJECT = "prolog"

    prolog: Digest
    plan: Digest | None
    request: Digest | None
    release: Digest | None
    observed: Observed | None
    reason: Reason | None
    detail: Text
    metrics: dict[MetricName, float]
    counts: Counts | None
    minutes: Count
    results: Digest | None
    start_log: Digest | None


class Receipt(Statement):
    KIND = "receipt"
    SUBJECT = "prolog"

    prolog: Digest
    run: Digest | None
    other_jobs: list[Word]
    processes_ended: bool
    files_overwritten: bool
    unmounted: bool
