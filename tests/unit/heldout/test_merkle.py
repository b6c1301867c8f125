"""The tree against RFC 6962's recursive definitions, written out naively."""

import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.crypto import merkle

LEAVES = [b"leaf %d" % n for n in range(300)]
OTHER = merkle.leaf_hash(b"other")
seeded = settings(derandomize=True, database=None, deadline=None)


def halves(leaves):
    k = 1
    while 2 * k < len(leaves):
        k *= 2
    return k, leaves[:k], leaves[k:]


def naive_root(leaves):
    if len(leaves) < 2:
        return hashlib.sha256(b"\0" + leaves[0] if leaves else b"").digest()
    _, left, right = halves(leaves)
    return hashlib.sha256(b"\1" + naive_root(left) + naive_root(right)).digest()


def naive_path(m, leaves):
    if len(leaves) == 1:
        return []
    k, left, right = halves(leaves)
    if m < k:
        return [*naive_path(m, left), naive_root(right)]
    return [*naive_path(m - k, right), naive_root(left)]


def naive_subproof(m, leaves, whole=True):
    if m == len(leaves):
        return [] if whole else [naive_root(leaves)]
    k, left, right = halves(leaves)
    if m <= k:
        return [*naive_subproof(m, left, whole), naive_root(right)]
    return [*naive_subproof(m - k, right, False), naive_root(left)]


def stored(leaves):
    nodes = {}

    def subtree(level, index):
        return nodes[level, index]

    for size, leaf in enumerate(leaves):
        for level, index, digest in merkle.appended(size, merkle.leaf_hash(leaf), subtree):
            assert (level, index) not in nodes
            nodes[level, index] = digest
    return subtree


TREE = stored(LEAVES)
pairs = st.integers(1, len(LEAVES)).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n)))


def spoiled(proof):
    yield [*proof, OTHER]
    for at in range(len(proof)):
        yield proof[:at] + proof[at + 1 :]
        yield [*proof[:at], OTHER, *proof[at + 1 :]]


def test_every_root_needs_only_the_nodes_stored_by_then():
    for size in range(70):
        assert merkle.root(size, stored(LEAVES[:size])) == naive_root(LEAVES[:size])


@seeded
@given(pairs)
def test_inclusion(pair):
    index, size = pair
    leaf, root = merkle.leaf_hash(LEAVES[index]), naive_root(LEAVES[:size])
    proof = merkle.inclusion_proof(index, size, TREE)
    assert proof == naive_path(index, LEAVES[:size])
    assert merkle.verify_inclusion(leaf, index, size, proof, root)
    assert not merkle.verify_inclusion(OTHER, index, size, proof, root)
    assert not merkle.verify_inclusion(leaf, index, size, proof, OTHER)
    for wrong in (index - 1, index + 1, size):
        assert not merkle.verify_inclusion(leaf, wrong, size, proof, root)
    for bad in spoiled(proof):
        assert not merkle.verify_inclusion(leaf, index, size, bad, root)


@seeded
@given(pairs)
def test_consistency(pair):
    old, new = pair[0] + 1, pair[1]
    before, after = naive_root(LEAVES[:old]), naive_root(LEAVES[:new])
    proof = merkle.consistency_proof(old, new, TREE)
    assert proof == naive_subproof(old, LEAVES[:new])
    assert merkle.verify_consistency(old, before, new, after, proof)
    assert not merkle.verify_consistency(old, OTHER, new, after, proof)
    assert not merkle.verify_consistency(old, before, new, OTHER, proof)
    assert not merkle.verify_consistency(new + 1, after, old, before, proof)
    for bad in spoiled(proof):
        assert not merkle.verify_consistency(old, before, new, after, bad)


def test_only_the_empty_root_starts_a_tree():
    empty, five = naive_root([]), naive_root(LEAVES[:5])
    assert merkle.consistency_proof(0, 5, TREE) == []
    assert merkle.verify_consistency(0, empty, 5, five, [])
    assert not merkle.verify_consistency(0, OTHER, 5, five, [])
    assert not merkle.verify_consistency(0, empty, 0, five, [])
    assert not merkle.verify_consistency(0, empty, 5, five, [OTHER])


def test_bytes_cannot_move_between_hashes():
    left, right, root = TREE(0, 0), TREE(0, 1), TREE(1, 0)
    assert not merkle.verify_inclusion(left[:-1], 0, 2, [left[-1:] + right], root)
    assert not merkle.verify_consistency(1, left[:-1], 2, root, [left[-1:] + right])


def test_a_huge_tree_costs_few_reads():
    reads = []

    def subtree(level, index):
        reads.append((level, index))
        return OTHER

    size = 2**40 - 1
    merkle.appended(size, OTHER, subtree)
    merkle.root(size, subtree)
    merkle.inclusion_proof(12345, size, subtree)
    merkle.consistency_proof(12345, size, subtree)
    assert len(reads) <= 6 * 40


def test_impossible_requests():
    with pytest.raises(ValueError, match="no leaf 3"):
        merkle.inclusion_proof(3, 3, TREE)
    with pytest.raises(ValueError, match="cannot extend"):
        merkle.consistency_proof(4, 3, TREE)
    with pytest.raises(ValueError, match="cannot have"):
        merkle.root(-1, TREE)
