"""Lays out one metric over a row of runs. Across is in percent, so the plot fits any width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from heldout.scores import interval, with_interval
from heldout_control.console.listing import Listed

TOP, BOTTOM, NO_SCORE = 16, 196, 232  # in pixels; runs without a score have a lane of their own
_LABELS = 5


@dataclass(frozen=True)
class Mark:
    """One run's point in the plot. `x` is in percent, and `y` in pixels."""

    run: Listed
    score: float | None
    words: str  # the score with its interval
    x: float
    y: float
    labelled: bool


@dataclass(frozen=True)
class Plot:
    """The points and the scale of one metric's plot."""

    marks: list[Mark]  # oldest first
    ticks: list[tuple[str, float]]  # a label and its height
    scores: list[float]

    @property
    def margin(self) -> int:
        """The width that the scale's labels need, in pixels."""
        return 12 + 8 * max([4, *(len(label) for label, _ in self.ticks)])


def ticks_between(low: float, high: float) -> list[Decimal]:
    """Choose round values for a scale that encloses `low` and `high`."""
    least, most = Decimal(repr(low)), Decimal(repr(high))
    span = most - least or abs(most) or Decimal(1)
    unit = Decimal(1).scaleb((span / 4).adjusted())
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times * 4 >= span)
    first, last = math.floor(least / step), math.ceil(most / step)
    if first == last:  # a scale needs two ticks
        first -= 1
    return [step * n for n in range(first, last + 1)]


def lay_out(runs: Sequence[Listed], metric: str | None) -> Plot:
    """Place each run's score in a plot. `runs` come oldest first.

    They are spaced evenly, and not by time, so that a burst of runs stays readable.
    """
    name = metric or ""
    values = [run.status.metrics.get(name) for run in runs]
    scores = [value for value in values if value is not None]
    ticks = ticks_between(min(scores), max(scores)) if scores else []

    def height(value: Decimal) -> float:
        return round(
            BOTTOM - (BOTTOM - TOP) * float((value - ticks[0]) / (ticks[-1] - ticks[0])), 1
        )

    every = math.ceil(len(runs) / _LABELS)
    marks = [
        Mark(
            run=run,
            score=value,
            words="" if value is None else with_interval(value, interval(run.status.metrics, name)),
            x=round(100 * (n + 0.5) / len(runs), 2),
            y=NO_SCORE if value is None else height(Decimal(repr(value))),
            labelled=n % every == every // 2,
        )
        for n, (run, value) in enumerate(zip(runs, values, strict=True))
    ]
    return Plot(marks, [(f"{tick.normalize():f}", height(tick)) for tick in ticks], scores)
