"""SQLite as ledger and broker both use it: private, versioned, and durable at each commit."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout.errors import InputError

_VERSION = 1


class Database:
    def __init__(self, path: Path, schema: str, *, durable: bool = True) -> None:
        if not path.exists():  # closing any descriptor of an open database would drop its locks
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            self._db.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
            self._db.execute("PRAGMA secure_delete = ON")
            new = self.one("PRAGMA user_version") == 0
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"cannot open {path}: {error}. If it is damaged, restore it from a backup."
            ) from None
        if new:
            self._db.executescript(
                f"BEGIN IMMEDIATE; {schema} PRAGMA user_version = {_VERSION}; COMMIT"
            )
        if (found := self.one("PRAGMA user_version")) != _VERSION:
            raise InputError(
                f"{path} is of version {found}, from a later release. Upgrade heldout."
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One writer at a time, across threads and processes. It may be nested."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield

    def rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def one(self, query: str, *values: object) -> Any:
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None
