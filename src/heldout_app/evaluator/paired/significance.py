"""The difference between two models on the same items, its 95% interval, and a two-sided p-value.

Pure, and the same for the same items. Every difference is the second model minus the first.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import NormalDist, fmean, quantiles
from typing import Any, TypeVar

from heldout.verdict.cautions import Caution
from heldout_app.evaluator.paired.distributions import boundary, coin_tails, t_quantile, t_tails

T = TypeVar("T")
_Z = NormalDist().inv_cdf(0.975)
_MOST_ROUNDS, _FEWEST_ROUNDS, _MOST_DRAWS = 2048, 200, 4_000_000


@dataclass(frozen=True)
class Difference:
    difference: float
    low: float  # this and `high` are the ends of its 95% interval
    high: float
    p: float
    method: str

    @property
    def significant(self) -> bool:
        return self.p < 0.05


@dataclass(frozen=True, kw_only=True)
class Paired(Difference):
    """The result of `heldout compare --paired`. Its fields are the keys of --json."""

    metric: str
    items: int
    runs: list[int | None]
    cautions: list[list[Caution]]  # each run's own

    def to_json(self) -> dict[str, Any]:
        return {"metric": self.metric} | asdict(self)


def of_means(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Compare the means of two or more pairs of per-item scores."""
    gaps = [b - a for a, b in zip(first, second, strict=True)]
    if {*first, *second} <= {0, 1}:
        return of_marks(gaps.count(1), gaps.count(-1), len(gaps))
    mean, freedom = fmean(gaps), len(gaps) - 1
    if min(gaps) == max(gaps):
        # t would be infinite, and p zero even for two items.
        p = coin_tails(len(gaps), 0) if mean else 1.0
        return Difference(
            mean, mean, mean, p, "sign test, as every item differs by the same amount"
        )
    error = math.dist(gaps, [mean] * len(gaps)) / math.sqrt(freedom * len(gaps))
    reach, p = t_quantile(freedom) * error, t_tails(mean / error, freedom)
    return Difference(mean, mean - reach, mean + reach, p, "paired t test and interval")


def of_marks(gained: int, lost: int, items: int) -> Difference:
    """Compare two shares, from the counts of items that only the second or the first got right."""

    def plausible(gap: float) -> bool:
        # Tango's score test. `losing` is the likeliest share of lost items, given this gap.
        linear = (2 * items - gained + lost) * gap - gained - lost
        root = math.sqrt(max(0, linear**2 + 8 * items * lost * gap * (1 - gap)))
        losing = (root - linear) / (4 * items)
        variance = items * (2 * losing + gap * (1 - gap))
        return (gained - lost - items * gap) ** 2 <= _Z**2 * variance

    found = (gained - lost) / items
    low, high = (boundary(plausible, found, end) for end in (-1, 1))
    method = "McNemar's exact test, and Tango's score interval"
    return Difference(found, low, high, coin_tails(gained, lost), method)


def by_resampling(
    statistic: Callable[[Sequence[T]], float], first: Sequence[T], second: Sequence[T]
) -> Difference:
    """Compare a statistic that is no mean over items, such as macro F1."""
    pairs, draws = list(zip(first, second, strict=True)), random.Random(0)
    rounds = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, _MOST_DRAWS // len(pairs)))

    def gap(sample: list[tuple[T, T]]) -> float:
        return statistic([b for _, b in sample]) - statistic([a for a, _ in sample])

    found = gap(pairs)
    gaps = (gap(draws.choices(pairs, k=len(pairs))) for _ in range(rounds))
    low, *_, high = quantiles(gaps, n=40, method="inclusive")
    same, differing = [p for p in pairs if p[0] == p[1]], [p for p in pairs if p[0] != p[1]]
    ways = [(pair, (pair[1], pair[0])) for pair in differing]
    if len(ways) < rounds.bit_length():
        swaps = (list(chosen) for chosen in itertools.product(*ways))
    else:  # the observed pairs count as one draw, so that p is never zero
        swaps = ([draws.choice(w) for w in ways] if n else differing for n in range(rounds))
    p = fmean(abs(gap(same + swapped)) >= abs(found) - 1e-12 for swapped in swaps)
    method = "paired permutation test, and paired bootstrap interval"
    return Difference(found, min(low, found), max(high, found), p, method)
