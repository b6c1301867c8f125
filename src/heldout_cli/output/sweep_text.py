"""A sweep's ranking, and whether a ranking held, as text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from heldout import scores
from heldout.formats.base import printable
from heldout_app.evaluator.sweep.held import Held
from heldout_app.evaluator.sweep.ranking import Standing
from heldout_cli.output import comparison_text, text

if TYPE_CHECKING:  # `compare` needs no control plane
    from heldout_app.evaluator.sweep.report import Result


def table(ranking: Sequence[Standing]) -> str:
    means = {s.mean for s in ranking if s.mean is not None}
    digits = next(n for n in range(6, 18) if len({f"{m:.{n}g}" for m in means}) == len(means))
    rows = [
        (
            s.rank,
            s.variant,
            _mean(s, digits),
            f"{len(s.scored)} of {len(s.scores)}",
            f"{len(s.overlaps)} others" if len(names) > 80 else names or None,
        )
        for s in ranking
        for names in [", ".join(s.overlaps)]
    ]
    return text.table(("RANK", "VARIANT", "MEAN", "SCORED", "OVERLAPS"), rows)


def _mean(standing: Standing, digits: int) -> str | None:
    if standing.mean is None:
        return None
    mean, low, high = float(f"{standing.mean:.{digits}g}"), standing.low, standing.high
    ends = None if low is None or high is None else (min(low, mean), max(high, mean))
    return scores.with_interval(mean, ends)


def lines(found: "Result") -> Iterator[str]:
    levels = " and ".join(sorted({row.level for row in found.runs if row.level})) or "none"
    yield f"{found.name}: {len(found.runs)} verified bundles, at level {levels}."
    if found.runs[0].public:
        yield f"  {text.PUBLIC}"
    yield f"Ranked by {found.metric}; {found.better} is better."
    yield table(found.ranking)
    for variant, said in dict.fromkeys((r.variant, r.cautions) for r in found.runs if r.cautions):
        yield f"CAUTION for {variant}: {said}."
    for variant, said in dict.fromkeys((r.variant, w) for r in found.runs for w in r.warnings):
        yield text.wrapped(f"WARNING from the harness for {variant}: {said}", "")
    for row in found.runs:
        if row.error_replies:
            errors = text.error_replies(row.error_replies)
            yield f"{row.variant}, seed {row.seed}: of the calls, {errors}."
    for row in found.failed:
        yield f"{row.variant}, seed {row.seed}: {row.outcome} ({row.reason}); see {row.bundle}."
    if found.failed:
        yield "A variant with a run that gave no score has no rank."
    yield from _paired(found)
    yield from _intervals(found)


def _paired(found: "Result") -> Iterator[str]:
    if found.unpaired:
        yield text.wrapped(f"The ranks follow the means, with no paired test: {found.unpaired}", "")
    elif any(s.paired for s in found.ranking):
        yield "Variants share a rank unless a paired test on their items gives p below 0.05:"
    for s in found.ranking:
        if s.paired:
            yield f"  {s.variant} minus {s.against}: {comparison_text.difference(s.paired)}"


def _intervals(found: "Result") -> Iterator[str]:
    ranking, tested = found.ranking, any(s.paired for s in found.ranking)
    if any(s.low is not None for s in ranking):
        covers = (
            "" if any(s.over_items for s in ranking) else " It does not cover the choice of items."
        )
        yield f"Each interval is the {found.method}.{covers}"
    elif not tested and all(len(s.scored) < 2 for s in ranking):
        yield "One seed gives no interval, so nothing here says that an order is more than chance."
    if not tested and any(s.overlaps for s in ranking):
        yield "Where intervals overlap, they do not settle the order."
    if same := [s.variant for s in ranking if len(s.scored) > 1 and len(set(s.scored)) == 1]:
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
    if any(len(s.scored) == 1 and s.low is None for s in standings):
        yield "One seed gives no interval, so the order may be chance."
    yield "What differed:"
    for name, layers in found.differences.items():
        said = "; ".join(f"{layer}: {', '.join(names)}" for layer, names in layers.items() if names)
        yield f"  {printable(name)}: {printable(said) or 'nothing that the bundles record'}"
