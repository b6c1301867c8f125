"""Refuses items that would be scored in silence, and probably not as they were meant."""

import re
import unicodedata
from collections import Counter
from typing import Any

from . import values
from .item import Item
from .settings import DatasetError, Settings

_MISSING = {"na", "n/a", "nan", "null"}
_MISSING_AMONG_NUMBERS = _MISSING | {"none", "-", "?"}
_HEADING = re.compile(
    r"(\w+ )?(label|class|category|target|sentiment|polarity|intent|topic|gold|truth|answer|"
    r"output|text|review|sentence|input)"
)
_NAME = re.compile(r"[^\W\d]\w*( \w+){0,2}")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_ENOUGH = 8  # With fewer items, a label that occurs once is nothing odd.
_FEW = 50  # More distinct values than this are hardly a set of labels.


def alone(items: list[Item]) -> list[Item]:
    """List the items whose label occurs only once."""
    counts = Counter(item.label.key for item in items)
    return [item for item in items if counts[item.label.key] == 1]


def check_rows(items: list[Item], settings: Settings) -> None:
    """Refuse rows that seem not to be items, and inputs that would give the labels away."""
    if settings.columns and _starts_with_header(items, settings):
        settings.doubt(
            "first-row",
            f"{_place(items[0])} looks like a header. Remove `columns`, and use the header's "
            "names for `input` and `label`.",
        )
    if _ends_with_total(items):
        settings.doubt("last-row", f"{_place(items[-1])} looks like a total. Remove it.")
    if "mae" not in settings.metrics and _swapped(items):
        settings.doubt(
            "swapped",
            "its inputs repeat a few values while nearly all its labels differ, so the labels "
            "may be what is sent. Check `input`, `label` and the order of any `columns`.",
        )
    for at, name in enumerate(settings.inputs):
        _check_input(items, at, name, settings)


def _texts(item: Item) -> list[str]:
    return [item.file or "", *(values.as_text(cell).strip() for cell in item.inputs)]


def _starts_with_header(items: list[Item], settings: Settings) -> bool:
    first, lone = items[0], alone(items)
    if not lone or lone[0] is not first or first.label.number is not None:
        return False
    others = {item.label.key for item in items[1:]}
    if len(others) > 1 and not any(isinstance(key, str) for key in others):
        return True
    names = [values.fold(text) for text in [*_texts(first), first.label.text] if text]
    if not (settings.classifies and all(map(_NAME.fullmatch, names))):
        return False
    return bool(_HEADING.fullmatch(names[-1])) or (len(lone) == 1 and len(items) >= _ENOUGH)


def _ends_with_total(items: list[Item]) -> bool:
    last = items[-1]
    named = any(map(_TOTAL.fullmatch, [*_texts(last), last.label.text]))
    return named and len(items) > 2 and last in alone(items)


def _swapped(items: list[Item]) -> bool:
    inputs = {tuple(_texts(item)) for item in items}
    labels = {item.label.key for item in items}
    few = len(inputs) <= min(_FEW, len(items) / 2)
    return few and len(items) > 3 and len(labels) >= 0.9 * len(items)


def _check_input(items: list[Item], at: int, name: str, settings: Settings) -> None:
    copies = 0
    for item in items:
        text = values.as_text(item.inputs[at]).strip()
        copies += values.value(text, True).key == values.value(item.label.text, True).key
        if values.FORMULA_ERROR.fullmatch(text):
            settings.doubt(
                "missing", f"{_place(item)}: {name!r} holds a spreadsheet's error. Fill it in."
            )
        if _has_key(item.inputs[at], values.fold(settings.label or "")):
            settings.doubt(
                "label-in-input",
                f"{_place(item)}: {name!r} holds the key {settings.label!r}, which would reach "
                "the model. Take it out.",
            )
    if copies == len(items):
        settings.doubt(
            "label-in-input",
            f"{name!r} equals the label on every row, so the labels would reach the model. Take "
            "it off `input`.",
        )


def _has_key(cell: Any, key: str) -> bool:
    waiting = [cell]
    while waiting:
        found = waiting.pop()
        if isinstance(found, dict):
            if key in map(values.fold, found):
                return True
            waiting += found.values()
        elif isinstance(found, list):
            waiting += found
    return False


def check_labels(items: list[Item], settings: Settings) -> None:
    """Refuse labels that would make classes other than the ones meant."""
    if not settings.classifies:
        return
    by_key = {item.label.key: item for item in reversed(items)}
    firsts = sorted(by_key.values(), key=lambda item: item.line or 0)
    words = [item for item in firsts if isinstance(item.label.key, str)]
    _check_spellings(firsts, settings)
    _check_commas(words, settings)
    _check_missing(words, len(firsts) > len(words), settings)
    if "mae" not in settings.metrics:
        _check_numbers(items, settings)
    _check_answers(set(by_key), settings)


def _check_spellings(firsts: list[Item], settings: Settings) -> None:
    seen: dict[str, Item] = {}
    for item in firsts:
        visible = "".join(c for c in item.label.text if unicodedata.category(c) != "Cf")
        plain = unicodedata.normalize("NFKC", visible).strip().casefold().removesuffix(".")
        earlier = seen.setdefault(plain, item)
        if earlier is not item and settings.ignore_case is not False:
            raise DatasetError(
                f"the labels of {_place(earlier)} and {_place(item)} differ only in case, letter "
                "width, an invisible character or a full stop. Spell them alike (for case, "
                "ignore_case = true will do), or set ignore_case = false if they are two labels."
            )


def _check_commas(words: list[Item], settings: Settings) -> None:
    commas = words and all(values.number(item.label.text, ",") is not None for item in words)
    if commas and settings.decimal is None:
        raise DatasetError(
            f"the label of {_place(words[0])} may have a decimal comma. Set decimal = "
            '"," if it has, or else decimal = ".".'
        )


def _check_missing(words: list[Item], numbers: bool, settings: Settings) -> None:
    only_marks = numbers and all(i.label.text.lower() in _MISSING_AMONG_NUMBERS for i in words)
    for item in words:
        if only_marks or item.label.text.lower() in _MISSING:
            settings.doubt("missing", f"{_place(item)} marks its label as missing. Fill it in.")


def _check_numbers(items: list[Item], settings: Settings) -> None:
    """1 and 1.0 are surely one label, but 1.1 and 1.10, or 7 and 007, may be two codes."""
    seen: dict[values.Key, tuple[str, Item]] = {}
    for item in items:
        if item.label.number is None:
            continue
        digits = re.sub(r"[.,]0*$", "", item.label.text)
        written, earlier = seen.setdefault(item.label.key, (digits, item))
        if written != digits:
            settings.doubt(
                "equal-numbers",
                f"the labels of {_place(earlier)} and {_place(item)} are one number written in "
                "two ways, and would count as one label. To keep them apart, score with "
                "exact_match alone.",
            )


def _check_answers(known: set[values.Key], settings: Settings) -> None:
    meant = {w: values.value(m, settings.ignore_case).key for w, m in settings.answers.items()}
    astray = [word for word, key in meant.items() if key not in known]
    if meant and len(astray) == len(meant):
        raise DatasetError("`answers` leads to none of its labels. Write it as MODEL_WORD = LABEL.")
    if astray and known - set(meant.values()):
        settings.doubt(
            "answers",
            f"`answers` leads from {astray[0]!r} to none of its labels, and nothing leads to "
            "one that it has. Spell each label as the dataset does.",
        )


def _place(item: Item) -> str:
    return f"line {item.line}" if item.line else "a folder"
