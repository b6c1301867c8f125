"""Checks that events are in a trusted ledger, and who else has seen its checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass

from heldout.crypto import merkle, signed_note
from heldout.formats.ledger import Entry, read_proof
from heldout.formats.trust import Trust
from heldout.verdict.chain import require
from heldout.verdict.missing_keys import MissingKey


@dataclass(frozen=True)
class Log:
    """Entries that lie under a trusted checkpoint, in the ledger's order."""

    tree: signed_note.Checkpoint
    witnesses: list[str]
    entries: Sequence[Entry]
    cosigned_at: int | None = None  # the earliest time that one of those witnesses signed


def trusted_checkpoint(signed: bytes, trust: Trust) -> signed_note.Checkpoint:
    origin = signed.partition(b"\n")[0].decode(errors="replace")
    keys = [k.public for k in trust.live().keys if (k.role, k.name) == ("ledger", origin)]
    fault = f"the checkpoint is of ledger {origin[:80]!r}, which is not trusted"
    if not any((k.role, k.name) == ("ledger", origin) for k in trust.keys):
        raise MissingKey(fault, "ledger")
    require(keys, fault)
    return signed_note.open_checkpoint(signed, origin, keys[0])


def witnesses(signed: bytes, trust: Trust) -> list[str]:
    """The trusted witnesses who cosigned a checkpoint that `trusted_checkpoint` has opened."""
    return sorted({name for name, _ in _cosignatures(signed, trust)})


def under(
    tree: signed_note.Checkpoint, signed: bytes, trust: Trust, entries: Sequence[Entry]
) -> Log:
    """The log of these entries, with the witnesses of the checkpoint `signed`."""
    found = _cosignatures(signed, trust)
    earliest = min((time for _, time in found), default=None)
    return Log(tree, sorted({name for name, _ in found}), entries, earliest)


def _cosignatures(signed: bytes, trust: Trust) -> list[tuple[str, int]]:
    listed = (k for k in trust.live().keys if k.role == "witness")
    return [
        (k.name, time) for k in listed for time in signed_note.cosigned_at(signed, k.name, k.public)
    ]


def check_witnessed(names: list[str], trust: Trust) -> str:
    count = f"{len(names)} of the {trust.witnesses} required witnesses"
    require(len(names) >= trust.witnesses, f"only {count} cosigned; fetch it again once they have")
    return f"cosigned by {', '.join(names)}" if names else "the trust file requires no witness"


def proven(checkpoint: bytes, proof: bytes, trust: Trust) -> Log:
    tree = trusted_checkpoint(checkpoint, trust)
    parsed, previous = read_proof(proof), -1
    for entry, path in parsed:
        leaf = merkle.leaf_hash(entry.leaf())
        included = merkle.verify_inclusion(leaf, entry.index, tree.size, path, tree.root)
        require(included, f"the {entry.event.kind} event is not under the checkpoint")
        require(entry.index > previous, f"the {entry.event.kind} event is out of order")
        previous = entry.index
    return under(tree, checkpoint, trust, [entry for entry, _ in parsed])
