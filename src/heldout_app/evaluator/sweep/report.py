"""A finished sweep as JSON, CSV and SVG, all from one object."""

import csv
import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import files
from heldout.errors import InputError
from heldout.verdict import cautions
from heldout_app.auditor import comparison
from heldout_app.evaluator import sealed_notes
from heldout_app.evaluator.paired import items
from heldout_app.evaluator.paired.runs import difference
from heldout_app.evaluator.sweep import folder, plot
from heldout_app.evaluator.sweep.ranking import Better, Standing, method, tie
from heldout_app.home.home import Home


@dataclass(frozen=True)
class Row:
    variant: str
    seed: int
    run: int | None
    outcome: str | None
    reason: str | None
    level: str | None
    public: bool
    bundle: str
    metrics: dict[str, float]
    cautions: str  # their labels
    error_replies: dict[str, int] | None  # by status
    warnings: list[str]  # the harness's


@dataclass(frozen=True)
class Result:
    name: str
    metric: str
    better: Better
    method: str
    ranking: list[Standing]
    runs: list[Row]
    unpaired: str | None  # why the ranks follow the means alone, without the paired test

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.runs if row.outcome != "succeeded"]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def result(home: Home, listed: folder.Listing, runs: Sequence[comparison.Run]) -> Result:
    rows = []
    for cell, run in zip(listed.cells, runs, strict=True):
        v, notes = run.verdict, sealed_notes.read(home, run.path, run.results)
        rows.append(
            Row(
                cell.variant,
                cell.seed,
                v.run,
                v.outcome,
                v.reason,
                v.level,
                v.public,
                run.path.name,
                v.metrics,
                cautions.labels(v.cautions),
                notes.error_replies,
                notes.warnings,
            )
        )
    groups, metric = folder.by_variant(listed, runs), listed.metric
    ranking, unpaired = folder.standings(groups, metric, listed.better), None
    try:
        ranking = _with_ties(home, groups, metric, ranking)
    except InputError as error:
        unpaired = str(error)
    return Result(listed.name, metric, listed.better, method(ranking), ranking, rows, unpaired)


def _with_ties(
    home: Home, groups: Mapping[str, Sequence[comparison.Run]], metric: str, ranking: list[Standing]
) -> list[Standing]:
    @functools.lru_cache(maxsize=2)  # a place's leader, and the variant that is compared with it
    def read(variant: str) -> list[items.Items]:
        return [items.read(home, run, metric) for run in groups[variant]]

    return tie(ranking, lambda first, second: difference(read(first), read(second)))


def write(found: Result, output: Path) -> None:
    names = list(dict.fromkeys(name for row in found.runs for name in row.metrics))
    fixed = ("variant", "seed", "run", "outcome", "reason", "level", "public", "bundle")
    _csv(
        output / "runs.csv",
        [*fixed, *(f"metric {name}" for name in names), "cautions"],
        (
            [*(getattr(r, name) for name in fixed), *map(r.metrics.get, names), r.cautions]
            for r in found.runs
        ),
    )
    _csv(
        output / "ranking.csv",
        [
            "rank",
            "variant",
            "metric",
            "mean",
            "low",
            "high",
            "scored",
            "runs",
            "overlaps",
            "against",
            "p",
        ],
        (
            [
                *(s.rank, s.variant, found.metric, s.mean, s.low, s.high),
                *(len(s.scored), len(s.scores), "; ".join(s.overlaps)),
                *(s.against, s.paired and s.paired.p),
            ]
            for s in found.ranking
        ),
    )
    drawn = plot.svg(f"{found.name}: {found.metric}, {found.better} is better", found.ranking)
    files.write(output / "plot.svg", drawn)


def _csv(path: Path, heads: list[str], rows: Iterable[list[object]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([heads, *rows])
    files.write(path, table.getvalue().encode())
