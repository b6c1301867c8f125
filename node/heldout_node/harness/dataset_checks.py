"""Refuses rows that would be scored in silence, and probably not as they were meant."""

import re

from . import values
from .settings import Settings
from .tally import FEW, Tally

_HEADING = re.compile(
    r"(\w+ )?(label|class|category|target|sentiment|polarity|intent|topic|gold|truth|answer|"
    r"output|text|review|sentence|input)"
)
_NAME = re.compile(r"[^\W\d]\w*( \w+){0,2}")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_ENOUGH = 8  # With fewer items, a label that occurs once is nothing odd.


def check_rows(tally: Tally, settings: Settings) -> None:
    """Refuse rows that seem not to be items, and inputs that would give the labels away."""
    assert tally.last
    if settings.columns and _starts_with_header(tally, settings):
        settings.doubt(
            "first-row",
            f"{tally.alone()[0].place} looks like a header. Remove `columns`, and use the header's "
            "names for `input` and `label`.",
        )
    if _ends_with_total(tally):
        settings.doubt("last-row", f"{tally.last.place} looks like a total. Remove it.")
    if "mae" not in settings.metrics and _swapped(tally):
        settings.doubt(
            "swapped",
            "its inputs repeat a few values while nearly all its labels differ, so the labels "
            "may be what is sent. Check `input`, `label` and the order of any `columns`.",
        )
    for at in sorted(tally.copies):
        settings.doubt(
            "label-in-input",
            f"{settings.inputs[at]!r} equals the label on every row, so the labels would reach "
            "the model. Take it off `input`.",
        )


def _starts_with_header(tally: Tally, settings: Settings) -> bool:
    first, lone = next(iter(tally.firsts.values())), tally.alone()
    if not lone or lone[0] is not first or first.label.number is not None:
        return False
    others = tally.counts().keys() - {first.label.key}
    if len(others) > 1 and not any(isinstance(key, str) for key in others):
        return True
    names = [values.fold(text) for text in [*first.texts, first.label.text] if text]
    if not (settings.classifies and all(map(_NAME.fullmatch, names))):
        return False
    return bool(_HEADING.fullmatch(names[-1])) or (len(lone) == 1 and tally.rows >= _ENOUGH)


def _ends_with_total(tally: Tally) -> bool:
    last = tally.last
    if not (last and any(map(_TOTAL.fullmatch, [*last.texts, last.label.text]))):
        return False
    return tally.rows > 2 and tally.counts()[last.label.key] == 1


def _swapped(tally: Tally) -> bool:
    few = len(tally.some_inputs) <= min(FEW, tally.rows / 2)
    return few and tally.rows > 3 and len(tally.counts()) >= 0.9 * tally.rows
