"""The Merkle tree over a run's per-item results, from which single items can be proved.

The runner builds it from the harness's items.jsonl, and the evaluator builds it again to disclose.
Each leaf is salted, since a proof shows its neighbours' hashes and an item may have few values.
"""

import hmac
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from heldout import scores
from heldout.crypto import merkle
from heldout.encoding import canonical
from heldout.formats.items import MOST_ITEMS, ItemRoot
from heldout.formats.plan import Metric

FILE = "items.jsonl"  # in /out
SECRET = "item-salts"  # in the sealed results: the bytes from which every salt is derived
WHY_NOT = "no-item-root.txt"  # there in its place
SECRET_BYTES = 32
MOST_LINE_BYTES = 16 << 20
BUILTIN_MARKS = {"accuracy": "correct", "exact_match": "exact", "mae": "error"}
_LARGEST = 1e100

Result = dict[str, Any]  # the fields of an `ItemResult`


class NoTree(ValueError):
    """Why these lines give no tree. It never quotes an item."""


def results(
    lines: Iterable[bytes], declared: Collection[str], kept: Collection[str]
) -> Iterator[Result]:
    """Each line's result, with its marks for the `kept` ones of the metrics. Raises NoTree."""
    overall, last, metrics = scores.overall(declared), 0, frozenset(kept)
    for place, text in enumerate(filter(bytes.strip, lines), 1):
        try:
            line = json.loads(text)
            number = line.get("item", place)
            said = {name: _text(line.get(name)) for name in ("input", "label", "answer")}
        except (ValueError, RecursionError, AttributeError):
            raise NoTree(f"result {place} is not a JSON object, or is over 16 MiB") from None
        if not (type(number) is int and last < number < 2**53 and place <= MOST_ITEMS):
            raise NoTree(f"result {place} is one too many, or its `item` does not rise from 1")
        last = number
        yield {"item": number, **said, "marks": _marks(line, metrics, overall)}


def _text(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _marks(line: dict[str, Any], metrics: Collection[str], overall: list[str]) -> dict[str, float]:
    if not isinstance(given := line.get("metrics"), dict):
        plain = line.get("score", line.get("correct"))
        given = {name: line.get(BUILTIN_MARKS.get(name, ""), plain) for name in overall}
    usable = {n: v for n, v in given.items() if n in metrics and isinstance(v, int | float)}
    return {name: float(value) for name, value in usable.items() if abs(value) <= _LARGEST}


def given_by(
    found: Iterable[Result], signed: Mapping[str, float], declared: Mapping[str, Metric]
) -> list[str]:
    """The metrics whose signed value is the mean of these results' marks."""
    sums: dict[str, tuple[float, int]] = {}
    for result in found:
        for name, mark in result["marks"].items():
            total, count = sums.get(name, (0.0, 0))
            sums[name] = total + mark, count + 1

    def agrees(name: str) -> bool:
        rounding = 0.5 * 10.0 ** -declared[name].decimals + 1e-9 * max(1, abs(signed[name]))
        return math.isclose(sums[name][0] / sums[name][1], signed[name], abs_tol=rounding)

    return [name for name in declared if name in sums and agrees(name)]


def salt(secret: bytes, position: int) -> bytes:
    return hmac.digest(secret, position.to_bytes(8), "sha256")


def leaf(its_salt: bytes, result: Result) -> bytes:
    return merkle.leaf_hash(b"heldout item v1\n" + its_salt + canonical(result))


class Tree:
    """Takes 64 bytes of memory for each item."""

    def __init__(self, found: Iterable[Result], secret: bytes, metrics: list[str]) -> None:
        self._levels = [bytearray() for _ in range(MOST_ITEMS.bit_length() + 1)]
        count = 0
        for count, result in enumerate(found, 1):
            digest = leaf(salt(secret, count - 1), result)
            for level, _, node in merkle.appended(count - 1, digest, self._subtree):
                self._levels[level] += node
        root = merkle.root(count, self._subtree).hex()
        self.signed = ItemRoot(root=root, count=count, metrics=metrics)

    def path(self, position: int) -> list[str]:
        return [n.hex() for n in merkle.inclusion_proof(position, self.signed.count, self._subtree)]

    def _subtree(self, level: int, index: int) -> bytes:
        return bytes(self._levels[level][index * merkle.HASH_SIZE : (index + 1) * merkle.HASH_SIZE])


def sampled(root: ItemRoot, seed: str, size: int) -> list[int]:
    """The positions that a seed picks, in order. Each set of that size is equally likely."""
    key, picked, draw = bytes.fromhex(root.root), set[int](), 0
    while len(picked) < min(size, root.count):
        digest = hmac.digest(key, draw.to_bytes(8) + seed.encode(), "sha256")
        picked.add(int.from_bytes(digest) % root.count)
        draw += 1
    return sorted(picked)
