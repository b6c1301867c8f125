"""The ledger's events, and their leaves.

A leaf is 64 bytes: the dataset's tag, then SHA-256 of the event's salt and stored bytes. So a
list of leaves shows how many events a dataset has, and nothing of the other datasets.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, Self

from heldout.encoding import canonical, read_json
from heldout.errors import EvidenceError
from heldout.formats.base import Count, Digest, Format, Positive, Version, Word
from heldout.formats.record import Job, Stop
from heldout.formats.v1 import convert
from heldout.formats.v1 import ledger as v1

EventKind = Literal[
    "registered",
    "revoked",
    "restored",
    "resumed",
    "admitted",
    "refused",
    "submitting",
    "submitted",
    "started",
    "requested",
    "released",
    "denied",
    "stopping",
    "recorded",
    "lapsed",
]
RESUMPTION = "resumption.json"  # the document of a `resumed` event


def dataset_tag(ciphertext: str) -> bytes:
    """Not of the terms, or an export could show decoy terms and hide the true ones' runs."""
    return hashlib.sha256(b"heldout dataset tag v1\n" + bytes.fromhex(ciphertext)).digest()


class Event(Format):
    version: Version = 1
    kind: EventKind
    time: Count
    ciphertext: Digest
    terms: Digest
    run: Positive | None
    documents: dict[Word, Digest] = {}
    job: Job | None = None
    stop: Stop | None = None
    count: Count | None = None  # of `resumed`: the releases so far, by the owner's word


@dataclass(frozen=True, slots=True)
class Entry:
    """An event at its place in the ledger. The leaf is made of `stored`, never of `event`."""

    index: int
    salt: str
    stored: bytes
    event: Event

    @classmethod
    def new(cls, index: int, salt: str, event: Event) -> Self:
        """The entry of an event that is about to be logged."""
        return cls(index, salt, canonical(convert.downgraded(event)), event)

    @classmethod
    def load(cls, index: int, salt: str, stored: bytes) -> Self:
        """The entry of an event as the ledger's own database holds it."""
        return cls(index, salt, stored, Event.parse(read_json(stored)))

    @classmethod
    def parse(cls, value: Any) -> Self:
        """The entry that a proof or an export holds as a JSON object. Raises EvidenceError."""
        said = v1.Entry.parse(value)
        return cls(said.index, said.salt, canonical(value["event"]), Event.parse(value["event"]))

    def as_json(self) -> dict[str, Any]:
        """What `parse` reads."""
        return {"index": self.index, "salt": self.salt, "event": read_json(self.stored)}

    def leaf(self) -> bytes:
        salted = bytes.fromhex(self.salt) + self.stored
        return dataset_tag(self.event.ciphertext) + hashlib.sha256(salted).digest()


Proof = list[tuple[Entry, list[bytes]]]  # each entry with its path to the root


def write_proof(proof: Proof) -> bytes:
    """A bundle's `proof.json`."""
    entries = [e.as_json() | {"path": [node.hex() for node in path]} for e, path in proof]
    return canonical({"version": 1, "entries": entries})


def read_proof(data: bytes) -> Proof:
    """What `write_proof` wrote. Raises EvidenceError."""
    value = read_json(data)
    # Nobody signs a proof, so only one spelling is accepted. That also makes each event's
    # canonical form a slice of the bytes that were received.
    if v1.Proof.parse(value).encode() != data:
        raise EvidenceError("the proof is not canonical JSON")
    paths = [list(map(bytes.fromhex, entry.pop("path"))) for entry in value["entries"]]
    return list(zip(map(Entry.parse, value["entries"]), paths, strict=True))
