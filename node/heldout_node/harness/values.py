"""Labels and answers as text and as numbers, and when two of them are the same."""

import json
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

_NUMBER = re.compile(r"[+-]?([0-9]{1,99}(\.[0-9]{0,99})?|\.[0-9]{1,99})([eE][+-]?[0-9]{1,3})?")
_FRACTION = re.compile(r"([+-]?[0-9]{1,20}) ?[/\u2044] ?([1-9][0-9]{0,19})")
_WITH_SIGN = re.compile(r"([+-]?)[$€£¥₹]\s?(.+)|(.+?)\s?[$€£¥₹%]")
# In threes, or in twos and a last three as in India.
_GROUPED = re.compile(
    r"([+-]?[1-9](?:[0-9]{0,2}([,'\u2019 ])[0-9]{3}(?:\2[0-9]{3})*|[0-9]?(?:,[0-9]{2})+,[0-9]{3}))"
    r"(\.[0-9]*)?"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_LARGEST = 1e100  # Sums of these cannot overflow.

FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL)!)")

Key = str | Decimal


@dataclass(frozen=True, slots=True)
class Value:
    """A label or an answer, in the two forms in which they are compared."""

    text: str  # what exact_match compares
    key: Key  # what accuracy and macro_f1 compare

    @property
    def number(self) -> float | None:
        return as_float(self.key) if isinstance(self.key, Decimal) else None


def value(text: str, ignore_case: bool | None = False, decimal: str | None = None) -> Value:
    """Make a `Value` of a label's or an answer's text."""
    text = text.strip()
    text = text.casefold() if ignore_case else text
    if (found := number(text, decimal)) is not None:
        return Value(text, found)
    # Spreadsheets write TRUE, Python True and JSON true.
    truth = text.lower() in ("true", "false")
    return Value(text, text.lower() if truth else unicodedata.normalize("NFC", text))


def number(text: str, decimal: str | None = None) -> Decimal | None:
    """Parse a number as people write it, exactly, or return None. `decimal` is its decimal mark."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > 300:
        return None
    if not text.isascii():  # Wide digits and narrow spaces become plain, but a power stays one.
        text = "".join(c if _is_raised(c) else unicodedata.normalize("NFKC", c) for c in text)
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if signed := _WITH_SIGN.fullmatch(text):
        text = signed[3] or signed[1] + signed[2]
    if fraction := _FRACTION.fullmatch(text):
        return Decimal(fraction[1]) / Decimal(fraction[2])
    if grouped := _GROUPED.fullmatch(text):
        text = grouped[1].replace(grouped[2] or ",", "") + (grouped[3] or "")
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def _is_raised(character: str) -> bool:
    return unicodedata.category(character) == "No"


def has_two_readings(text: str) -> bool:
    """Say whether a number's one mark may be a decimal mark or separate thousands, as in 2,125."""
    point, comma = number(text, "."), number(text, ",")
    return point is not None and comma is not None and point != comma


def fold(name: str) -> str:
    """Return a column's name without the case, spaces, `_` and `-` that make no difference."""
    return re.sub(r"[\s_-]+", " ", name.strip().casefold())


def as_float(exact: Decimal) -> float | None:
    """Convert a number to a float, or return None if it is too large to add up safely."""
    return float(exact) if abs(float(exact)) <= _LARGEST else None


def as_text(cell: Any) -> str:
    """Return a cell as text: a string as it is, null as nothing, and anything else as JSON."""
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def no_constant(_name: str) -> NoReturn:
    """Refuse NaN and Infinity, as the `parse_constant` of `json.loads`."""
    raise ValueError("NaN and Infinity are not JSON")


def strict_json(text: str) -> Any:
    """Parse JSON, and raise ValueError for a repeated key."""
    try:
        return _STRICT.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return found


_STRICT = json.JSONDecoder(object_pairs_hook=_unique)
