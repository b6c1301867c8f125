"""What the centre, the node and the job sign, and the broker's two answers."""

from typing import Annotated

from pydantic import Field

from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.formats.attestation import Envelope, EventLog, Quote
from heldout.formats.base import (
    PLAN_VERSIONS,
    Count,
    Digest,
    Format,
    KeyText,
    Level,
    Nonce,
    Positive,
    Reason,
    Recipient,
    Statement,
    Text,
    Version,
    Word,
)
from heldout.formats.items import ItemRoot
from heldout.formats.observed import Observed
from heldout.formats.plan import DATA, MetricName, SealedName
from heldout.formats.shard import Share


class Certificate(Statement):
    KIND = "node-certificate"

    site: Word
    node: Word
    key: KeyText
    expires: Count | None = None  # Unix time

    def subjects(self) -> dict[str, str]:
        return {"key": sha256(PublicKey.from_text(self.key).raw)}


class Prolog(Statement):
    KIND = "prolog"
    SUBJECT = "certificate"

    certificate: Digest
    level: Level  # the most that the node claims; the site's kind caps it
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
    VERSIONS = PLAN_VERSIONS
    SUBJECT = "plan"

    input: SealedName = DATA  # whose key it asks for. An answer says the same
    plan: Digest
    prolog: Digest
    nonce: Nonce
    recipient: Recipient
    observed: Observed
    attestation: Envelope | None = None  # the prolog's second statement, as the node signed it
    event_log: EventLog | None = None


class Release(Statement):
    KIND = "release"
    VERSIONS = PLAN_VERSIONS
    SUBJECT = "request"

    input: SealedName = DATA
    request: Digest
    plan: Digest
    terms: Digest
    number: Positive  # counts this dataset's releases
    time: Count  # by the broker's clock, since a node could backdate its own
    tpm_challenge: Digest | None = None  # if the key is wrapped for a TPM; see `heldout.tpm`


class Denial(Statement):
    KIND = "denial"
    VERSIONS = PLAN_VERSIONS
    SUBJECT = "request"

    input: SealedName = DATA
    request: Digest
    plan: Digest
    reason: Reason
    detail: Text


class Answer(Format):
    """The spool message that carries a release and its wrapped key, or a denial."""

    version: Version = 1
    statement: str
    wrapped_key: str | None  # base64 of an age file for the recipient, wrapped for any TPM


class Counts(Format):
    sent: Count
    answered: Count
    refused: Count
    too_large: Count
    over_budget: Count
    failed: Count


class Traffic(Format):
    """The spool message with the counts so far, rounded down to powers of ten. Nobody signs it."""

    version: Version = 1
    sent: Count
    answered: Count


class RunStatement(Statement):
    KIND = "run"
    VERSIONS = PLAN_VERSIONS
    SUBJECT = "prolog"

    prolog: Digest
    plan: Digest | None
    request: Digest | None
    release: Digest | None
    model_request: Digest | None = None  # this and the next are for an offered model's key
    model_release: Digest | None = None
    observed: Observed | None  # only where no request carries it
    reason: Reason | None
    detail: Text  # once the key has been asked for, empty or the name of a service that failed
    metrics: dict[MetricName, float]
    shares: dict[MetricName, Share] = {}  # of a shard, whose metrics follow from them
    items: ItemRoot | None = None
    counts: Counts | None
    service_counts: dict[Word, Counts] = {}
    minutes: Count
    results: Digest | None
    start_log: Digest | None  # of an offered model, it is sealed to the provider
    tpm_answers: list[Digest] = Field(default=[], max_length=2)  # to the releases' challenges


class Receipt(Statement):
    KIND = "receipt"
    VERSIONS = PLAN_VERSIONS  # version 1 serves any plan, unless it has an optional field
    SUBJECT = "prolog"

    prolog: Digest
    run: Digest | None
    other_jobs: list[Word]
    processes_ended: bool
    files_overwritten: bool
    unmounted: bool
    gpus_reset: bool | None = None  # whether the site's command succeeded, if it has one
    # The percentage of the node's free memory, if the site has the epilog overwrite that.
    free_memory_overwritten: Annotated[int, Field(ge=0, le=100)] | None = None
    quote: Quote | None = None  # for the digest of all the other fields

    @property
    def wiped(self) -> bool:
        return self.processes_ended and self.files_overwritten and self.unmounted

    @property
    def clean(self) -> bool:
        return self.wiped and self.gpus_reset is not False
