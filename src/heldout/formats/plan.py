"""What the evaluator signs: a dataset's terms, and the plan of one run."""

from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from heldout import relations
from heldout.encoding import sha256
from heldout.formats.base import (
    Count,
    Digest,
    Format,
    KeyId,
    Label,
    Level,
    Nonce,
    Positive,
    Recipient,
    Role,
    SiteKind,
    Statement,
    Text,
    Word,
)

Allowance = Literal["node-network", "allow-list", "swap", "core-dumps", "visible-processes"]
KeyHolder = Literal["operator", "evaluator"]
HarnessNetwork = Literal["none", "node"]
Route = Annotated[
    str, Field(pattern=r"^(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) /[!-~]*$", max_length=1000)
]
UrlPath = Annotated[str, Field(pattern=r"^/[!-~]*$", max_length=1000)]
# After "?", a path that the server may lack.
ReadyPath = Annotated[str, Field(pattern=r"^\??/[!-~]*$", max_length=1000)]
Port = Annotated[int, Field(ge=1024, le=65535)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=32768)]
MetricName = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=64)]
Bound = Annotated[float, Field(ge=-1e15, le=1e15)]
Tolerance = Annotated[float, Field(ge=0, le=1e15)]
Seconds = Annotated[int, Field(ge=1, le=30 * 86400)]
_TCP_PORT = r"[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
Destination = Annotated[str, Field(pattern=rf"^[a-z0-9.-]{{1,253}}:({_TCP_PORT})$")]
Relation = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=200)]
Pointer = Annotated[str, Field(pattern=r"^(/[^\p{Cc}]*)?$", max_length=200)]  # RFC 6901, and *

PUBLIC_INPUT = "data"  # the harness's input that a run without sealed data sees at /data


class Extent(Format):
    """The ciphertext's size, and the files and folders in it. The node opens no more than this."""

    size: Positive
    files: Count


class Terms(Statement):
    KIND = "terms"
    SUBJECT = "ciphertext"

    name: Label
    ciphertext: Digest
    data: Extent
    signers: list[KeyId] = Field(min_length=1)
    min_level: Level
    site_kinds: list[SiteKind] = Field(min_length=1)
    max_runs: Positive | None
    allow: list[Allowance]
    broker: KeyId
    key_holder: KeyHolder
    salt: Nonce  # keeps the terms' digest from being guessed


class Resumption(Statement):
    """The owner's own count for a dataset. It alone accounts for a gap in the ledger."""

    KIND = "resumption"
    SUBJECT = "terms"

    terms: Digest
    releases: Count
    sequence: Count  # of the last plan that they have signed


class Blob(Format):
    """A SIF, or a folder packed by `heldout.archive` with `files` entries."""

    kind: Literal["sif", "folder"]
    digest: Digest
    size: Positive
    files: Count


class Part(Format):
    image: Blob
    command: list[Argument] = []
    env: dict[Variable, Argument] = {}
    inputs: dict[Word, Blob] = {}


class Model(Part):
    routes: list[Route] = Field(min_length=1, max_length=100)
    ready: list[ReadyPath] | None
    port: Port
    startup_seconds: Seconds


class Harness(Part):
    network: HarnessNetwork
    allow: list[Destination] = Field(default=[], max_length=100)  # through the runner's proxy


class Range(Format):
    min: Bound
    max: Bound

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


class Metric(Range):
    decimals: Annotated[int, Field(ge=0, le=12)] = 4
    tolerance: Tolerance = 0


class Claim(Format):
    metric: MetricName
    value: Bound
    tolerance: Tolerance | None = None
    relative: Annotated[float, Field(ge=0, lt=1)] | None = None  # a share of `value`
    source: Text = ""

    @model_validator(mode="after")
    def _one_tolerance(self) -> Self:
        if (self.tolerance is None) == (self.relative is None):
            raise ValueError("give either tolerance = 0.01, or relative = 0.02 for 2% of the value")
        return self

    @property
    def margin(self) -> Fraction:
        share = relations.exact(self.relative or 0) * abs(relations.exact(self.value))
        return share + relations.exact(self.tolerance or 0)


class Expected(Format):
    """A file in /out that must exist and hold more than white space."""

    json_schema: Annotated[str, Field(max_length=1 << 16)] | None = None  # the schema's text
    ranges: dict[Pointer, Range] = Field(default={}, max_length=100)


class Validation(Format):
    files: dict[Label, Expected] = Field(default={}, max_length=100)
    relations: list[Relation] = Field(default=[], max_length=100)


def check_evaluation(
    metrics: dict[str, Metric], claims: dict[str, Claim], related: list[str]
) -> None:
    """Claims and relations speak of declared metrics, and no claim is finer than its metric."""
    for relation in related:
        relations.holds(relation, dict.fromkeys(metrics, 1))
    for name, claim in claims.items():
        if not (metric := metrics.get(claim.metric)):
            raise ValueError(f"claim {name} is of {claim.metric}: declare [metrics.{claim.metric}]")
        unit = Fraction(1, 10**metric.decimals)
        if relations.exact(claim.value) % unit or 0 < claim.margin < unit:
            raise ValueError(
                f"claim {name} is finer than the {metric.decimals} decimals of {claim.metric}; "
                "give the metric more"
            )


class Limits(Format):
    seconds: Seconds = 1800
    calls: Positive = 100_000
    call_seconds: Seconds = 600
    body_bytes: Positive = 64 << 20
    out_bytes: Annotated[int, Field(ge=1, le=8 << 30)] = 256 << 20
    out_files: Annotated[int, Field(ge=1, le=1_000_000)] = 10_000
    log_bytes: Annotated[int, Field(ge=1024, le=16 << 20)] = 96 << 10
    processes: Annotated[int, Field(ge=64, le=65536)] = 1024
    open_files: Annotated[int, Field(ge=256, le=1 << 20)] = 4096


class Resources(Format):
    cpus: Positive | None = None
    memory: Positive | None = None  # bytes
    gpus: Count = 0


class Plan(Statement):
    KIND = "plan"
    SUBJECT = "ciphertext"

    name: Label
    nonce: Nonce
    sequence: Positive
    site: Word
    terms: Digest
    ciphertext: Digest
    data: Extent
    recipient: Recipient
    model: Model | None  # without one, the harness runs alone
    relay: Part  # the probe runs from this image too
    harness: Harness
    metrics: dict[MetricName, Metric] = Field(min_length=1, max_length=100)
    limits: Limits
    resources: Resources
    ambient: dict[Variable, Argument] = {}  # for model and harness, beneath their own `env`
    address_randomisation: bool = True
    validation: Validation = Field(default_factory=Validation)
    claims: dict[Label, Claim] = Field(default={}, max_length=100)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_evaluation(self.metrics, self.claims, self.validation.relations)
        if self.harness.network == "node" and (self.harness.allow or not self.model):
            raise ValueError("harness network 'node' needs a model, and no allow-list")
        return self

    @property
    def public(self) -> bool:
        """Its ciphertext is empty, and only there to be counted and recorded like any other."""
        return self.data.files == 0

    @property
    def dataset(self) -> str:
        """Equal for runs on the same data. For public data, that holds across homes."""
        if not self.public:
            return self.ciphertext
        data = self.harness.inputs.get(PUBLIC_INPUT)
        return data.digest if data else sha256(b"")

    @property
    def running(self) -> tuple[Role, ...]:
        """The containers that stand while the data is open. The first is the one under test."""
        return ("model", "relay", "harness") if self.model else ("harness",)

    @property
    def seconds(self) -> int:
        return self.limits.seconds + (self.model.startup_seconds if self.model else 0)

    def parts(self) -> dict[Role, Part]:
        model: dict[Role, Part] = {"model": self.model} if self.model else {}
        return model | {"relay": self.relay, "harness": self.harness}

    def blobs(self) -> list[Blob]:
        return [b for part in self.parts().values() for b in (part.image, *part.inputs.values())]
