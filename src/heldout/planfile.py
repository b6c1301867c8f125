"""The plan as an evaluator types it. Resolving turns it into `heldout.formats.plan.Plan`."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from heldout import typed_files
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
        taken = env.keys() & {"HOME", "HELDOUT_PORT", "HELDOUT_RELAY_SOCKET", "HELDOUT_MODEL_URL"}
        if taken:
            raise ValueError(f"heldout sets {min(taken)} itself; remove it")
        return env


class Model(Part):
    image: FilePath
    routes: list[Annotated[Route, BeforeValidator(_route)]] = Field(min_length=1, max_length=100)
    ready: UrlPath | None = None
    port: Port = 8000
    startup_seconds: Seconds = 120


class Harness(Part):
    image: FilePath
    network: HarnessNetwork = "none"


class PlanFile(Format):
    version: Version = 1
    name: Label
    dataset: Dataset
    model: Model
    harness: Harness
    metrics: dict[MetricName, Metric] = Field(min_length=1, max_length=100)
    limits: Annotated[Limits, BeforeValidator(_with_sizes)] = Limits()
    resources: Annotated[Resources, BeforeValidator(_with_sizes)] = Resources()

    @model_validator(mode="after")
    def _enough_memory(self) -> Self:
        if (self.resources.memory or 1 << 26) < 1 << 26:
            raise ValueError('resources.memory is under 64M; write it with a unit, like "8G"')
        return self


def read(path: Path) -> PlanFile:
    return typed_files.load(PlanFile, path, "plan")
