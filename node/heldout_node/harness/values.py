"""Labels and answers as text and as numbers, and when two of them are the same."""

import json
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

_NUMBER = re.compile(r"[+-]?([0-9]{1,99}(\.[0-9]{0,99})?|\.[0-9]{1,99})([eE][+-]?[0-9]{1,3})?")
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
    """Parse a plain number exactly, or return None. `decimal` is its decimal mark."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if decimal == ",":
        text = "" if "." in text else text.replace(",", ".")
    return Decimal(text) if _NUMBER.fullmatch(text) else None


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
    """Parse JSON, and raise ValueError for a repeated key, NaN or infinity."""
    try:
        parsed = json.loads(text, object_pairs_hook=_unique)
        json.dumps(parsed, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return parsed


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return found
