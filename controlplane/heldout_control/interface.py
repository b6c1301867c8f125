"""What each party asks of a control plane, whether it is in this process or across the network.

Any call may be repeated. A plane that cannot be reached, or cannot write, raises OSError.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Protocol

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from heldout.errors import InputError
from heldout.formats.base import (
    Count,
    Digest,
    Format,
    KeyId,
    Label,
    Level,
    Outcome,
    Positive,
    Reason,
    Recipient,
    Text,
    Word,
)
from heldout.formats.node import Answer, Traffic
from heldout.formats.plan import DATA, MODEL, KeyHolder
from heldout.formats.policy import Policy
from heldout.formats.record import Job, Stop, Summary
from heldout.formats.trust import Trust
from heldout_control.ledger.run_state import Run, State
from heldout_control.site import Site

HEARTBEAT_SECONDS = 2  # after which our courier repeats its reports, so that a page can be live
REPORT_SECONDS = 15  # the longest that a working courier of any release says nothing of a run
SILENT_SECONDS = 4 * REPORT_SECONDS
# In a report, these words say that the job still waits. Couriers of every release use them.
AWAITS_BROKER = "waiting for the evaluator's key broker"
AWAITS_PROVIDER = "waiting for the provider's key broker"
AWAITS_APPROVAL = "the provider approves each plan by hand"
AWAITS = {DATA: AWAITS_BROKER, MODEL: AWAITS_PROVIDER}

Bytes = Annotated[
    bytes,
    BeforeValidator(lambda v: base64.b64decode(v, validate=True) if isinstance(v, str) else v),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
CourierEvent = Literal["submitted", "started", "stopping"]


class NotFound(InputError):
    """There is no such run, dataset or file, or it is somebody else's."""


class Deferred(InputError):
    """The run may not be submitted yet. The message says what it waits for."""


def waiting_its_turn(site: Site) -> str:
    return f"waiting its turn: the site takes {site.max_jobs} jobs at once"


class SiteView(Format):
    site: Site
    policy: Policy
    trust: Trust  # without the other evaluators' keys
    broker: KeyId  # the operator's
    recipient: Recipient  # to which a data key for the operator's broker is encrypted


class DatasetView(Format):
    """A dataset or, if its key's holder is a provider, an offer."""

    terms: Digest
    envelope: Bytes
    name: Label
    ciphertext: Digest
    key_holder: KeyHolder | Literal["provider"]
    max_runs: Positive | None
    releases: Count
    sequence: Count  # of its latest plan
    standing: Literal["open", "frozen", "revoked"]


class Report(Format):
    """The courier's latest word on a run. Nobody signs it, and the ledger does not keep it."""

    doing: Text
    pending_reason: Text | None = None  # the scheduler's
    wiping: bool = False  # the runner has ended
    traffic: Traffic | None = None


class RunStatus(Format):
    run: Positive
    name: Label
    dataset: Label
    terms: Digest
    state: State
    admitted_at: Count
    job: Job | None
    report: Report | None
    courier_silent_seconds: Count | None  # since `report`
    outcome: Outcome | None
    reason: Reason | None
    detail: Text
    level: Level | None
    metrics: dict[str, float]


class Work(Format):
    now: Count  # by the clock that stamped the events, which the courier's need not match
    runs: list[Run]


class Consistency(Format):
    """The ledger's checkpoint, and the proof that it extends the size that was asked about."""

    checkpoint: Bytes
    path: list[Digest] = Field(max_length=128)


class Offer(Consistency):
    """The checkpoint that a witness should cosign next, with the cosignatures that it has."""

    more: bool  # the ledger has gone on from it


class SignedNote(Format):
    checkpoint: Bytes


class KeyCase(Format):
    """A key request that awaits its broker. The broker believes only what it can verify."""

    run: Positive
    terms: Digest
    broker: KeyId
    members: dict[Word, Bytes]
    job: Job | None
    releases: Count


class Logged(Consistency):
    proof: Bytes  # that the release lies under the checkpoint


class Held(Format):
    size: Count
    whole: bool


class Receiver(Protocol):
    """Takes a large file in pieces, and gives it a name only if it has that digest."""

    def held(self, digest: str) -> Held: ...

    def append(self, digest: str, offset: int, piece: bytes) -> None: ...

    def commit(self, digest: str) -> None:
        """Raises InputError, and drops the pieces, if they have another digest."""


class BrokerPlane(Protocol):
    def consistency(self, since: int) -> Consistency: ...

    def key_cases(self) -> list[KeyCase]:
        """The requests of jobs that still wait. Asking shows that the caller's broker is there."""

    def log_answer(self, statement: bytes, since: int) -> Logged | None:
        """None unless it is a release whose run can still take the key."""

    def give_key(self, release: bytes, wrapped_key: str) -> None: ...


class EvaluatorPlane(BrokerPlane, Protocol):
    """Shows one evaluator's own datasets and runs, or one provider's offers and their runs."""

    @property
    def blobs(self) -> Receiver: ...

    def site_view(self) -> SiteView: ...

    def register(self, envelope: bytes, data_key: bytes | None) -> DatasetView:
        """`data_key` is encrypted to `SiteView.recipient`, or None if the evaluator holds it."""

    def dataset(self, ciphertext: str) -> DatasetView: ...

    def datasets(self) -> list[DatasetView]: ...

    def offer_named(self, terms: str) -> DatasetView:
        """Anybody's offer, for a caller who knows the digest of its terms. Raises NotFound."""

    def plan(self, number: int) -> bytes:
        """A run's signed plan."""

    def approve(self, number: int, approved: bool) -> RunStatus:
        """The provider's word that the run may be submitted, or must be stopped."""

    def revoke(self, ciphertext: str) -> DatasetView: ...

    def resume(self, ciphertext: str, envelope: bytes) -> DatasetView: ...

    def admit(self, envelope: bytes) -> int: ...

    def status(self, number: int) -> RunStatus: ...

    def runs(self, before: int | None = None, limit: int = 50) -> list[RunStatus]:
        """Newest first."""

    def cancel(self, number: int) -> RunStatus: ...

    def write_bundle(self, number: int, path: Path) -> None: ...

    def cosigned(self, covering: int) -> bytes:
        """The best-cosigned checkpoint of at least this size, or else the latest."""

    def write_ledger(self, ciphertext: str | None, path: Path, *, head: bool = False) -> None:
        """An export of one dataset, or of all that the caller may see.

        With `head` it ends at the latest checkpoint, even if an earlier one is better cosigned.
        """


class CourierPlane(Protocol):
    @property
    def results(self) -> Receiver: ...

    def work(self, only: int | None = None) -> Work:
        """The runs that have no record yet, oldest first.

        With `only` it is that run, then any that keep it from its turn while nobody carries them.
        """

    def plan(self, number: int) -> bytes: ...

    def read_blob(self, digest: str, offset: int, size: int) -> bytes:
        """Raises Unknown if the evaluator did not upload it."""

    def claim(self, number: int, token: str) -> bool:
        """Log `submitting`. True for the first token alone, whose holder may submit, once.

        Raises Deferred while the site has `max_jobs` jobs, or the run's broker is away.
        """

    def note(
        self,
        number: int,
        kind: CourierEvent,
        documents: Mapping[str, bytes] = {},
        *,
        job: Job | None = None,
        stop: Stop | None = None,
    ) -> bool:
        """False if the run has this event already, or has ended."""

    def report(self, reports: Mapping[int, Report]) -> None: ...

    def request_key(self, number: int, members: Mapping[str, bytes]) -> Answer | None:
        """None while the evaluator's broker has not answered. Raises ReasonError for a stop."""

    def close(
        self,
        number: int,
        from_node: Mapping[str, bytes],
        job: Job | None,
        stop: Stop | None = None,
        results: str | None = None,
    ) -> Summary:
        """`results` is the digest of a file that was committed to `self.results`."""
