"""A finished sweep as JSON, CSV and SVG, all from one object."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import files
from heldout.verdict import cautions
from heldout_app.auditor import comparison
from heldout_app.evaluator.sweep import folder, plot
from heldout_app.evaluator.sweep.ranking import METHOD, Better, Standing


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


@dataclass(frozen=True)
class Result:
    name: str
    metric: str
    better: Better
    method: str
    ranking: list[Standing]
    runs: list[Row]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.runs if row.outcome != "succeeded"]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def result(listed: folder.Listing, runs: Sequence[comparison.Run]) -> Result:
    rows = []
    for cell, run in zip(listed.cells, runs, strict=True):
        v = run.verdict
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
            )
        )
    ranking = folder.standings(folder.by_variant(listed, runs), listed.metric, listed.better)
    return Result(listed.name, listed.metric, listed.better, METHOD, ranking, rows)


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
        ["rank", "variant", "metric", "mean", "low", "high", "scored", "runs", "overlaps"],
        (
            [
                *(s.rank, s.variant, found.metric, s.mean, s.low, s.high),
                *(len(s.scored), len(s.scores), "; ".join(s.overlaps)),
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
