"""Digests, canonical JSON, and JSON read so that it has one meaning."""

import hashlib
import json
from typing import Any, NoReturn

import rfc8785

from heldout.errors import EvidenceError

MAX_DEPTH = 16
_NESTING = frozenset({dict, list})


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    """RFC 8785."""
    return _ENCODER.encode(value).encode() if _plain(value) else rfc8785.dumps(value)


def _plain(value: Any) -> bool:
    """Whether the much faster `json` gives the same bytes. Floats and other keys may differ."""
    kind = type(value)
    if kind is dict:
        return all(type(k) is str and k.isascii() and _plain(v) for k, v in value.items())
    if kind is list:
        return all(map(_plain, value))
    return kind is str or value is None or kind is bool or (kind is int and abs(value) < 2**53)


def read_json(data: bytes) -> Any:
    """Parse UTF-8 JSON with no repeated key, no NaN and at most MAX_DEPTH levels."""
    try:
        value = _DECODER.decode(data.decode())
    except (ValueError, RecursionError) as error:
        raise EvidenceError(f"not valid JSON ({str(error)[:200]})") from None
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child.values() if type(child) is dict else child
            for item in level
            for child in item
            if type(child) in _NESTING
        ]
        if not level:
            return value
    raise EvidenceError(f"JSON nested deeper than {MAX_DEPTH} levels")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a key is repeated")
    return result


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_no_constant)


def size_in_words(count: int) -> str:
    """A number of bytes in the largest binary unit that it fills, such as "1.5 GiB"."""
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{round(count / 2**shift, 1):g} {unit}"
    return f"{count} bytes"
