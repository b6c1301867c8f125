"""What the evaluator signs: a dataset's terms, and the plan of one run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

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
    Word,
)

Allowance = Literal["node-network", "swap", "core-dumps", "visible-processes"]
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
Seconds = Annotated[int, Field(ge=1, le=30 * 86400)]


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


class Metric(Format):
    min: Bound
    max: Bound
    decimals: Annotated[int, Field(ge=0, le=12)] = 4
    tolerance: Annotated[float, Field(ge=0, le=1e15)] = 0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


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
    model: Model
    relay: Part  # the probe runs from this image too
    harness: Harness
    metrics: dict[MetricName, Metric] = Field(min_length=1, max_length=100)
    limits: Limits
    resources: Resources
    ambient: dict[Variable, Argument] = {}  # for model and harness, beneath their own `env`

    def parts(self) -> dict[Role, Part]:
        return {"model": self.model, "relay": self.relay, "harness": self.harness}

    def blobs(self) -> list[Blob]:
        return [b for part in self.parts().values() for b in (part.image, *part.inputs.values())]
