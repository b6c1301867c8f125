"""The Merkle tree of RFC 6962, with its inclusion and consistency proofs.

The tree is reached through a getter: `subtree(level, index)` is the hash of the complete subtree
over the 2**level leaves from `index << level` on. Those hashes never change, so a store only adds
what `appended` returns, and every function here asks for O(log n) of them.
"""

import hashlib
from collections.abc import Callable, Sequence

Subtree = Callable[[int, int], bytes]

HASH_SIZE = 32
EMPTY_ROOT = hashlib.sha256().digest()


def leaf_hash(data: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


def appended(size: int, leaf_hash: bytes, subtree: Subtree) -> list[tuple[int, int, bytes]]:
    """The (level, index, hash) of each subtree that one more leaf completes, itself first."""
    level, index, digest = 0, size, leaf_hash
    nodes = [(level, index, digest)]
    while index & 1:
        digest = node_hash(subtree(level, index - 1), digest)
        level, index = level + 1, index >> 1
        nodes.append((level, index, digest))
    return nodes


def root(size: int, subtree: Subtree) -> bytes:
    if size < 0:
        raise ValueError(f"a tree cannot have {size} leaves")
    return _range_hash(0, size, subtree) if size else EMPTY_ROOT


def inclusion_proof(index: int, size: int, subtree: Subtree) -> list[bytes]:
    if not 0 <= index < size:
        raise ValueError(f"a tree of {size} leaves has no leaf {index}")
    return [_range_hash(*sibling, subtree) for sibling in _siblings(index, index + 1, size)]


def consistency_proof(old: int, new: int, subtree: Subtree) -> list[bytes]:
    if not 0 <= old <= new:
        raise ValueError(f"a tree of {new} leaves cannot extend one of {old}")
    if old in (0, new):
        return []
    start = _last_subtree_start(old)
    # A last subtree that starts at 0 is the old root, which the verifier already has.
    ranges = ([(start, old)] if start else []) + _siblings(start, old, new)
    return [_range_hash(*leaves, subtree) for leaves in ranges]


def verify_inclusion(
    leaf_hash: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes
) -> bool:
    if not 0 <= index < size or not _are_hashes(leaf_hash, *proof):
        return False
    siblings = _siblings(index, index + 1, size)
    if len(proof) != len(siblings):
        return False
    digest = leaf_hash
    for (start, _), sibling in zip(siblings, proof, strict=True):
        digest = node_hash(sibling, digest) if start < index else node_hash(digest, sibling)
    return digest == root


def verify_consistency(
    old: int, old_root: bytes, new: int, new_root: bytes, proof: Sequence[bytes]
) -> bool:
    if not 0 <= old <= new or not _are_hashes(old_root, new_root, *proof):
        return False
    if old == 0 and old_root != EMPTY_ROOT:
        return False
    if old in (0, new):
        return not proof and (old < new or old_root == new_root)
    start = _last_subtree_start(old)
    siblings = _siblings(start, old, new)
    hashes = list(proof) if start else [old_root, *proof]
    if len(hashes) != len(siblings) + 1:
        return False
    before = after = hashes[0]
    for (sibling_start, _), sibling in zip(siblings, hashes[1:], strict=True):
        if sibling_start < start:
            before, after = node_hash(sibling, before), node_hash(sibling, after)
        else:
            after = node_hash(after, sibling)
    return before == old_root and after == new_root


def _are_hashes(*values: bytes) -> bool:
    return all(len(value) == HASH_SIZE for value in values)


def _last_subtree_start(size: int) -> int:
    """Where the last complete subtree of a tree of `size` leaves begins."""
    return size & (size - 1)


def _split(start: int, end: int) -> int:
    """Where a node's right child begins: after the largest power of two below its width."""
    return start + (1 << (end - start - 1).bit_length() - 1)


def _siblings(start: int, end: int, size: int) -> list[tuple[int, int]]:
    """The leaf ranges beside the path from the node over [start, end) up to the root."""
    found = []
    low, high = 0, size
    while (low, high) != (start, end):
        middle = _split(low, high)
        if start < middle:
            found.append((middle, high))
            high = middle
        else:
            found.append((low, middle))
            low = middle
    return found[::-1]


def _range_hash(start: int, end: int, subtree: Subtree) -> bytes:
    width = end - start
    if width.bit_count() == 1:
        level = width.bit_length() - 1
        return subtree(level, start >> level)
    middle = _split(start, end)
    return node_hash(_range_hash(start, middle, subtree), _range_hash(middle, end, subtree))
