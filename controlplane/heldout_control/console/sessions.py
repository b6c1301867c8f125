"""Sign-in links, and the browser sessions that they become. Only their SHA-256 is stored.

Each names the credential's token, whose status is read at every request. So a session ends with
its credential, and a renewed credential does not bring it back.
"""

import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from heldout.encoding import sha256
from heldout_control.database import Database, Schema
from heldout_control.service.credentials import Credential, Credentials
from heldout_control.service.wire import Denied

LINK_SECONDS = 600
SESSION_SECONDS = 12 * 3600
MOST_HELD = 50  # links, and sessions, of one credential; the oldest goes first
OWN_HOME = ""  # in place of a token's digest, for whoever can write to the operator's home
_TABLES = """
CREATE TABLE IF NOT EXISTS links (
    secret TEXT NOT NULL UNIQUE, token TEXT NOT NULL, expires INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS sessions (
    secret TEXT NOT NULL UNIQUE, token TEXT NOT NULL, expires INTEGER NOT NULL);
"""
_SCHEMA = Schema("sessions", _TABLES, migrations=[])


@dataclass(frozen=True)
class Session:
    """A signed-in browser: whose it is, and its cookie."""

    caller: Credential
    cookie: str = field(repr=False)

    @property
    def csrf(self) -> str:
        """The token that this session's forms carry against forgery.

        It does not give the cookie away, and cannot be worked out from the database.
        """
        return sha256(f"heldout csrf {self.cookie}".encode())


def link(url: str, code: str, run: int | None = None) -> str:
    """Return the address that signs a browser in with this code, and then opens `run`."""
    return f"{url}/console/sign-in?code={code}" + (f"&run={run}" if run else "")


class Sessions:
    """The store of sign-in links and sessions."""

    def __init__(self, home: Path, credentials: Credentials) -> None:
        self._db, self._credentials = Database(home / "sessions.sqlite", _SCHEMA), credentials

    def offer(self, token_digest: str) -> str:
        """Make a sign-in link for the credential with this token, and return its code."""
        return self._add("links", token_digest, LINK_SECONDS)

    def unused(self, code: str) -> bool:
        """Whether a link's code can still be used."""
        return bool(self._find("links", code))

    def begin(self, code: str) -> Session:
        """Use up a link's code, and start a session. Raises Denied."""
        with self._db.transaction():
            if not (found := self._find("links", code)):
                raise Denied("this sign-in link is wrong, used or expired.")
            caller = self._caller(*found[0])
            self._db.rows("DELETE FROM links WHERE secret = ?", sha256(code.encode()))
            return Session(caller, self._add("sessions", found[0][0], SESSION_SECONDS))

    def check(self, cookie: str) -> Session:
        """Return a cookie's session. Raises Denied if it, or its credential, has ended."""
        if not (found := self._find("sessions", cookie)):
            raise Denied("your session has ended." if cookie else "you are not signed in.")
        return Session(self._caller(*found[0]), cookie)

    def end(self, cookie: str) -> None:
        self._db.rows("DELETE FROM sessions WHERE secret = ?", sha256(cookie.encode()))

    def _caller(self, token_digest: str, expires: int) -> Credential:
        if token_digest == OWN_HOME:  # no invited name has a space
            return Credential("the operator", "operator", expires, "active", None)
        return self._credentials.active(token_digest)

    def _find(self, table: str, secret: str) -> list[tuple[str, int]]:
        query = f"SELECT token, expires FROM {table} WHERE secret = ? AND expires > ?"
        return self._db.rows(query, sha256(secret.encode()), int(time.time()))

    def _add(self, table: str, token_digest: str, seconds: int) -> str:
        secret, now = secrets.token_hex(20), int(time.time())
        row = (sha256(secret.encode()), token_digest, now + seconds)
        oldest = f"SELECT rowid FROM {table} WHERE token = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
        with self._db.transaction():
            self._db.rows(f"INSERT INTO {table} VALUES (?, ?, ?)", *row)
            query = f"DELETE FROM {table} WHERE expires <= ? OR rowid IN ({oldest})"
            self._db.rows(query, now, token_digest, MOST_HELD)
        return secret
