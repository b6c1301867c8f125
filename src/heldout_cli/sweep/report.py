"""A finished sweep as text, JSON, CSV and SVG, all from one object."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import files
from heldout_cli import comparison, text
from heldout_cli.sweep import folder, plot
from heldout_cli.sweep.ranking import METHOD, Better, Standing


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
                text.caution_labels(v.cautions),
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


def table(ranking: Sequence[Standing]) -> str:
    means = {s.mean for s in ranking if s.mean is not None}
    digits = next(n for n in range(6, 18) if len({f"{m:.{n}g}" for m in means}) == len(means))
    rows = [
        (
            s.rank,
            s.variant,
            None if s.mean is None else f"{s.mean:.{digits}g}",
            None if s.low is None else f"{s.low:.{digits}g} to {s.high:.{digits}g}",
            f"{len(s.scored)} of {len(s.scores)}",
            f"{len(s.overlaps)} others" if len(names) > 80 else names or None,
        )
        for s in ranking
        for names in [", ".join(s.overlaps)]
    ]
    return text.table(("RANK", "VARIANT", "MEAN", "95% INTERVAL", "SCORED", "OVERLAPS"), rows)


def lines(found: Result) -> Iterator[str]:
    levels = " and ".join(sorted({row.level for row in found.runs if row.level})) or "none"
    yield f"{found.name}: {len(found.runs)} verified bundles, at level {levels}."
    if found.runs[0].public:
        yield f"  {text.PUBLIC}"
    yield f"Ranked by {found.metric}; {found.better} is better."
    yield table(found.ranking)
    for variant, said in dict.fromkeys((r.variant, r.cautions) for r in found.runs if r.cautions):
        yield f"CAUTION for {variant}: {said}."
    for row in found.failed:
        yield f"{row.variant}, seed {row.seed}: {row.outcome} ({row.reason}); see {row.bundle}."
    if found.failed:
        yield "A variant with a run that gave no score has no rank."
    if all(len(s.scored) < 2 for s in found.ranking):
        yield "One seed gives no interval, so nothing here says that an order is more than chance."
        return
    yield f"Each interval is the {METHOD}. It does not cover the choice of items."
    if any(s.overlaps for s in found.ranking):
        yield "Where intervals overlap, they do not settle the order."
    if same := [s.variant for s in found.ranking if s.low is not None and s.low == s.high]:
        yield f"Every seed gave the same score for {', '.join(same)}. Is HELDOUT_SEED used?"
