"""Version 1 of `heldout.formats.plan`."""

from typing import Annotated, Literal

from pydantic import Field

from heldout.formats.base import (
    Count,
    Digest,
    Format,
    KeyId,
    Label,
    Nonce,
    Positive,
    Recipient,
    Statement,
    Text,
    Word,
)
from heldout.formats.v1.words import Level, SiteKind

Allowance = Literal["node-network", "allow-list", "swap", "core-dumps", "visible-processes"]
KeyHolder = Literal["operator", "evaluator"]
HarnessNetwork = Literal["none", "node"]
Route = Annotated[
    str, Field(pattern=r"^(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) /[!-~]*$", max_length=1000)
]
UrlPath = Annotated[str, Field(pattern=r"^/[!-~]*$", max_length=1000)]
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
Pointer = Annotated[str, Field(pattern=r"^(/[^\p{Cc}]*)?$", max_length=200)]


class Extent(Format):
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
    salt: Nonce


class Resumption(Statement):
    KIND = "resumption"
    SUBJECT = "terms"

    terms: Digest
    releases: Count
    sequence: Count


class Blob(Format):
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
    allow: list[Destination] = Field(default=[], max_length=100)


class Range(Format):
    min: Bound
    max: Bound


class Metric(Range):
    decimals: Annotated[int, Field(ge=0, le=12)] = 4
    tolerance: Tolerance = 0


class Claim(Format):
    metric: MetricName
    value: Bound
    tolerance: Tolerance | None = None
    relative: Annotated[float, Field(ge=0, lt=1)] | None = None
    source: Text = ""


class Expected(Format):
    json_schema: Annotated[str, Field(max_length=1 << 16)] | None = None
    ranges: dict[Pointer, Range] = Field(default={}, max_length=100)


class Validation(Format):
    files: dict[Label, Expected] = Field(default={}, max_length=100)
    relations: list[Relation] = Field(default=[], max_length=100)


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
    memory: Positive | None = None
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
    model: Model | None
    relay: Part
    harness: Harness
    metrics: dict[MetricName, Metric] = Field(min_length=1, max_length=100)
    limits: Limits
    resources: Resources
    ambient: dict[Variable, Argument] = {}
    address_randomisation: bool = True
    validation: Validation = Field(default_factory=Validation)
    claims: dict[Label, Claim] = Field(default={}, max_length=100)
