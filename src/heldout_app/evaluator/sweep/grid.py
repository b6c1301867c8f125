"""The sweep file as an evaluator types it, and the plans that it stands for."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from heldout import scores
from heldout.config import config_files, planfile
from heldout.config.planfile import Seed
from heldout.errors import InputError
from heldout.formats.base import Format, Version, Word
from heldout.formats.plan import MetricName, Variable
from heldout_app.evaluator.sweep.ranking import Better

MOST_RUNS = 1000
_LONGEST_LABEL = 80  # it goes into the plan's name, and the table


def _text(value: Any) -> Any:
    if isinstance(value, bool | float):  # 3.10 would reach the program as 3.1
        raise ValueError('write the value in "quotes", as the program should read it')
    return str(value) if isinstance(value, int) else value


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("a value is given twice; remove one")
    return values


_Value = Annotated[str, BeforeValidator(_text), Field(pattern=r"^[^\p{Cc}]*$")]
_Values = Annotated[list[_Value], Field(min_length=1), AfterValidator(_distinct)]


class SweepFile(Format):
    version: Version = 1
    plan: planfile.FilePath
    seeds: Annotated[list[Seed], Field(min_length=1), AfterValidator(_distinct)] | None = None
    repeats: Annotated[int, Field(ge=1, le=MOST_RUNS)] | None = None
    metric: MetricName | None = None
    better: Better  # no default: a wrong guess would turn the ranking upside down
    models: dict[Word, dict[str, Any]] = {}
    parameters: dict[Literal["model", "harness"], dict[Variable, _Values]] = {}

    @model_validator(mode="after")
    def _seeded_once(self) -> Self:
        if self.seeds and self.repeats:
            raise ValueError("give either seeds or repeats")
        return self


class Grid:
    """Each variant, by its label, is run once with each seed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        table = config_files.read_toml(path, "sweep file")
        if "harness" in table and "plan" not in table:
            raise InputError(
                f'{path} is a plan. Name a sweep file, which has plan = "{path.name}".'
            )
        typed = self._typed = config_files.validate(SweepFile, table, f"the sweep file {path}")
        plan = path.parent / typed.plan
        self._table = config_files.read_toml(plan, "plan")
        base = config_files.validate(planfile.PlanFile, self._table, f"the plan {plan}")
        self.folder, self.name, self.better = plan.parent, base.name, typed.better
        self.seeds = typed.seeds or [(base.seed + n) % 2**32 for n in range(typed.repeats or 1)]
        if "HELDOUT_SEED" in base.ambient:
            raise InputError(f"{plan} sets ambient.HELDOUT_SEED, which a sweep sets. Remove it.")
        if base.model is None and (typed.models or "model" in typed.parameters):
            raise InputError(f"{plan} has no [model] to vary. Use [parameters.harness].")
        self.variants = self._variants()
        self.metric = chosen_metric(typed.metric, list(base.metrics), 'metric = "NAME"')

    def _variants(self) -> dict[str, planfile.PlanFile]:
        models = self._typed.models or {"": {}}
        axes = [
            [(role, name, value) for value in values]
            for role, table in self._typed.parameters.items()
            for name, values in table.items()
        ]
        if (runs := math.prod(map(len, (models, self.seeds, *axes)))) > MOST_RUNS:
            count = runs if runs < 10**9 else "billions of"  # it may be too long to print
            raise InputError(f"{self._path} makes {count} runs. Split it: the most is {MOST_RUNS}.")
        variants = {}
        for model, settings in itertools.product(models, itertools.product(*axes)):
            label = " ".join([model, *(f"{name}={value}" for _, name, value in settings)])
            label = label.lstrip() or self.name[:_LONGEST_LABEL]
            if len(label) > _LONGEST_LABEL or label in variants:
                raise InputError(
                    f"the variant '{label}' needs a label of its own, of at most {_LONGEST_LABEL} "
                    "characters. Shorten the names and values."
                )
            table = self._table
            if model:
                table = _with_model(table, self._anchored(models[model]))
            for role, name, value in settings:
                if role == "model" and "offer" in table["model"]:
                    raise InputError(
                        f"the variant '{label}' sets {name} for an offered model, whose variables "
                        "its provider has fixed. Remove [parameters.model], or ask for an offer "
                        "with each value."
                    )
                table = _merged(table, {role: {"env": {name: value}}})
            variants[label] = config_files.validate(
                planfile.PlanFile, table, f"the variant '{label}' of {self._path}"
            )
        return variants

    def _anchored(self, model: dict[str, Any]) -> dict[str, Any]:
        """Its paths are relative to the sweep file, and the plan may lie elsewhere."""

        def anchor(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: anchor(path) for name, path in value.items()}
            is_path = value and isinstance(value, str)
            return str(self._path.parent.absolute() / value) if is_path else value

        return {k: anchor(v) if k in ("image", "inputs", "offer") else v for k, v in model.items()}


def _with_model(plan: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """An offer is a whole model, so it shares no key with the model that takes its place."""
    if "offer" in model or ("offer" in plan["model"] and "image" in model):
        return plan | {"model": model}
    return plan | {"model": _merged(plan["model"], model)}


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def chosen_metric(given: str | None, declared: list[str], how: str) -> str:
    overall = scores.overall(declared)
    if given is None and len(overall) == 1:
        return overall[0]
    if given is None or given not in declared:
        fault = f"{given!r} is not a declared metric" if given else "there are several metrics"
        raise InputError(f"{fault}. With {how}, rank by one of {', '.join(overall)}.")
    return given
