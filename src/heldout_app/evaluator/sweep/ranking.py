"""Means, intervals and places. Pure: the scores come from verified bundles."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from heldout import relations

Better = Literal["higher", "lower"]
METHOD = "95% Student t interval of the mean over seeds"


@dataclass(frozen=True, kw_only=True)
class Standing:
    rank: int | None  # None if a run gave no score: a variant must not gain by failing
    variant: str
    mean: float | None
    low: float | None
    high: float | None
    scores: list[float | None]
    overlaps: list[str]

    @property
    def scored(self) -> list[float]:
        return [score for score in self.scores if score is not None]


def t_quantile(freedom: int) -> float:
    """The t within which 95% of Student's distribution lies, on both sides."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) * tan(angle)), a finite series for whole degrees of freedom."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine**odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def rank(scores: Mapping[str, Sequence[float | None]], better: Better) -> list[Standing]:
    """Best first, then those with no place. Equal means share a place."""
    sign = 1 if better == "lower" else -1
    rows = [_standing(variant, list(values)) for variant, values in scores.items()]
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


def _standing(variant: str, scores: list[float | None]) -> Standing:
    # As decimals, so that 0.1 and 0.2 tie with 0.15 and 0.15.
    exact = [relations.exact(score) for score in scores if score is not None]
    mean = float(statistics.mean(exact)) if exact else None
    low = high = None
    if mean is not None and len(exact) > 1:
        half = t_quantile(len(exact) - 1) * math.sqrt(statistics.variance(exact) / len(exact))
        low, high = mean - half, mean + half
    return Standing(
        rank=None, variant=variant, mean=mean, low=low, high=high, scores=scores, overlaps=[]
    )


def _overlap(a: Standing, b: Standing) -> bool:
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return False
    return a.low <= b.high and b.low <= a.high
