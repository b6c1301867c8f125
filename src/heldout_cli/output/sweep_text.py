"""A sweep's ranking, and whether a ranking held, as text."""

from collections.abc import Iterator, Sequence

from heldout.formats.base import printable
from heldout_app.evaluator.sweep.held import Held
from heldout_app.evaluator.sweep.ranking import METHOD, Standing
from heldout_app.evaluator.sweep.report import Result
from heldout_cli.output import text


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


def held_lines(found: Held) -> Iterator[str]:
    words = "held" if found.held else "DID NOT hold"
    yield f"The ranking by {found.metric} {words}; {found.better} is better."
    if found.moved:
        yield f"  Changed place, or has a run with no score: {printable(', '.join(found.moved))}"
    for n, side in enumerate(("First", "Second")):
        yield f"{side}, {'; '.join(found.trusted[n])}:"
        yield table(found.rankings[n])
    for name, said in found.cautions.items():
        yield f"CAUTION for {printable(name)}: {said}."
    standings = [s for ranking in found.rankings for s in ranking]
    if any(s.overlaps for s in standings):
        yield "Where intervals overlap, they do not settle the order."
    if any(len(s.scored) == 1 for s in standings):
        yield "One seed gives no interval, so the order may be chance."
    yield "What differed:"
    for name, layers in found.differences.items():
        said = "; ".join(f"{layer}: {', '.join(names)}" for layer, names in layers.items() if names)
        yield f"  {printable(name)}: {printable(said) or 'nothing that the bundles record'}"
