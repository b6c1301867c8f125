"""Checks that events are in a trusted ledger."""

from heldout import merkle, note
from heldout.encoding import read_json
from heldout.formats.ledger import Event, Proof
from heldout.formats.trust import Trust
from heldout.keys import PublicKey
from heldout.verdict.chain import require


def trusted_checkpoint(signed: bytes, trust: Trust) -> note.Checkpoint:
    origin = signed.partition(b"\n")[0].decode(errors="replace")
    keys = [k.key for k in trust.keys if (k.role, k.name) == ("ledger", origin)]
    require(keys, f"the checkpoint is of ledger {origin[:80]!r}, which is not trusted")
    return note.open_checkpoint(signed, origin, PublicKey.from_text(keys[0]))


def logged_events(checkpoint: bytes, proof: bytes, trust: Trust) -> list[Event]:
    """The proof's events, in the ledger's order."""
    tree = trusted_checkpoint(checkpoint, trust)
    parsed = Proof.parse(read_json(proof))
    # Nobody signs the proof, so only one spelling of it is accepted.
    require(parsed.encode() == proof, "the proof is not canonical JSON")
    previous = -1
    for entry in parsed.entries:
        leaf, path = merkle.leaf_hash(entry.leaf()), [bytes.fromhex(node) for node in entry.path]
        included = merkle.verify_inclusion(leaf, entry.index, tree.size, path, tree.root)
        require(included, f"the {entry.event.kind} event is not under the checkpoint")
        require(entry.index > previous, f"the {entry.event.kind} event is out of order")
        previous = entry.index
    return [entry.event for entry in parsed.entries]
