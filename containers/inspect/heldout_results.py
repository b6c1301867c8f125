"""Turns a stock tool's results into the files that heldout reads from /out.

An image is built from one folder, so lm-eval/ and inspect/ each hold this file. Keep them equal.
"""

import json
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, quantiles
from typing import Any

_ENDS = ("_low", "_high")
_Z = NormalDist().inv_cdf(0.975)


class Failed(Exception):
    """The run has no score."""


@dataclass(frozen=True)
class Result:
    """One of the tool's figures. If it is a mean over items, `marks` has theirs by their number."""

    value: Any
    marks: dict[int, float] | None = None


@dataclass
class Scored:
    results: dict[str, Result] = field(default_factory=dict)  # by their full names
    items: dict[int, dict[str, Any]] = field(default_factory=dict)  # by their numbers, from 1
    warnings: list[str] = field(default_factory=list)


def share(first: int, size: int, env: Mapping[str, str]) -> range:
    """Return the places of this run's items in a task that follows `first` items of others."""
    total = int(env.get("HELDOUT_SHARDS", 1))
    return range((int(env.get("HELDOUT_SHARD", 1)) - 1 - first) % total, size, total)


def require_enough(items: int, env: Mapping[str, str]) -> None:
    if int(env.get("HELDOUT_SHARDS", 0)) > items:
        raise Failed(f"there are more shards than the {items} items. Use fewer shards.")


def mean_of(value: Any, marks: dict[int, Any]) -> Result:
    """Return the result with `marks` only if `value` really is their mean."""
    numbers = [value, *marks.values()]
    if not marks or not all(isinstance(n, int | float) and math.isfinite(n) for n in numbers):
        return Result(value)
    if not math.isclose(fmean(marks.values()), value, rel_tol=1e-9, abs_tol=1e-12):
        return Result(value)
    return Result(value, {item: float(mark) for item, mark in marks.items()})


def wanted(env: Mapping[str, str]) -> dict[str, str]:
    """Return the tool's name for each declared metric, other than the ends of intervals."""
    names = json.loads(env["HELDOUT_METRICS"])
    ends = {name + end for name in names for end in _ENDS}
    return {
        name: env.get(f"METRIC_{name}", name)
        for name in names
        if name not in ends or f"METRIC_{name}" in env
    }


def write(
    out: Path, scored: Scored, spellings: Callable[[str], Collection[str]], env: Mapping[str, str]
) -> None:
    """Write the items, the warnings, and the metrics or a shard's counts."""
    chosen = {
        name: scored.results[_fitting(name, spelled, scored.results, spellings)]
        for name, spelled in wanted(env).items()
    }
    with open(out / "items.jsonl", "w") as lines:
        for number, item in sorted(scored.items.items()):
            marks = {n: r.marks[number] for n, r in chosen.items() if number in (r.marks or ())}
            print(json.dumps({"item": number, **item, "metrics": marks}), file=lines)
    (out / "summary.json").write_text(json.dumps({"warnings": scored.warnings}))
    if "HELDOUT_SHARD" in env:
        counts = {name: _counts(name, result) for name, result in chosen.items()}
        (out / "counts.json").write_text(json.dumps(counts))
        return
    metrics = {name: result.value for name, result in chosen.items()}
    ends = set(json.loads(env["HELDOUT_METRICS"])) - chosen.keys()
    for name in {end.rpartition("_")[0] for end in ends}:
        interval = _interval(name, chosen.get(name, Result(None)))
        metrics |= {name + e: at for e, at in zip(_ENDS, interval, strict=True) if name + e in ends}
    (out / "metrics.json").write_text(json.dumps(metrics))


def _fitting(
    name: str, spelled: str, keys: Collection[str], spellings: Callable[[str], Collection[str]]
) -> str:
    fits = [key for key in keys if spelled in spellings(key)]
    if len(fits) != 1:
        raise Failed(
            f"the metric {spelled} fits {len(fits)} results. Declare it as, or set "
            f"harness.env.METRIC_{name} to, one of: {'  '.join(fits or keys)}"
        )
    return fits[0]


def _is_share(marks: Iterable[float]) -> bool:
    return all(mark in (0, 1) for mark in marks)


def _counts(name: str, result: Result) -> dict[str, int]:
    if result.marks is None or not _is_share(result.marks.values()):
        raise Failed(
            f"{name} is not a share of items that are each marked 0 or 1, so it cannot be "
            "combined across shards. Remove it, or run without --shards."
        )
    return {"right": int(sum(result.marks.values())), "of": len(result.marks)}


def _interval(name: str, result: Result) -> tuple[float, float]:
    """Wilson's 95% interval for a share, and a percentile bootstrap for any other mean."""
    if not result.marks:
        raise Failed(
            f"{name} is not a mean over items, so it has no interval. "
            f"Remove {name}_low and {name}_high from the plan."
        )
    marks = [mark for _, mark in sorted(result.marks.items())]
    count, mean = len(marks), result.value
    if _is_share(marks):
        weight = _Z**2 / count
        reach = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
        low, high = ((mean + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
        low, high = max(low, 0.0), min(high, 1.0)
    else:
        draw = random.Random(0).choices
        means = (fmean(draw(marks, k=count)) for _ in range(1000))
        low, *_, high = quantiles(means, n=40, method="inclusive")
    return min(low, mean), max(high, mean)
