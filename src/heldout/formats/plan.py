"""What the evaluator signs: a dataset's terms, and the plan of one run."""

from fractions import Fraction
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from heldout import relations
from heldout.encoding import sha256
from heldout.formats.base import (
    PLAN_VERSIONS,
    Count,
    Digest,
    Format,
    KeyId,
    Label,
    Level,
    Nonce,
    Positive,
    Property,
    Recipient,
    SiteKind,
    Statement,
    Text,
    Word,
)
from heldout.formats.shard import Shard

Allowance = Literal[
    "node-network", "allow-list", "swap", "core-dumps", "visible-processes", "offered-service"
]
KeyHolder = Literal["operator", "evaluator"]
SealedName = Literal["data", "model"]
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
Folder = Annotated[str, Field(pattern=r"^/[^\p{Cc}]*$", max_length=1000)]
MetricName = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=100)]
Bound = Annotated[float, Field(ge=-1e15, le=1e15)]
Tolerance = Annotated[float, Field(ge=0, le=1e15)]
Seconds = Annotated[int, Field(ge=1, le=30 * 86400)]
_TCP_PORT = r"[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
Destination = Annotated[str, Field(pattern=rf"^[a-z0-9.-]{{1,253}}:({_TCP_PORT})$")]
Relation = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=200)]
ServiceName = Annotated[str, Field(pattern=r"^service-[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$")]
Pointer = Annotated[str, Field(pattern=r"^(/[^\p{Cc}]*)?$", max_length=200)]  # RFC 6901, and *

DATA: SealedName = "data"  # the name of the sealed input that the harness sees at /data
MODEL: SealedName = "model"  # and of an offered model
MOST_INPUTS = 1000  # so that the key request, which gives two digests of each, can be signed
MOST_SERVICES = 8
MOST_SANDBOXES = 32  # at a time
SANDBOX = "sandbox"  # its container's name
MOST_METRICS = 1000  # their names must fit into one variable of the harness's environment
PUBLIC_INPUT = "data"  # the harness's input that a run without sealed data sees at /data


class Extent(Format):
    """The ciphertext's size, and the files and folders in it. The node opens no more than this."""

    size: Positive
    files: Count


class Terms(Statement):
    KIND = "terms"
    SUBJECT = "ciphertext"
    VERSIONS: ClassVar[tuple[int, ...]] = (1, 2)  # 2 only if version 1 cannot say it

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
    max_bits: Positive | None = None  # that the metrics of a run, or of all its shards, may carry
    require: list[Property] = Field(default=[], max_length=100)
    endorsement_keys: list[Digest] = Field(default=[], max_length=4000)  # of the only TPMs to use
    node_releases: list[Digest] = Field(default=[], max_length=100)  # the only node code to use

    @property
    def required(self) -> list[Property]:
        """The properties without which no key is released. To pin a TPM is to require one."""
        implied: list[Property] = ["tpm"] if self.endorsement_keys else []
        return list(dict.fromkeys([*implied, *self.require]))


class Resumption(Statement):
    """The owner's own count for a dataset. It alone accounts for a gap in the ledger."""

    KIND = "resumption"
    SUBJECT = "terms"

    terms: Digest
    releases: Count
    sequence: Count  # of the last plan that they have signed


class SealedInput(Format):
    """A ciphertext that the run opens. Its terms name its owner, and the broker of its key."""

    name: SealedName
    terms: Digest
    ciphertext: Digest
    extent: Extent


class Blob(Format):
    """A SIF, or a folder packed by `heldout.archive` with `files` entries."""

    kind: Literal["sif", "folder"]
    digest: Digest  # of the bytes that travel: the SIF, or the packed folder
    size: Positive
    files: Count
    manifest: Digest | None = None  # of a folder's per-file digests; see `heldout.manifest`


GuestMemory = Annotated[int, Field(ge=128 << 20, le=1 << 42)]
GuestDisk = Annotated[int, Field(ge=16 << 20, le=1 << 43)]
GuestCpus = Annotated[int, Field(ge=1, le=64)]


class MicroVm(Format):
    """A guest of QEMU's. QEMU, its arguments and the guest's start-up code are the site's."""

    kernel: Blob  # a folder with `vmlinuz` and `modules`. An offer seals it with the model
    memory: GuestMemory
    disk: GuestDisk
    cpus: GuestCpus
    boot_seconds: Seconds
    snapshot: bool = False  # whether it is a fork of the machine that is frozen in the image


class Part(Format):
    """What one container runs."""

    name: Word
    label: Label | None = None  # the evaluator's name for it, which proves nothing
    image: Blob
    command: list[Argument] = []
    workdir: Folder | None = None  # in place of the image's own
    env: dict[Variable, Argument] = {}
    inputs: dict[Word, Blob] = {}
    microvm: MicroVm | None = None

    @property
    def sealed(self) -> bool:
        """Whether `image` is an offer's ciphertext, which holds all else of the container too."""
        return False

    def blobs(self) -> dict[str, Blob]:
        """Its image, inputs and kernel, by their paths within its own folder of node memory."""
        found = {"image": self.image} | {f"inputs/{n}": blob for n, blob in self.inputs.items()}
        return found | ({"kernel": self.microvm.kernel} if self.microvm and not self.sealed else {})


class Relay(Part):
    role: Literal["relay"]


class Offered(Format):
    """What the runner must know of an offer's terms, to keep them on the node."""

    recipient: Recipient  # the provider's, for all that the model writes before it sees any data
    results: Literal["items", "metrics"]  # what the evaluator gets
    log: bool  # whether the evaluator also gets what the model writes afterwards


class Served(Part):
    """A container that the harness calls through a relay."""

    routes: list[Route] = Field(min_length=1, max_length=100)
    ready: list[ReadyPath] | None
    port: Port
    startup_seconds: Seconds
    offered: Offered | None = None

    @property
    def sealed(self) -> bool:
        return self.offered is not None

    @model_validator(mode="after")
    def _sealed_whole(self) -> Self:
        if self.offered and (self.command or self.workdir or self.env or self.inputs):
            raise ValueError("an offered model's command, folder, variables and inputs are sealed")
        return self


class Model(Served):
    """The model under test."""

    role: Literal["model"]


class Service(Served):
    """A further model, such as a judge, which only the harness can call."""

    name: ServiceName
    role: Literal["service"]
    gpus: Count = 0  # its share of the plan's

    @property
    def relay(self) -> str:
        """The name of its own relay's container."""
        return self.name.replace("service-", "relay-", 1)

    @property
    def variable(self) -> str:
        """How the names start of the variables that lead the harness to it."""
        return "HELDOUT_" + self.name.upper().replace("-", "_")


class SandboxLimits(Format):
    """All but the first are for each sandbox."""

    at_once: Annotated[int, Field(ge=1, le=MOST_SANDBOXES)] = 4
    command_seconds: Seconds = 60
    processes: Annotated[int, Field(ge=64, le=65536)] = 256
    memory: Annotated[int, Field(ge=32 << 20, lt=2**53)] = 1 << 30
    disk: Annotated[int, Field(ge=1 << 20, lt=2**53)] = 256 << 20
    output_bytes: Annotated[int, Field(ge=1024, le=256 << 20)] = 16 << 20

    @property
    def most_memory(self) -> int:
        """What all of them together may take of the node's."""
        return self.at_once * (self.memory + self.disk)


class Sandbox(Part):
    """The container, made afresh for each item, in which the harness runs commands."""

    role: Literal["sandbox"]
    limits: SandboxLimits


class Harness(Part):
    role: Literal["harness"]
    network: HarnessNetwork
    allow: list[Destination] = Field(default=[], max_length=100)  # through the runner's proxy


AnyPart = Model | Relay | Harness | Service | Sandbox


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
    # Its first group's last match in the harness's output is the value, in place of metrics.json.
    pattern: Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=200)] | None = None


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
    reply_bytes: Positive | None = None  # of all the model's replies together, with their heads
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
    VERSIONS = PLAN_VERSIONS

    name: Label
    nonce: Nonce
    sequence: Positive
    site: Word
    recipient: Recipient
    sealed: list[SealedInput]
    # Without a model the harness runs alone, and the relay's image runs only as the probe.
    containers: list[Annotated[AnyPart, Field(discriminator="role")]]
    metrics: dict[MetricName, Metric] = Field(min_length=1, max_length=MOST_METRICS)
    limits: Limits
    resources: Resources
    ambient: dict[Variable, Argument] = {}  # for model and harness, beneath their own `env`
    address_randomisation: bool = True
    validation: Validation = Field(default_factory=Validation)
    claims: dict[Label, Claim] = Field(default={}, max_length=100)
    shard: Shard | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [sealed.name for sealed in self.sealed] != ([DATA, MODEL] if self.offered else [DATA]):
            raise ValueError(f"it must have one sealed input, {DATA}, and then any offered {MODEL}")
        if (offer := self.offer) and self.offered_part:
            image = self.offered_part.image
            if (offer.ciphertext, offer.extent.size) != (image.digest, image.size):
                raise ValueError("an offered model's image must be its sealed input")
        self._check_containers()
        for blob in (b for p in self.containers if not p.sealed for b in p.blobs().values()):
            if (blob.manifest is not None) != (self.version > 1 and blob.kind == "folder"):
                raise ValueError("from version 2, each folder has a manifest, and nothing else has")
        if self.version > 1 and sum(len(part.inputs) for part in self.containers) > MOST_INPUTS:
            raise ValueError(f"it has more than {MOST_INPUTS:,} inputs; put some into one folder")
        check_evaluation(self.metrics, self.claims, self.validation.relations)
        if self.harness.network == "node" and (self.harness.allow or not self.model):
            raise ValueError("harness network 'node' needs a model, and no allow-list")
        return self

    def _check_containers(self) -> None:
        services = self.services
        expected = [("model", "model")] if self.model else []
        expected += [("relay", "relay"), ("harness", "harness")]
        for service in services:
            expected += [("service", service.name), ("relay", service.relay)]
        expected += [("sandbox", SANDBOX)] if self.sandbox else []
        if [part.role for part in self.containers] != [role for role, _ in expected]:
            raise ValueError(
                "its containers must be any model, then a relay, then a harness, then each service "
                "with its relay, then any sandbox"
            )
        if list(self.parts()) != [name for _, name in expected]:
            raise ValueError("each container must have a name of its own, which its role gives")
        if (services or self.sandbox) and not self.model:
            raise ValueError("services and a sandbox need a model")
        if len(services) > MOST_SERVICES:
            raise ValueError(f"it has more than {MOST_SERVICES} services")
        if sum(service.gpus for service in services) > self.resources.gpus:
            raise ValueError("its services have more GPUs than its resources")
        if sum(part.sealed for part in self.containers) > 1:
            raise ValueError("only one of its containers may come from an offer")
        for service in services:
            if self.parts()[service.relay] != self.relay.model_copy(update={"name": service.relay}):
                raise ValueError("each service's relay must be the same as the model's")

    def subjects(self) -> dict[str, str]:
        return {sealed.name: sealed.ciphertext for sealed in self.sealed}

    @property
    def model(self) -> Model | None:
        return next((part for part in self.containers if isinstance(part, Model)), None)

    @property
    def services(self) -> list[Service]:
        return [part for part in self.containers if isinstance(part, Service)]

    @property
    def sandbox(self) -> Sandbox | None:
        return next((part for part in self.containers if isinstance(part, Sandbox)), None)

    @property
    def served(self) -> list[Model | Service]:
        """The containers that the harness can call."""
        return [part for part in self.containers if isinstance(part, Model | Service)]

    @property
    def offered_part(self) -> Model | Service | None:
        """The model or the service that is a provider's."""
        return next((part for part in self.served if part.offered), None)

    @property
    def offered(self) -> Offered | None:
        """The terms that the node keeps for that container."""
        return self.offered_part.offered if self.offered_part else None

    @property
    def offer(self) -> SealedInput | None:
        """The sealed model, with the digest of its offer as `terms`."""
        return next((sealed for sealed in self.sealed if sealed.name == MODEL), None)

    @property
    def relay(self) -> Relay:
        return next(part for part in self.containers if isinstance(part, Relay))

    @property
    def harness(self) -> Harness:
        return next(part for part in self.containers if isinstance(part, Harness))

    @property
    def tested(self) -> Model | Harness:
        """The container under test: the model, or else the harness that runs alone."""
        return self.model or self.harness

    @property
    def terms(self) -> str:
        """The digest of the data's terms, under which the ledger files the run."""
        return self.sealed[0].terms

    @property
    def ciphertext(self) -> str:
        """The digest of the sealed data."""
        return self.sealed[0].ciphertext

    @property
    def data(self) -> Extent:
        """The extent of the sealed data."""
        return self.sealed[0].extent

    @property
    def public(self) -> bool:
        """Whether no data is held out.

        The sealed data is then empty. It is there so that a broker checks the node before the
        harness starts, and so that the ledger counts the run like any other.
        """
        return self.data.files == 0

    @property
    def dataset(self) -> str:
        """A digest that is equal for runs on the same data. For public data, across homes too."""
        if not self.public:
            return self.ciphertext
        data = self.harness.inputs.get(PUBLIC_INPUT)
        return data.digest if data else sha256(b"")

    @property
    def running(self) -> tuple[str, ...]:
        """The containers that stand while the data is open. The first is the one under test."""
        return tuple(self.parts()) if self.model else (self.harness.name,)

    @property
    def seconds(self) -> int:
        """The longest that the models' start and the evaluation may take together."""
        boot = self.tested.microvm.boot_seconds if self.tested.microvm else 0
        return boot + self.limits.seconds + max((p.startup_seconds for p in self.served), default=0)

    def parts(self) -> dict[str, Part]:
        """The containers, by name."""
        return {part.name: part for part in self.containers}

    def blobs(self) -> list[Blob]:
        """Every image and input."""
        return [blob for part in self.containers for blob in part.blobs().values()]
