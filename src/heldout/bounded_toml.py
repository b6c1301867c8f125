"""Parses TOML from outside within stated limits.

The standard parser needs memory in the square of a dotted key's length, and about a kilobyte for
each table, so a file's size alone does not bound its cost.
"""

import re
import tomllib
from typing import Any

MAX_KEY_PARTS = 32
MAX_TABLES = 100_000  # and lists
MAX_VALUES = 500_000
MAX_QUOTES = 1_000_000  # and backslashes
MAX_WORD = 500  # characters of a number or a bare key

# Each closing quote is optional, so that no text is scanned twice. The parser reports its absence.
_STRING_OR_COMMENT = re.compile(
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"{0,5}'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[^.,=\n]*){{{MAX_KEY_PARTS}}}")
_LONG_WORD = re.compile(rf"(?<!\w)\w{{{MAX_WORD + 1}}}")


class TooLarge(ValueError):
    """The text may be valid TOML, but it is past one of the limits."""


def loads(text: str) -> dict[str, Any]:
    """The document's top table. Raises TooLarge, or ValueError if the text is not TOML."""
    if sum(map(text.count, '"\\')) > MAX_QUOTES:
        raise TooLarge(f"it has more than {MAX_QUOTES:,} quotes and backslashes")
    bare = _STRING_OR_COMMENT.sub("", text)
    if sum(map(bare.count, ".[{")) > MAX_TABLES:
        raise TooLarge(f"it has more than {MAX_TABLES:,} tables, lists and dots")
    if sum(map(bare.count, ",=")) > MAX_VALUES:
        raise TooLarge(f"it has more than {MAX_VALUES:,} values")
    if _LONG_KEY.search(bare):
        raise TooLarge(f"a dotted key has more than {MAX_KEY_PARTS} parts")
    if _LONG_WORD.search(bare):
        raise TooLarge(f"a number or a key has more than {MAX_WORD} characters")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise TooLarge("its lists or tables are nested too deeply") from None
