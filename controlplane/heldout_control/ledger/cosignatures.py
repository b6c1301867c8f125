"""Witnesses' cosignatures of this ledger's checkpoints, and which checkpoint to show to whom."""

import json

from heldout.crypto import signed_note
from heldout.errors import EvidenceError, InputError
from heldout_control.interface import Offer
from heldout_control.ledger.log import Ledger
from heldout_control.site import CurrentTrust

# In the ledger's database, so that a backup holds no cosignature of a checkpoint that it lacks.
_TABLE = """CREATE TABLE IF NOT EXISTS cosignatures (
    size INTEGER, witness TEXT, name TEXT NOT NULL, line BLOB NOT NULL, PRIMARY KEY (size, witness)
) WITHOUT ROWID"""
_TRUSTED = "witness IN (SELECT value FROM json_each(?))"


class Cosignatures:
    def __init__(self, ledger: Ledger, trust: CurrentTrust) -> None:
        self._ledger, self._db, self._trust = ledger, ledger.db, trust
        self._db.rows(_TABLE)

    def add(self, size: int, line: bytes) -> None:
        """Keep one line, if a trusted witness signed it for our checkpoint of this size."""
        signed = self.at(size) + line
        for key in (key for key in self._trust().live().keys if key.role == "witness"):
            try:
                theirs = signed_note.is_cosigned(signed, key.name, key.public)
            except ValueError as error:
                raise EvidenceError(f"the cosignature is malformed: {error}") from None
            if theirs:
                row = (size, f"{key.name} {key.key}", key.name, line)
                self._db.rows("INSERT OR IGNORE INTO cosignatures VALUES (?, ?, ?, ?)", *row)
                return
        raise InputError(
            "the operator's trust file has no unrevoked witness of this name and key. "
            "Give the operator what `heldout witness --entry` prints."
        )

    def at(self, size: int) -> bytes:
        if size > self._ledger.size():
            raise InputError(f"the ledger has fewer than {size} events. Ask for its checkpoint.")
        return self._ledger.checkpoint(size)

    def best(self, covering: int) -> tuple[int, bytes]:
        """The size and note of the best-cosigned checkpoint of at least this size, or the head."""
        listed = [key for key in self._trust().live().keys if key.role == "witness"]
        trusted, names = json.dumps([f"{k.name} {k.key}" for k in listed]), {k.name for k in listed}
        sizes = f"SELECT size FROM cosignatures WHERE size >= ? AND {_TRUSTED} GROUP BY size"
        # The first stops at the newest that all have signed. The second reads every size.
        by_all = f"{sizes} HAVING count(DISTINCT name) = ? ORDER BY size DESC LIMIT 1"
        by_most = f"{sizes} ORDER BY count(DISTINCT name) DESC, size DESC LIMIT 1"
        size = (
            self._db.one(by_all, covering, trusted, len(names))
            or self._db.one(by_most, covering, trusted)
            or self._ledger.size()
        )
        query = f"SELECT line FROM cosignatures WHERE size = ? AND {_TRUSTED}"
        lines = [line for (line,) in self._db.rows(query, size, trusted)]
        return size, b"".join([self._ledger.checkpoint(size), *lines])

    def offer(self, since: int) -> Offer:
        """A witness never goes back, so it is led through what the others signed to the head."""
        head = self._ledger.size()
        size, signed = self.best(since + 1)
        _, path = self._ledger.consistency(since, size) if size else (b"", [])
        return Offer(checkpoint=signed, path=path, more=size < head)
