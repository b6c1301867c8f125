"""Means, intervals and places. Pure: the scores come from verified bundles."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from heldout import relations
from heldout_app.evaluator.paired.distributions import t_quantile
from heldout_app.evaluator.paired.significance import Difference

Better = Literal["higher", "lower"]
Interval = tuple[float, float]
OVER_SEEDS = "95% Student t interval of the mean over seeds"
OVER_ITEMS = "runs' own 95% interval over items, widened to Student t over seeds"


@dataclass(frozen=True, kw_only=True)
class Standing:
    rank: int | None  # None if a run gave no score: a variant must not gain by failing
    variant: str
    mean: float | None
    low: float | None
    high: float | None
    scores: list[float | None]
    overlaps: list[str]
    over_items: bool = False  # whether the interval covers the choice of items
    against: str | None = None  # the variant above, with which this one was compared item by item
    paired: Difference | None = None  # this variant minus that one

    @property
    def scored(self) -> list[float]:
        return [score for score in self.scores if score is not None]


def method(standings: Sequence[Standing]) -> str:
    return OVER_ITEMS if any(s.over_items for s in standings) else OVER_SEEDS


def rank(
    scores: Mapping[str, Sequence[float | None]],
    better: Better,
    intervals: Mapping[str, Sequence[Interval | None]] | None = None,
) -> list[Standing]:
    """Best first, then those with no place. Equal means share a place.

    `intervals` are those over items, one for each run that has a score.
    """
    sign = 1 if better == "lower" else -1
    rows = [
        _standing(name, list(each), (intervals or {}).get(name, []))
        for name, each in scores.items()
    ]
    keys = {r.variant: sign * r.mean for r in rows if r.mean is not None and None not in r.scores}
    placed = sorted((r for r in rows if r.variant in keys), key=lambda r: keys[r.variant])
    return [
        replace(
            row,
            rank=1 + sum(key < keys[row.variant] for key in keys.values()),
            overlaps=[r.variant for r in placed if r is not row and _overlap(r, row)],
        )
        for row in placed
    ] + [row for row in rows if row.variant not in keys]


def tie(standings: Sequence[Standing], test: Callable[[str, str], Difference]) -> list[Standing]:
    """Going down, a variant shares the last place opened unless `test` puts it behind its leader.

    Testing only against that leader keeps the places in the order of the means.
    """
    found = list(standings)
    leader = found[0]
    for place, row in enumerate(standings[1:], 1):
        if row.rank is not None:
            paired = test(leader.variant, row.variant)
            found[place] = replace(row, against=leader.variant, paired=paired)
            if paired.significant and row.mean != leader.mean:
                leader = replace(row, rank=place + 1)
            found[place] = replace(found[place], rank=leader.rank)
    return found


def _standing(variant: str, scores: list[float | None], own: Sequence[Interval | None]) -> Standing:
    # As decimals, so that 0.1 and 0.2 tie with 0.15 and 0.15.
    exact = [relations.exact(score) for score in scores if score is not None]
    mean = float(statistics.mean(exact)) if exact else None
    low = high = None
    if mean is not None and len(exact) > 1:
        half = t_quantile(len(exact) - 1) * math.sqrt(statistics.variance(exact) / len(exact))
        low, high = mean - half, mean + half
    # A bootstrap over items that all score alike has no width, and so says nothing.
    ends = [interval for interval in own if interval and interval[0] < interval[1]]
    over_items = bool(ends) and None not in own
    if over_items:
        # Every seed meets the same items, so more seeds do not narrow this interval.
        lows, highs = zip(*ends, strict=True)
        least, most = (float(statistics.mean(map(relations.exact, e))) for e in (lows, highs))
        low = least if low is None else min(low, least)
        high = most if high is None else max(high, most)
    elif low == high:  # equal scores say nothing of how far they could be off
        low = high = None
    return Standing(
        rank=None,
        variant=variant,
        mean=mean,
        low=low,
        high=high,
        scores=scores,
        overlaps=[],
        over_items=over_items,
    )


def _overlap(a: Standing, b: Standing) -> bool:
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return False
    return a.low <= b.high and b.low <= a.high
