"""The plan as an evaluator types it. Resolving turns it into `heldout.formats.plan.Plan`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from heldout.config import config_files, pinned_env, protocols
from heldout.config.builtin_harness import Builtin, Served
from heldout.formats.base import Count, Format, Label, Positive, Version, Word
from heldout.formats.offer import Offer
from heldout.formats.plan import (
    MOST_INPUTS,
    MOST_METRICS,
    MOST_SERVICES,
    PUBLIC_INPUT,
    Argument,
    Claim,
    Destination,
    Folder,
    GuestCpus,
    GuestDisk,
    GuestMemory,
    HarnessNetwork,
    Limits,
    Metric,
    MetricName,
    Pointer,
    Port,
    Range,
    Relation,
    Resources,
    Route,
    SandboxLimits,
    Seconds,
    UrlPath,
    Variable,
    check_evaluation,
)
from heldout.verdict import microvm
from heldout.verdict.plan_rules import is_reserved

_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}
_SIZES = ("memory", "body_bytes", "out_bytes", "log_bytes", "reply_bytes", "disk", "output_bytes")


def _size(value: Any) -> Any:
    """`"8G"`, `"8 GiB"` and `"8GB"` all mean 8 * 2**30, as they do to Slurm."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d{1,16}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", value.strip().upper()):
        return int(float(match[1]) * 2 ** _UNITS[match[2]])
    raise ValueError(f'{value!r} is not a size; write it like "512M" or "8G"')


def _with_sizes(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {key: _size(value) if key in _SIZES else value for key, value in table.items()}


def _route(value: Any) -> Any:
    if isinstance(value, str) and not re.fullmatch(r"[A-Z]+ /\S*", value):
        raise ValueError('write a route as a method in capitals and a path, like "POST /predict"')
    return value


def _destination(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"[a-z0-9.-]+:([1-9][0-9]{0,4})", value.lower())
    if not match or int(match[1]) > 65535:
        raise ValueError('write a destination as one host and its port, like "example.org:443"')
    return match[0]


def _pointer(value: Any) -> Any:
    if isinstance(value, str) and value and not value.startswith("/"):
        raise ValueError('write a place in the file as a JSON pointer, like "/loss" or "/steps/*"')
    return value


def _absolute(value: Any) -> Any:
    if isinstance(value, str) and not value.startswith("/"):
        raise ValueError('write the folder as it is in the container, from the top, like "/app"')
    return value


def _in_out(name: Any) -> Any:
    if isinstance(name, str) and {"", ".", ".."} & set(name.split("/")):
        raise ValueError('name a file by its path within /out, like "curves/loss.json"')
    return name


def _of_own_name(claims: Any) -> Any:
    """A claim that names no metric is of the metric with its own name."""
    if not isinstance(claims, dict):
        return claims
    return {n: {"metric": n} | c if isinstance(c, dict) else c for n, c in claims.items()}


Size = Annotated[Positive, BeforeValidator(_size)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]  # the range of PYTHONHASHSEED
FilePath = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Dataset(Format):
    sealed: FilePath | None = None
    public: FilePath | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.sealed is None) == (self.public is None):
            raise ValueError('give either sealed = "data.sealed", or public = "FOLDER"')
        return self


class Part(Format):
    label: Label | None = None  # its name in verdicts
    command: list[Argument] = []
    workdir: Annotated[Folder, BeforeValidator(_absolute)] | None = None
    env: dict[Variable, Argument] = {}
    inputs: dict[Word, FilePath] = {}

    @field_validator("env")
    @classmethod
    def _not_ours(cls, env: dict[str, str]) -> dict[str, str]:
        taken = set(filter(is_reserved, env))
        if taken:
            raise ValueError(f"{min(taken)} is a name that heldout keeps for itself; remove it")
        return env


class Guest(Format):
    """A microVM's kernel and sizes, in a plan or a recipe. What is unset is chosen to fit."""

    kernel: FilePath | None = None
    memory: Annotated[GuestMemory, BeforeValidator(_size)] | None = None
    disk: Annotated[GuestDisk, BeforeValidator(_size)] | None = None
    cpus: GuestCpus | None = None
    boot_seconds: Seconds = 300


class Isolation(Format):
    isolation: Literal["container", "microvm"] = "container"
    microvm: Guest = Field(default_factory=Guest)

    @model_validator(mode="after")
    def _has_a_guest(self) -> Self:
        if "microvm" in self.model_fields_set and self.isolation != "microvm":
            raise ValueError(
                'the table microvm needs isolation = "microvm"; add that, or remove it'
            )
        return self


class Isolated(Part, Isolation):
    """What can be the program under test."""


class Model(Isolated):
    image: FilePath
    protocol: protocols.Protocol | None = None
    name: Label | None = None  # what the server calls the model
    routes: list[Annotated[Route, BeforeValidator(_route)]] = Field(default=[], max_length=80)
    ready: UrlPath | None = None
    port: Port = 8000
    startup_seconds: Seconds = 120

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if not self.admitted():
            raise ValueError('give routes, like routes = ["POST /predict"], or a protocol')
        return self

    def admitted(self) -> list[str]:
        named = protocols.routes(self.protocol, self.name) if self.protocol else []
        return list(dict.fromkeys([*named, *self.routes]))

    def readiness(self) -> list[str] | None:
        if self.ready:
            return [self.ready]
        return protocols.ready(self.protocol, self.name) if self.protocol else None


class OfferedModel(Format):
    """A provider's model. Its offer says all the rest."""

    offer: FilePath

    @model_validator(mode="before")
    @classmethod
    def _alone(cls, table: Any) -> Any:
        if isinstance(table, dict) and (others := sorted(table.keys() - cls.model_fields.keys())):
            raise ValueError(f"an offer fixes the whole model; remove {', '.join(others)}")
        return table


class Service(Model):
    gpus: Count = 0  # its share of resources.gpus


class OfferedService(OfferedModel):
    gpus: Count = 0


class Sandbox(Part, SandboxLimits):
    image: FilePath

    @model_validator(mode="after")
    def _no_command(self) -> Self:
        if self.command:
            raise ValueError("the harness gives a sandbox its commands; remove command")
        return self

    def limits(self) -> SandboxLimits:
        return SandboxLimits(**self.model_dump(include=set(SandboxLimits.model_fields)))


class Harness(Isolated):
    image: FilePath | None = None
    builtin: Builtin | None = None
    network: HarnessNetwork = "none"
    allow: list[Annotated[Destination, BeforeValidator(_destination)]] = Field([], max_length=100)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.image is None) == (self.builtin is None):
            raise ValueError("give either an image or a [harness.builtin] table")
        if self.builtin and (self.command or self.inputs or self.allow or self.network != "none"):
            raise ValueError("the built-in harness takes no command, inputs or network")
        if self.builtin and self.workdir:
            raise ValueError("the built-in harness takes no workdir; remove it")
        if self.allow and self.network == "node":
            raise ValueError('network = "node" would bypass the allow-list; remove one of them')
        return self


class Expected(Format):
    json_schema: FilePath | None = None
    ranges: dict[Annotated[Pointer, BeforeValidator(_pointer)], Range] = Field({}, max_length=100)


class Validation(Format):
    files: dict[Annotated[Label, BeforeValidator(_in_out)], Expected] = Field({}, max_length=100)
    relations: list[Relation] = Field(default=[], max_length=100)


def _either(own: type[Model], offered: type[OfferedModel]) -> BeforeValidator:
    """Chosen here, so that a mistake is reported once, and under its own key."""

    def choose(table: Any) -> Any:
        if table is None or isinstance(table, own | offered):
            return table
        kind = offered if isinstance(table, dict) and "offer" in table else own
        return kind.model_validate(table)

    return BeforeValidator(choose)


def container_of(service: str) -> str:
    """The container's name for a service's name in the plan file. It is also a host name."""
    return "service-" + service.lower().replace("_", "-")


def _named_well(services: Any) -> Any:
    if not isinstance(services, dict):
        return services
    for name, table in services.items():
        if not isinstance(table, dict | Format):
            raise ValueError(f"put {name} into a table with a name, like [services.judge]")
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,30}[A-Za-z0-9])?", name):
            raise ValueError(f"name the service {name!r} with up to 32 letters, digits and inner _")
    if len(set(map(container_of, services))) < len(services):
        raise ValueError("two names differ only in case, or in _ and -; rename one")
    return services


Services = Annotated[
    dict[str, Annotated[Service | OfferedService, _either(Service, OfferedService)]],
    Field(max_length=MOST_SERVICES),
    BeforeValidator(_named_well),
]


def _check_pattern(name: str, pattern: str | None, harness: Harness) -> None:
    if pattern is None:
        return
    if harness.builtin:
        raise ValueError(f"the built-in harness computes {name} itself; remove its pattern")
    like = "like 'accuracy: (\\S+)' in single quotes"
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError) as error:
        raise ValueError(f"the pattern of {name} is wrong ({error}); write it {like}") from None
    if not groups:
        raise ValueError(f"the pattern of {name} needs brackets around the number, {like}")


class PlanFile(Format):
    version: Version = 1
    name: Label
    seed: Seed = 0
    address_randomisation: bool = True
    dataset: Dataset | None = None
    model: Annotated[Model | OfferedModel | None, _either(Model, OfferedModel)] = None
    harness: Harness
    services: Services = {}
    sandbox: Annotated[Sandbox | None, BeforeValidator(_with_sizes)] = None
    metrics: dict[MetricName, Metric] = Field({}, max_length=MOST_METRICS, validate_default=True)
    limits: Annotated[Limits, BeforeValidator(_with_sizes)] = Field(default_factory=Limits)
    resources: Annotated[Resources, BeforeValidator(_with_sizes)] = Field(default_factory=Resources)
    ambient: dict[str, Any] = {}
    validation: Validation = Field(default_factory=Validation)
    claims: Annotated[dict[Label, Claim], BeforeValidator(_of_own_name)] = Field({}, max_length=100)

    @field_validator("ambient")
    @classmethod
    def _pinnable(cls, changes: dict[str, Any]) -> dict[str, Any]:
        for name, value in changes.items():
            if name not in pinned_env.NAMES:
                raise ValueError(
                    f"{name} is not one of {', '.join(pinned_env.NAMES)}; put it in env"
                )
            if value is not False and not (isinstance(value, str) and value.isprintable()):
                raise ValueError(f'write {name} as "text" in quotes, or as false to unpin it')
        return changes

    @field_validator("metrics", mode="before")
    @classmethod
    def _declared(cls, metrics: Any, info: ValidationInfo) -> Any:
        harness = info.data.get("harness")
        if harness is None:  # its own mistake is the one to report
            return {}
        if not harness.builtin and not metrics:
            raise ValueError("declare each metric, like [metrics.accuracy] with min and max")
        tables = isinstance(metrics, dict) and all(isinstance(m, dict) for m in metrics.values())
        return harness.builtin.metrics(metrics) if harness.builtin and tables else metrics

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.model and not self.dataset:
            raise ValueError('add [dataset], with sealed = "data.sealed" or public = "FOLDER"')
        if not self.model and self.harness.builtin:
            raise ValueError("the built-in harness needs a model to call; add [model]")
        if not self.model and self.harness.network == "node":
            raise ValueError('a run without a model cannot have network = "node"; use allow')
        if PUBLIC_INPUT in self.harness.inputs and not self.sealed:
            raise ValueError(f"give harness.inputs.{PUBLIC_INPUT} as [dataset] public = ...")
        if sum(len(part.inputs) for part in self.parts()) >= MOST_INPUTS:
            raise ValueError(f"it has {MOST_INPUTS:,} inputs or more; put some into one folder")
        for name, metric in self.metrics.items():
            _check_pattern(name, metric.pattern, self.harness)
        check_evaluation(self.metrics, self.claims, self.validation.relations)
        self.builtin_settings()
        return self

    @model_validator(mode="after")
    def _further_containers_fit(self) -> Self:
        if (self.services or self.sandbox) and not self.model:
            raise ValueError("services and a sandbox stand beside a model; add [model]")
        if self.sandbox and self.harness.builtin:
            raise ValueError("the built-in harness runs no commands; remove [sandbox]")
        if len(self.offers()) > 1:
            raise ValueError("a plan can name only one offer; give the others as images")
        if (shares := sum(s.gpus for s in self.services.values())) > self.resources.gpus:
            raise ValueError(
                f"the services' gpus come to {shares}, and resources.gpus is "
                f"{self.resources.gpus}; raise it to cover them and the model"
            )
        return self

    @model_validator(mode="after")
    def _microvm_fits(self) -> Self:
        tested = self.model or self.harness
        guests = [p for p in self.parts() if isinstance(p, Isolated) and p.isolation == "microvm"]
        if any(part is not tested for part in guests):
            raise ValueError(
                'only the model, or a harness that runs alone, can have isolation = "microvm"'
            )
        if guests and self.resources.gpus:
            raise ValueError(f"{microvm.GPUS}; remove resources.gpus, or use a container")
        return self

    def offers(self) -> list[str]:
        """The path of each offer that the plan names."""
        named = (self.model, *self.services.values())
        return [part.offer for part in named if isinstance(part, OfferedModel)]

    def builtin_settings(self, offer: Offer | None = None) -> dict[str, Any] | None:
        """None without the built-in harness, or if its settings need the offer and lack it."""
        model, builtin, chosen = self.model, self.harness.builtin, self._chosen_metrics()
        served = {}
        for name, part in [("", model), *self.services.items()]:
            if isinstance(part, Model):
                served[name] = Served(part.admitted(), part.name)
            elif part and offer:
                served[name] = Served(offer.model.routes, offer.served_name)
        if not (builtin and model) or (offer is None and "" not in served):
            return None
        if builtin.judge and builtin.judge.service in self.services.keys() - served.keys():
            return None
        protocol = model.protocol if isinstance(model, Model) else offer.protocol if offer else None
        routes, model_name = served.pop("")
        return builtin.settings(routes, protocol, model_name, chosen, served)

    def parts(self) -> list[Model | Harness | Sandbox]:
        """The containers that the plan itself describes."""
        named = (self.model, self.harness, *self.services.values(), self.sandbox)
        return [part for part in named if isinstance(part, Model | Harness | Sandbox)]

    @model_validator(mode="after")
    def _enough_memory(self) -> Self:
        if (self.resources.memory or 1 << 26) < 1 << 26:
            raise ValueError('resources.memory is under 64M; write it with a unit, like "8G"')
        return self

    @property
    def sealed(self) -> str | None:
        return self.dataset.sealed if self.dataset else None

    def paths(self) -> list[str]:
        """Every file and folder that the plan names."""
        found: dict[str, str] = {}
        self.relocated(lambda path: found.setdefault(path, path))
        return list(found)

    def relocated(self, move: Callable[[str], str]) -> "PlanFile":
        plan = self.as_typed()
        parts = [plan[role] for role in ("model", "harness", "sandbox") if role in plan]
        parts += plan.get("services", {}).values()
        places = [(plan["dataset"], kind) for kind in plan.get("dataset", ())]
        places += [(part, key) for part in parts for key in ("image", "offer")]
        places += [(part["inputs"], name) for part in parts for name in part.get("inputs", ())]
        places += [(part["microvm"], "kernel") for part in parts if "microvm" in part]
        expected = plan.get("validation", {}).get("files", {}).values()
        for table, key in (*places, *((file, "json_schema") for file in expected)):
            if key in table:
                table[key] = move(table[key])
        return PlanFile.model_validate(plan)

    def as_typed(self) -> dict[str, Any]:
        """The keys that were given, as TOML would hold them."""
        plan = self.model_dump(exclude_unset=True, exclude_none=True)
        if self.harness.builtin and "metrics" in plan:
            plan["metrics"] = {name: plan["metrics"][name] for name in self._chosen_metrics()}
        return plan

    def _chosen_metrics(self) -> list[str]:
        """Without the ends of intervals, which the built-in harness adds."""
        return [name for name in self.metrics if not name.endswith(("_low", "_high"))]


def dumps(plan: PlanFile) -> str:
    return tomli_w.dumps(plan.as_typed())


def read(path: Path) -> PlanFile:
    return config_files.load(PlanFile, path, "plan")
