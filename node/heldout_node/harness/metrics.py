"""The metrics and their 95% intervals. An answer of None is scored as the worst there could be."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, quantiles
from typing import TypeVar

from .settings import DatasetError
from .values import Key, Value

T = TypeVar("T")
Pair = tuple[Value, Value | None]  # label, answer
Estimate = tuple[float, float, float]  # value, low, high
_Z = NormalDist().inv_cdf(0.975)


def score(names: list[str], pairs: list[Pair], span: list[float] | None) -> dict[str, float]:
    """Compute each named metric, with its interval as `NAME_low` and `NAME_high`."""
    scores: dict[str, float] = {}
    for name in names:
        estimate = _estimate(name, pairs, span)
        scores.update(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
    return scores


def share(name: str, marks: list[bool]) -> dict[str, float]:
    """Compute the share of items that are marked right, with its interval."""
    estimate = _wilson(sum(marks), len(marks))
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def is_correct(label: Value, answer: Value | None) -> bool:
    """Say whether the answer means the label, as `1.0` means `1`."""
    return answer is not None and answer.key == label.key


def is_exact(label: Value, answer: Value | None) -> bool:
    """Say whether the answer is written as the label is."""
    return answer is not None and answer.text == label.text


def error(label: Value, answer: Value | None, span: list[float] | None) -> float:
    """Return the answer's absolute error within `span`, or the worst possible if it is missing."""
    truth, said = label.number, answer.number if answer else None
    assert truth is not None
    if said is not None:
        return abs(truth - (min(max(said, span[0]), span[1]) if span else said))
    if span is None:
        raise DatasetError(
            "mae has no worst answer for an unanswered item. Set range = [LOW, HIGH]."
        )
    return max(truth - span[0], span[1] - truth)


def _estimate(name: str, pairs: list[Pair], span: list[float] | None) -> Estimate:
    if name == "mae":
        return _bootstrap(fmean, [error(label, answer, span) for label, answer in pairs])
    if name == "macro_f1":
        classes: dict[Key, int] = {}
        truths = [classes.setdefault(label.key, len(classes)) for label, _ in pairs]
        guesses = [classes.get(answer.key) if answer else None for _, answer in pairs]
        return _bootstrap(_macro_f1, list(zip(truths, guesses, strict=True)))
    right = {"accuracy": is_correct, "exact_match": is_exact}[name]
    return _wilson(sum(right(*pair) for pair in pairs), len(pairs))


def _macro_f1(pairs: Sequence[tuple[int, int | None]]) -> float:
    """The mean over the true labels of 2 * hits / (items + guesses)."""
    items, guesses, hits, blanks = Counter[int](), Counter[int](), Counter[int](), Counter[int]()
    for (truth, guess), count in Counter(pairs).items():
        items[truth] += count
        if guess is None:
            blanks[truth] += count
        else:
            guesses[guess] += count
            hits[truth] += count * (guess == truth)
    sizes = {label: items[label] + guesses[label] for label in items}
    _guess_worst(sizes, hits, blanks)
    return fmean(2 * hits[label] / size for label, size in sizes.items())


def _guess_worst(sizes: dict[int, int], hits: Counter[int], blanks: Counter[int]) -> None:
    """Add each blank to the wrong label where it costs most, or silence would spare precision.

    A label loses less with each further wrong guess, so the greedy choice is the exact worst.
    """

    def change(label: int) -> tuple[float, int]:
        return -hits[label] / (sizes[label] * (sizes[label] + 1)), label

    left = blanks.total()
    room = {label: left - blanks[label] for label in sizes}  # A label's own blanks would be hits.
    heap = sorted(change(label) for label in sizes if room[label])
    while left and heap:
        _, label = heapq.heappop(heap)
        sizes[label] += 1
        room[label] -= 1
        left -= 1
        if room[label]:
            heapq.heappush(heap, change(label))


def _wilson(right: int, count: int) -> Estimate:
    share = right / count
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(right * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return share, min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach))


def _bootstrap(statistic: Callable[[list[T]], float], sample: list[T]) -> Estimate:
    rounds = max(200, min(1000, 10**7 // len(sample)))
    draw = random.Random(0).choices
    cuts = quantiles(
        (statistic(draw(sample, k=len(sample))) for _ in range(rounds)), n=40, method="inclusive"
    )
    point = statistic(sample)
    return point, min(point, cuts[0]), max(point, cuts[-1])
