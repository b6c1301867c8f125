"""Refuses labels that would be scored in silence, and probably not as they were meant."""

import re
import unicodedata

from . import answers, placeholders, values
from .item import Item
from .settings import DatasetError, Settings
from .tally import Tally

_WORKED = re.compile(r"\n#### ?-?[0-9][0-9.,]*\Z")


def check(tally: Tally, settings: Settings) -> None:
    """Raise `DatasetError` for placeholders, and for labels that could be misread."""
    spellings = list(tally.firsts.values())
    firsts = list({item.label.key: item for item in reversed(spellings)}.values())[::-1]
    if settings.classifies:
        _check_spellings(firsts, settings)
    placeholders.check(firsts, tally.counts(), settings)
    if settings.classifies or "mae" in settings.metrics:
        _check_marks([item for key, item in tally.firsts.items() if isinstance(key, str)], settings)
    if settings.classifies:
        if "mae" not in settings.metrics:
            _check_numbers(spellings, settings)
        _check_answers({item.label.key for item in firsts}, settings)
    if not settings.judge:
        _check_reachable(firsts, settings)


def _check_spellings(firsts: list[Item], settings: Settings) -> None:
    seen: dict[str, Item] = {}
    for item in firsts:
        visible = "".join(c for c in item.label.text if unicodedata.category(c) != "Cf")
        plain = unicodedata.normalize("NFKC", visible).strip().casefold().removesuffix(".")
        earlier = seen.setdefault(plain, item)
        if earlier is not item and settings.ignore_case is not False:
            raise DatasetError(
                f"the labels of {earlier.place} and {item.place} differ only in case, letter "
                "width, an invisible character or a full stop. Spell them alike (for case, "
                "ignore_case = true will do), or set ignore_case = false if they are two labels."
            )


def _check_marks(written: list[Item], settings: Settings) -> None:
    """2,125 is read only where `decimal` or another label shows what its comma is."""
    mark = settings.decimal or "."
    if settings.decimal == ".":
        return
    other = "," if mark == "." else "."
    marked = [item for item in written if re.search("[.,]", item.label.text)]
    read = [item for item in marked if values.number(item.label.text, mark) is not None]
    unsure = [i for i in read if other in i.label.text and values.has_two_readings(i.label.text)]
    unread = [i for i in marked if i.label.number is None and values.number(i.label.text, other)]
    proven = len(read) > len(unsure) and not unread
    words = sum(item.label.number is None for item in written)
    suspects = ([] if proven else unsure) + (unread if len(unread) == words else [])
    if suspects and mark == ".":
        raise DatasetError(
            f"the label of {suspects[0].place} may have a decimal comma. Set decimal = "
            '"," if it has, or decimal = "." if its comma separates thousands or is text.'
        )
    if suspects:
        raise DatasetError(
            f"the label of {suspects[0].place} is not a number with a decimal comma, unless its "
            "point separates thousands. Write it without a point, or remove `decimal`."
        )


def _check_reachable(firsts: list[Item], settings: Settings) -> None:
    """An item whose label `extract` could never give would be wrong for every model."""
    if all(_WORKED.search(item.label.text) for item in firsts):
        raise DatasetError(
            'its labels are worked solutions that end like "#### 18", which no answer would '
            'equal. Set extract = "number", or have a judge grade the answers.'
        )
    if settings.extract not in ("choice", "number"):
        return
    meant = {
        values.value(meaning, settings.ignore_case).key
        for word, meaning in settings.answers.items()
        if (
            answers.letter(word)
            if settings.extract == "choice"
            else values.number(word) is not None
        )
    }
    for item in firsts:
        if item.label.key in meant:
            continue
        if settings.extract == "choice" and not answers.letter(item.label.text):
            raise DatasetError(
                f'extract = "choice" finds a letter, and the label of {item.place} is none. Set '
                '`choices` and `choice_label`, or map the letters, like answers = { A = "0" }.'
            )
        if settings.extract == "number" and item.label.number is None:
            raise DatasetError(
                f'extract = "number" finds a number, and the label of {item.place} is none. Write '
                "it without words or a unit, or choose another `extract`."
            )


def _check_numbers(items: list[Item], settings: Settings) -> None:
    """1 and 1.0 are surely one label, but 1.1 and 1.10, or 7 and 007, may be two codes."""
    seen: dict[values.Key, tuple[str, Item]] = {}
    for item in items:
        if item.label.number is None:
            continue
        digits = _digits(item.label.text, settings.decimal or ".")
        written, earlier = seen.setdefault(item.label.key, (digits, item))
        if written != digits:
            settings.doubt(
                "equal-numbers",
                f"the labels of {earlier.place} and {item.place} are one number written in "
                "two ways, and would count as one label. To keep them apart, score with "
                "exact_match alone.",
            )


def _digits(text: str, mark: str) -> str:
    """A number as written, without its thousands separators and a fraction of zero."""
    bare = re.sub(rf"(?!{re.escape(mark)})[,.'\u2019\s]", "", text)
    return re.sub(r"[.,]0*$", "", bare)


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
