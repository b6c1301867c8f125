"""Compares the checkpoints that an auditor holds with each other, and with an export's tree."""

from collections.abc import Iterable, Mapping

from heldout.audit.checks import Tally
from heldout.crypto import merkle
from heldout.crypto.signed_note import Checkpoint
from heldout.errors import EvidenceError
from heldout.formats.trust import Trust
from heldout.verdict.ledger_proof import trusted_checkpoint


class Tree:
    """A growing tree that keeps one hash a level, and its root at each of the sizes asked for."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.roots = {0: merkle.EMPTY_ROOT}
        self._size, self._sizes = 0, set(sizes)
        self._latest: dict[int, bytes] = {}

    def append(self, leaf: bytes) -> None:
        for level, _, digest in merkle.appended(self._size, merkle.leaf_hash(leaf), self._subtree):
            self._latest[level] = digest
        self._size += 1
        if self._size in self._sizes:
            self.roots[self._size] = merkle.root(self._size, self._subtree)

    def _subtree(self, level: int, _: int) -> bytes:
        return self._latest[level]


def opened(signed: Mapping[str, bytes], trust: Trust, tally: Tally) -> dict[str, Checkpoint]:
    held = {}
    for name, data in signed.items():
        try:
            held[name] = trusted_checkpoint(data, trust)
        except EvidenceError as error:
            tally.fail("held-checkpoints", f"{name}: {error}")
    return held


def compare_pairs(held: Mapping[str, Checkpoint], tally: Tally) -> None:
    first: dict[tuple[str, int], tuple[str, bytes]] = {}
    for name, tree in held.items():
        other, root = first.setdefault((tree.origin, tree.size), (name, tree.root))
        tally.require("no-fork", root == tree.root, _fork(tree, other, name))


def compare_with_checkpoint(held: Mapping[str, Checkpoint], ours: Checkpoint, tally: Tally) -> None:
    for name, theirs in held.items():
        if theirs.origin != ours.origin:
            tally.fail("held-checkpoints", f"{name} is of another ledger, {theirs.origin}")
        elif theirs.size > ours.size:
            tally.fail(
                "held-checkpoints",
                f"{name} shows {theirs.size} events and the export only {ours.size}: the export is "
                f"stale, or the ledger was rolled back. Keep {name}, and get a new export "
                "from `heldout ledger --head`",
            )
        elif theirs.size == ours.size:
            tally.require("no-fork", theirs.root == ours.root, _fork(theirs, name, "the export"))


def compare_with_tree(
    held: Mapping[str, Checkpoint], ours: Checkpoint, tree: Tree, tally: Tally
) -> None:
    """`tree` has given the root of `ours`, so the ledger has signed its beginnings too."""
    for name, theirs in held.items():
        if theirs.origin == ours.origin and theirs.size < ours.size:
            same = tree.roots[theirs.size] == theirs.root
            tally.require("no-fork", same, _fork(theirs, name, "the export"))


def _fork(tree: Checkpoint, one: str, other: str) -> str:
    return (
        f"proof of a fork: the key of {tree.origin} signed two different histories of its first "
        f"{tree.size} events. Keep {one} and {other}: together they prove it to anybody"
    )
