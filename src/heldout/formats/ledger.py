"""The ledger's events, their leaves, and the proof that a bundle carries.

A leaf is 64 bytes: the dataset's tag, then SHA-256 of the event's salt and canonical JSON. So a
list of leaves shows how many events a dataset has, and nothing of the other datasets.
"""

import hashlib
from typing import Literal

from pydantic import Field

from heldout.formats.base import Count, Digest, Format, Nonce, Positive, Version, Word
from heldout.formats.record import Job, Stop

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


class Entry(Format):
    index: Count
    salt: Nonce
    event: Event

    def leaf(self) -> bytes:
        salted = bytes.fromhex(self.salt) + self.event.encode()
        return dataset_tag(self.event.ciphertext) + hashlib.sha256(salted).digest()


class ProvenEntry(Entry):
    path: list[Digest] = Field(max_length=64)


class Proof(Format):
    version: Version = 1
    entries: list[ProvenEntry] = Field(max_length=3)
