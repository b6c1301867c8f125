"""The append-only ledger: events, the documents that they name, and a Merkle tree over them."""

import secrets
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from heldout import bundle
from heldout.crypto import merkle, signed_note
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.ledger import Entry, Event, EventKind, write_proof
from heldout.formats.record import Job, Stop
from heldout_control.database import Database, Schema

_TABLES = """
CREATE TABLE IF NOT EXISTS events (
    position INTEGER PRIMARY KEY, salt TEXT NOT NULL, event BLOB NOT NULL,
    kind TEXT NOT NULL, terms TEXT NOT NULL, run INTEGER, UNIQUE (run, kind));
CREATE INDEX IF NOT EXISTS events_by_dataset ON events (terms, kind);
CREATE TABLE IF NOT EXISTS documents (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS tree (
    level INTEGER, position INTEGER, hash BLOB NOT NULL, PRIMARY KEY (level, position)
) WITHOUT ROWID;
-- These three change in the same transactions as the events, and spare a search through them.
CREATE TABLE IF NOT EXISTS datasets (
    terms TEXT PRIMARY KEY, ciphertext TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
    releases INTEGER NOT NULL, standing TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS datasets_by_owner ON datasets (owner);
-- For each evaluator and node, the last run recorded with each kind of wipe.
CREATE TABLE IF NOT EXISTS wipes (
    owner TEXT, site TEXT, node TEXT, wipe TEXT, run INTEGER NOT NULL, position INTEGER NOT NULL,
    PRIMARY KEY (owner, site, node, wipe)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS runs (
    run INTEGER PRIMARY KEY, plan TEXT NOT NULL UNIQUE, name TEXT NOT NULL, terms TEXT NOT NULL,
    owner TEXT NOT NULL, site TEXT NOT NULL, site_kind TEXT NOT NULL,
    nonce TEXT, sequence TEXT, claim TEXT, wrapped_key TEXT, outcome TEXT);
CREATE INDEX IF NOT EXISTS runs_by_nonce ON runs (nonce);
CREATE INDEX IF NOT EXISTS runs_by_sequence ON runs (sequence);
CREATE INDEX IF NOT EXISTS runs_by_owner ON runs (owner);
CREATE INDEX IF NOT EXISTS runs_by_dataset ON runs (terms);
CREATE INDEX IF NOT EXISTS runs_by_outcome ON runs (outcome);
-- With the three above, one for each set of filters on a list of runs. A dataset has one owner.
CREATE INDEX IF NOT EXISTS runs_by_name ON runs (name);
CREATE INDEX IF NOT EXISTS runs_by_name_outcome ON runs (name, outcome);
CREATE INDEX IF NOT EXISTS runs_by_owner_name ON runs (owner, name);
CREATE INDEX IF NOT EXISTS runs_by_owner_outcome ON runs (owner, outcome);
CREATE INDEX IF NOT EXISTS runs_by_owner_name_outcome ON runs (owner, name, outcome);
CREATE INDEX IF NOT EXISTS runs_by_dataset_name ON runs (terms, name);
CREATE INDEX IF NOT EXISTS runs_by_dataset_outcome ON runs (terms, outcome);
CREATE INDEX IF NOT EXISTS runs_by_dataset_name_outcome ON runs (terms, name, outcome);
"""
_SCHEMA = Schema("ledger", _TABLES, migrations=[])
# Made on first use, so that the first release's courier can go on sharing a home with no offer.
# `provider` is a key id, and `approved` the provider's word that the job may be submitted.
_OFFERED_RUNS = """CREATE TABLE IF NOT EXISTS offered_runs (
    run INTEGER PRIMARY KEY, offer TEXT NOT NULL, provider TEXT NOT NULL,
    wrapped_key TEXT, approved INTEGER NOT NULL DEFAULT 0, UNIQUE (provider, run))"""
# Likewise. `whole` tells one set of shards from another, and `first` is that set's first run.
_SHARDS = """CREATE TABLE IF NOT EXISTS shards (
    run INTEGER PRIMARY KEY, whole TEXT NOT NULL, first INTEGER NOT NULL,
    number INTEGER NOT NULL, total INTEGER NOT NULL, UNIQUE (whole, run))"""
# Likewise. The console fills it, so that runs can be found by their model's name.
_MODELS = "CREATE TABLE IF NOT EXISTS models (run INTEGER PRIMARY KEY, label TEXT NOT NULL)"


class Ledger:
    def __init__(self, path: Path, origin: str, key: PrivateKey) -> None:
        self.db = Database(path, _SCHEMA)
        for table in (_OFFERED_RUNS, _SHARDS, _MODELS):
            self.db.rows(table)
        self._origin, self._key = origin, key

    def append(
        self,
        kind: EventKind,
        terms: str,
        run: int | None,
        documents: Mapping[str, bytes] = {},
        *,
        ciphertext: str | None = None,  # by default, the one registered for these terms
        job: Job | None = None,
        stop: Stop | None = None,
        count: int | None = None,
        minutes_after: int | None = None,
    ) -> bool:
        """A run has at most one event of each kind. Returns False if it has this one already.

        With `minutes_after`, the event's time shows only the whole minutes since that time.
        Raises InputError for a document that no bundle could hold, since nothing can be taken back.
        """
        for name, data in documents.items():
            if len(data) > bundle.MAX_MEMBER_BYTES:
                raise InputError(
                    f"{name} has {len(data)} bytes, and a bundle's member may have "
                    f"{bundle.MAX_MEMBER_BYTES}. Nothing was logged. Make it smaller."
                )
        now = int(time.time())
        if minutes_after is not None:
            now -= (now - minutes_after) % 60
        named = {name: sha256(data) for name, data in documents.items()}
        registered = "SELECT ciphertext FROM datasets WHERE terms = ?"
        event = Event(
            kind=kind,
            time=now,
            ciphertext=ciphertext or self.db.one(registered, terms),
            terms=terms,
            run=run,
            documents=named,
            job=job,
            stop=stop,
            count=count,
        )
        with self.db.transaction():
            if self.db.one("SELECT 1 FROM events WHERE run = ? AND kind = ?", run, kind):
                return False
            entry = Entry.new(self.size(), secrets.token_hex(16), event)
            row = (entry.index, entry.salt, entry.stored, kind, terms, run)
            self.db.rows("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", *row)
            for name, data in documents.items():
                self.db.rows("INSERT OR IGNORE INTO documents VALUES (?, ?)", named[name], data)
            for node in merkle.appended(entry.index, merkle.leaf_hash(entry.leaf()), self._subtree):
                self.db.rows("INSERT INTO tree VALUES (?, ?, ?)", *node)
        return True

    def size(self) -> int:
        return int(self.db.one("SELECT coalesce(max(position) + 1, 0) FROM events"))

    def entries(self, run: int) -> list[Entry]:
        query = "SELECT position, salt, event FROM events WHERE run = ? ORDER BY position"
        return [Entry.load(*row) for row in self.db.rows(query, run)]

    def document(self, digest: str) -> bytes:
        return bytes(self.db.one("SELECT data FROM documents WHERE digest = ?", digest))

    def checkpoint(self, size: int) -> bytes:
        checkpoint = signed_note.Checkpoint(self._origin, size, merkle.root(size, self._subtree))
        return signed_note.sign_checkpoint(checkpoint, self._key)

    def consistency(self, since: int, size: int | None = None) -> tuple[bytes, list[str]]:
        """A signed checkpoint, and the proof that it extends an earlier size, if there is one."""
        size = size or self.size()
        path = merkle.consistency_proof(since, size, self._subtree) if since <= size else []
        return self.checkpoint(size), [node.hex() for node in path]

    def prove(
        self, run: int, kinds: tuple[EventKind, ...], size: int | None = None
    ) -> tuple[bytes, bytes]:
        """A signed checkpoint, and the proof of the run's events of these kinds under it."""
        entries = [entry for entry in self.entries(run) if entry.event.kind in kinds]
        size = size or self.size()
        subtree = cache(self._subtree)  # the paths have most nodes in common
        proof = [(entry, merkle.inclusion_proof(entry.index, size, subtree)) for entry in entries]
        return self.checkpoint(size), write_proof(proof)

    def _subtree(self, level: int, position: int) -> bytes:
        query = "SELECT hash FROM tree WHERE level = ? AND position = ?"
        return bytes(self.db.one(query, level, position))
