"""SQLite databases that are private, durable at each commit, and each of its own version."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.errors import InputError

# SQL statements, or a function for what SQL cannot do. Neither may commit.
Migration = str | Callable[["Database"], None]


@dataclass(frozen=True)
class Schema:
    """One database's tables at version 1, and the migrations that lead to each later version.

    To change the tables, append a migration. Never edit what a release has shipped: a new
    database takes the same steps as an old one, so that the two cannot differ.
    """

    name: str
    tables: str
    migrations: Sequence[Migration]

    @property
    def version(self) -> int:
        """The version that this release reads and writes."""
        return 1 + len(self.migrations)


class Database:
    """One connection to a database, which threads may share."""

    def __init__(self, path: Path, schema: Schema, *, durable: bool = True) -> None:
        """Open the database, and create or migrate it if need be.

        Raises InputError, and leaves the file as it was, if it is damaged, is from a later
        release, or cannot be migrated.
        """
        if not path.exists():  # closing any descriptor of an open database would drop its locks
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._path, self._schema = path, schema
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            self._db.execute(f"PRAGMA synchronous = {'EXTRA' if durable else 'OFF'}")
            self._db.execute("PRAGMA secure_delete = ON")
            found = self._stored_version()
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"cannot open {path}: {error}. If it is damaged, restore it from a backup."
            ) from None
        if found == schema.version:
            return
        try:
            self._migrate()
        except sqlite3.DatabaseError as error:
            if found == 0:  # a new file: this is a storage fault like any other
                raise
            raise InputError(
                f"cannot migrate the {schema.name} database {path} from version {found} to version "
                f"{schema.version}: {error}. It is unchanged. Check its disk and try again, or go "
                "back to the release that wrote it."
            ) from None

    def _stored_version(self) -> int:
        """Return the file's version, which is 0 for a new file, or refuse one that is unknown."""
        found: int = self.one("PRAGMA user_version")
        if not 0 <= found <= self._schema.version:
            raise InputError(
                f"the {self._schema.name} database {self._path} is of version {found}, from a "
                f"later release. This release reads up to version {self._schema.version}. "
                "Upgrade heldout."
            )
        return found

    def _migrate(self) -> None:
        """Take every missing step in one transaction, so that a failure leaves the old version."""
        steps = [self._schema.tables, *self._schema.migrations]
        with self.transaction():
            # Read again under the lock: another process may have migrated meanwhile.
            for step in steps[self._stored_version() :]:
                if isinstance(step, str):
                    for statement in _statements(step):
                        self._db.execute(statement)
                else:
                    step(self)
            self._db.execute(f"PRAGMA user_version = {self._schema.version}")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes together or not at all.

        There is one writer at a time, across threads and processes. Transactions may be nested.
        """
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield

    def rows(self, query: str, *values: object) -> list[Any]:
        """Run one statement, which may also write, and return all of its rows."""
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def one(self, query: str, *values: object) -> Any:
        """Run one statement, and return the first column of its first row, or None."""
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None


def _statements(script: str) -> Iterator[str]:
    """Split a script into statements. `executescript` would commit the open transaction."""
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement  # a last comment, or something unfinished for SQLite to refuse
