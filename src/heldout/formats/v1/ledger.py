"""Version 1 of `heldout.formats.ledger`."""

from typing import Literal

from pydantic import Field

from heldout.formats.base import Count, Digest, Format, Nonce, Positive, Version, Word
from heldout.formats.v1.record import Job, Stop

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
    count: Count | None = None


class Entry(Format):
    index: Count
    salt: Nonce
    event: Event


class ProvenEntry(Entry):
    path: list[Digest] = Field(max_length=64)


class Proof(Format):
    version: Version = 1
    entries: list[ProvenEntry] = Field(max_length=3)
