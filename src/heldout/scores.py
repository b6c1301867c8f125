"""Words a run's metrics, with each interval as an interval: `0.875 (95%: 0.53 to 0.98)`.

A run signs an interval as two more metrics, NAME_low and NAME_high, and a group's score as
METRIC/VALUE. The terminal, the reports and the console all show scores through this module.
"""

from collections.abc import Collection, Mapping
from decimal import Decimal

from heldout.formats.base import printable

_ENDS = ("_low", "_high")


def number(value: float) -> str:
    """Format a score with every digit that the record has, and no exponent."""
    return f"{Decimal(repr(value)).normalize():f}"


def with_interval(value: float, ends: tuple[float, float] | None) -> str:
    """Format a score and its 95% interval, whose ends are rounded to two digits of its width."""
    if ends is None:
        return number(value)
    low, high = ends
    first = max(0, 1 - Decimal(repr(high - low)).adjusted()) if low < high else 17
    for places in range(first, 18):
        short = round(low, places), round(high, places)
        # Rounding must not put the score outside its interval, nor make an end touch zero.
        if short[0] <= value <= short[1] and list(map(bool, short)) == [bool(low), bool(high)]:
            low, high = short
            break
    return f"{number(value)} (95%: {number(low)} to {number(high)})"


def interval(metrics: Mapping[str, float], name: str) -> tuple[float, float] | None:
    """Return a metric's interval, if the run gave both ends and they enclose the metric."""
    low, value, high = (metrics.get(name + end) for end in ("_low", "", "_high"))
    if low is None or value is None or high is None or not low <= value <= high:
        return None
    return low, high


def overall(names: Collection[str]) -> list[str]:
    """Name the metrics that are neither a group's nor an end of another's interval."""
    ends = {n + end for n in names if all(n + end in names for end in _ENDS) for end in _ENDS}
    return [name for name in names if name not in ends and not _of_a_group(name, names)]


def in_words(metrics: Mapping[str, float]) -> dict[str, str]:
    """Format each score with its interval, by name. The overall scores come before the groups'."""
    shown: dict[str, str] = {}
    folded: set[str] = set()
    for name in sorted(metrics, key=len):  # so that a score comes before its ends
        if name not in folded:
            ends = interval(metrics, name)
            shown[name] = with_interval(metrics[name], ends)
            folded |= {name + end for end in _ENDS if ends}
    names = sorted((n for n in metrics if n in shown), key=lambda n: _of_a_group(n, metrics))
    return {name: shown[name] for name in names}


def one_line(metrics: Mapping[str, float], width: int = 200) -> str:
    """List the overall scores that fit in `width`, and count the rest. No number is cut short."""
    shown = in_words(metrics)
    said = [f"{printable(n)} = {words}" for n, words in shown.items() if not _of_a_group(n, shown)]
    for count in range(len(said), 0, -1):
        rest = [f"and {len(shown) - count} more"] if count < len(shown) else []
        if len(line := ", ".join(said[:count] + rest)) <= width:
            return line
    return "see --json for its metrics" if shown else ""


def _of_a_group(name: str, names: Collection[str]) -> bool:
    metric, slash, _ = name.partition("/")
    return bool(slash) and metric in names
