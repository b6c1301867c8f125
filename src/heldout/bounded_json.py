"""Parses a large JSON text from outside within a stated number of values.

Each value costs up to a hundred bytes of memory, however few bytes of text it takes.
"""

from typing import Any

from heldout.encoding import read_json
from heldout.errors import EvidenceError


def count_values(data: bytes) -> int:
    """An upper bound on the values within the text, found without parsing it."""
    return sum(map(data.count, b",[{"))


def read(data: bytes, most_values: int) -> Any:
    """As `read_json`. Raises EvidenceError."""
    if count_values(data) > most_values:
        raise EvidenceError(f"its JSON holds more than {most_values:,} values")
    return read_json(data)
