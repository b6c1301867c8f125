"""The ledger's events, and their leaves.

A leaf is 64 bytes: the dataset's tag, then SHA-256 of the event's salt and stored bytes. So a
list of leaves shows how many events a dataset has, and nothing of the other datasets.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field

from heldout.encoding import canonical, read_json
from heldout.errors import EvidenceError
from heldout.formats.base import Count, Digest, Format, Nonce, Positive, Word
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
    "model-admitted",
    "model-requested",
    "model-released",
    "model-denied",
    "model-recorded",
    "model-lapsed",
]
OF_OFFER = "model-"  # starts the kinds of a run's events that are filed under its offer
RESUMPTION = "resumption.json"  # the document of a `resumed` event


def dataset_tag(ciphertext: str) -> bytes:
    """Not of the terms, or an export could show decoy terms and hide the true ones' runs."""
    return hashlib.sha256(b"heldout dataset tag v1\n" + bytes.fromhex(ciphertext)).digest()


class Event(Format):
    version: Literal[1, 2] = 1  # 2 only if version 1 cannot say it
    kind: EventKind
    time: Count
    ciphertext: Digest
    terms: Digest
    run: Positive | None
    documents: dict[Word, Digest] = {}
    job: Job | None = None
    stop: Stop | None = None
    count: Count | None = None  # of `resumed`: the releases so far, by the owner's word


def _version(value: Any) -> Any:
    """The version that an event or a proof claims. Raises EvidenceError for a later one."""
    claimed = value.get("version") if isinstance(value, dict) else None
    if isinstance(claimed, int) and claimed > 2:
        raise EvidenceError(f"this release reads versions 1 and 2, not {claimed}; upgrade heldout")
    return claimed


class _Written(Format):
    index: Count
    salt: Nonce
    event: dict[str, Any]


class _Proven(_Written):
    path: list[Digest] = Field(max_length=64)


class _Proof(Format):
    """Version 2, which a run of an offered model has."""

    version: Literal[2]
    entries: list[_Proven] = Field(max_length=6)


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
        with suppress(EvidenceError):
            v1.Event.parse(written := convert.downgraded(event))
            return cls(index, salt, canonical(written), event)
        event = event.model_copy(update={"version": 2})
        return cls(index, salt, event.encode(), event)

    @classmethod
    def load(cls, index: int, salt: str, stored: bytes) -> Self:
        """The entry of an event as the ledger's own database holds it."""
        return cls(index, salt, stored, Event.parse(read_json(stored)))

    @classmethod
    def parse(cls, value: Any) -> Self:
        """The entry that a proof or an export holds as a JSON object. Raises EvidenceError."""
        said = _Written.parse(value)
        if _version(said.event) != 2:
            v1.Entry.parse(value)
        return cls(said.index, said.salt, canonical(said.event), Event.parse(said.event))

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
    version = max((entry.event.version for entry, _ in proof), default=1)
    return canonical({"version": version, "entries": entries})


def read_proof(data: bytes) -> Proof:
    """What `write_proof` wrote. Raises EvidenceError."""
    value = read_json(data)
    # Nobody signs a proof, so only one spelling is accepted. That also makes each event's
    # canonical form a slice of the bytes that were received.
    later = _version(value) == 2
    if (_Proof if later else v1.Proof).parse(value).encode() != data:
        raise EvidenceError("the proof is not canonical JSON")
    paths = [list(map(bytes.fromhex, entry.pop("path"))) for entry in value["entries"]]
    proof = list(zip(map(Entry.parse, value["entries"]), paths, strict=True))
    if later and all(entry.event.version == 1 for entry, _ in proof):
        raise EvidenceError("a proof of events of version 1 must be of version 1")
    return proof
