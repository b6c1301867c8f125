"""The plan as an evaluator types it. Resolving turns it into `heldout.formats.plan.Plan`."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from heldout import ambient, protocols, typed_files
from heldout.builtin import Builtin
from heldout.formats.base import Format, Label, Version, Word
from heldout.formats.plan import (
    Argument,
    HarnessNetwork,
    Limits,
    Metric,
    MetricName,
    Port,
    Resources,
    Route,
    Seconds,
    UrlPath,
    Variable,
)

_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}
_SIZES = ("memory", "body_bytes", "out_bytes", "log_bytes")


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


FilePath = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class Dataset(Format):
    sealed: FilePath


class Part(Format):
    command: list[Argument] = []
    env: dict[Variable, Argument] = {}
    inputs: dict[Word, FilePath] = {}

    @field_validator("env")
    @classmethod
    def _not_ours(cls, env: dict[str, str]) -> dict[str, str]:
        taken = {name for name in env if name == "HOME" or name.startswith("HELDOUT_")}
        if taken:
            raise ValueError(f"{min(taken)} is a name that heldout keeps for itself; remove it")
        return env


class Model(Part):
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


class Harness(Part):
    image: FilePath | None = None
    builtin: Builtin | None = None
    network: HarnessNetwork = "none"

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.image is None) == (self.builtin is None):
            raise ValueError("give either an image or a [harness.builtin] table")
        if self.builtin and (self.command or self.inputs or self.network != "none"):
            raise ValueError("the built-in harness takes no command, inputs or network")
        return self


class PlanFile(Format):
    version: Version = 1
    name: Label
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0  # the range of PYTHONHASHSEED
    dataset: Dataset
    model: Model
    harness: Harness
    metrics: dict[MetricName, Metric] = Field(default={}, max_length=100, validate_default=True)
    limits: Annotated[Limits, BeforeValidator(_with_sizes)] = Limits()
    resources: Annotated[Resources, BeforeValidator(_with_sizes)] = Resources()
    ambient: dict[str, Any] = {}

    @field_validator("ambient")
    @classmethod
    def _pinnable(cls, changes: dict[str, Any]) -> dict[str, Any]:
        for name, value in changes.items():
            if name not in ambient.NAMES:
                raise ValueError(f"{name} is not one of {', '.join(ambient.NAMES)}; put it in env")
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
    def _builtin_fits(self) -> Self:
        self.builtin_settings()
        return self

    def builtin_settings(self) -> dict[str, Any] | None:
        model, builtin = self.model, self.harness.builtin
        if builtin is None:
            return None
        chosen = [name for name in self.metrics if not name.endswith(("_low", "_high"))]
        return builtin.settings(model.admitted(), model.protocol, model.name, chosen)

    @model_validator(mode="after")
    def _enough_memory(self) -> Self:
        if (self.resources.memory or 1 << 26) < 1 << 26:
            raise ValueError('resources.memory is under 64M; write it with a unit, like "8G"')
        return self


def read(path: Path) -> PlanFile:
    return typed_files.load(PlanFile, path, "plan")
