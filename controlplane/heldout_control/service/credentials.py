"""Who may use the service: invitations, and the credentials that they become.

Codes and tokens are long and random, so their SHA-256 is all that is stored.
"""

import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heldout.crypto.keys import PublicKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.trust import KeyRole, TrustedKey
from heldout_control.database import Database, Schema
from heldout_control.service.wire import PROVIDER_CODE, Denied, Role, SignIn
from heldout_control.site import CurrentTrust

DAY = 86400
INVITATION_DAYS = 7
_ASK_AGAIN = "Ask the operator for a new invitation, and run `heldout join` with it."
_BAD_CODE = f"the invitation code is wrong, used or expired. {_ASK_AGAIN}"
_OWNERS = ("evaluator", "provider")  # the column `evaluator` holds the key of either
_TABLES = """
CREATE TABLE IF NOT EXISTS invitations (
    name TEXT PRIMARY KEY, role TEXT NOT NULL, code TEXT NOT NULL UNIQUE, days INTEGER NOT NULL,
    expires INTEGER NOT NULL, used INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS credentials (
    name TEXT PRIMARY KEY, role TEXT NOT NULL, expires INTEGER NOT NULL, revoked INTEGER NOT NULL,
    evaluator TEXT NOT NULL, broker TEXT NOT NULL, token TEXT NOT NULL UNIQUE);
"""
_SCHEMA = Schema("credentials", _TABLES, migrations=[])

CredentialStatus = Literal["invited", "active", "expired", "revoked", "untrusted"]
_WHY_NOT = {
    "expired": "has expired",
    "revoked": "was revoked",
    "untrusted": "has a key that was revoked, or is no longer in the operator's trust file",
}


@dataclass(frozen=True)
class Credential:
    """Who a caller is, and whether they may still use the service."""

    name: str
    role: Role
    expires: int
    standing: CredentialStatus
    owner: str | None  # an evaluator's or a provider's key id; no other role owns anything


def _entries(name: str, role: KeyRole, key: str, broker: str) -> list[TrustedKey]:
    return [
        TrustedKey(role=role, name=name, key=key),
        TrustedKey(role="broker", name=name, key=broker),
    ]


class Credentials:
    """The store of invitations and credentials."""

    def __init__(self, path: Path, trust: CurrentTrust, enrol: Callable[..., None]) -> None:
        """Open the store. `enrol` adds entries to the trust file."""
        self._db, self._trust, self._enrol = Database(path, _SCHEMA), trust, enrol

    def invite(self, name: str, role: Role, days: int) -> str:
        """Make a code for a credential of `days` days, in place of any earlier one for the name."""
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
            raise InputError(
                "a name is up to 64 letters, digits, '_', '.' and '-'. Choose another."
            )
        code = (PROVIDER_CODE if role == "provider" else "invite_") + secrets.token_hex(20)
        with self._db.transaction():
            held = self._db.one("SELECT role FROM credentials WHERE name = ?", name)
            if held not in (None, role):
                raise InputError(f"{name} has the role {held}, for good. Choose another name.")
            row = (
                name,
                role,
                sha256(code.encode()),
                days,
                int(time.time()) + INVITATION_DAYS * DAY,
            )
            self._db.rows("REPLACE INTO invitations VALUES (?, ?, ?, ?, ?, 0)", *row)
        return code

    def sign_in(self, request: SignIn) -> Credential:
        """Exchange an invitation code for a credential, and trust an owner's keys.

        A used code works again only with the keys that used it, for when a reply was lost. Raises
        Denied or InputError.
        """
        if not request.proves_both_keys():
            raise Denied("the request is not signed by two different keys. Use `heldout join`.")
        keys, now = (request.evaluator, request.broker), int(time.time())
        with self._db.transaction():
            query = "SELECT name, role, days, used FROM invitations WHERE code = ? AND expires > ?"
            invited = self._db.rows(query, sha256(request.code.encode()), now)
            if not invited:
                raise Denied(_BAD_CODE)
            name, role, days, used = invited[0]
            known = self._db.rows("SELECT evaluator, broker FROM credentials WHERE name = ?", name)
            if used and known != [keys]:
                raise Denied(_BAD_CODE)
            query = "SELECT 1 FROM credentials WHERE token = ? AND name != ?"
            if self._db.one(query, request.token_digest, name):
                raise InputError("that token is in use. Make a new, random one.")
            if used:
                query = "UPDATE credentials SET token = ? WHERE name = ?"
                self._db.rows(query, request.token_digest, name)
            else:
                if role in _OWNERS:
                    self._enrol_as(name, role, keys, taken=known not in ([], [keys]))
                row = (name, role, now + days * DAY, *keys, request.token_digest)
                self._db.rows("REPLACE INTO credentials VALUES (?, ?, ?, 0, ?, ?, ?)", *row)
                self._db.rows("UPDATE invitations SET used = 1 WHERE name = ?", name)
            return self.active(request.token_digest)

    def _enrol_as(self, name: str, role: KeyRole, keys: tuple[str, str], *, taken: bool) -> None:
        entries, trust = _entries(name, role, *keys), self._trust()
        others = [entry for entry in trust.keys if entry not in entries]
        if taken or any(entry.name == name for entry in others):
            raise InputError(
                f"the name {name} belongs to other keys. Join from the home that holds them, or "
                "ask for an invitation under another name."
            )
        if set(keys) & ({entry.key for entry in others} | {site.key for site in trust.sites}):
            raise InputError(
                "these keys are trusted here under another name. Ask for an invitation under "
                "that name, or join from a new home."
            )
        self._enrol(*entries)

    def check(self, token: str) -> Credential:
        """Return a token's credential, or raise Denied unless it is active.

        Nothing is cached, so a revocation holds from the next request.
        """
        return self.active(sha256(token.encode()))

    def active(self, token_digest: str) -> Credential:
        """Do as `check` does, given the token's digest."""
        found = self._select("token = ?", token_digest)
        if found and found[0].standing == "active":
            return found[0]
        why = _WHY_NOT[found[0].standing] if found else "is not known here"
        raise Denied(f"the credential {why}. {_ASK_AGAIN}")

    def revoke(self, name: str) -> None:
        """End a name's credential and invitation. Its keys stay trusted, for old bundles."""
        with self._db.transaction():
            code = self._db.one("DELETE FROM invitations WHERE name = ? RETURNING 1", name)
            held = self._db.one(
                "UPDATE credentials SET revoked = 1 WHERE name = ? RETURNING 1", name
            )
        if not (code or held):
            raise InputError("nobody has that name. See `heldout credentials`.")

    def all(self) -> list[Credential]:
        """List every credential, and the invitations that can still be taken up, by name."""
        query = "SELECT name, role, expires FROM invitations WHERE NOT used AND expires > ?"
        rows = self._db.rows(query, int(time.time()))
        invited = [Credential(name, role, ends, "invited", None) for name, role, ends in rows]
        return sorted(self._select("1") + invited, key=lambda credential: credential.name)

    def _select(self, where: str, *values: object) -> list[Credential]:
        query = (
            f"SELECT name, role, expires, revoked, evaluator, broker FROM credentials WHERE {where}"
        )
        found = []
        for name, role, expires, revoked, evaluator, broker in self._db.rows(query, *values):
            owner = PublicKey.from_text(evaluator).id if role in _OWNERS else None
            standing: CredentialStatus = "active"
            if revoked:
                standing = "revoked"
            elif expires <= time.time():
                standing = "expired"
            elif owner and not self._trusted(_entries(name, role, evaluator, broker)):
                standing = "untrusted"
            found.append(Credential(name, role, expires, standing, owner))
        return found

    def _trusted(self, entries: list[TrustedKey]) -> bool:
        listed = self._trust().live().keys
        return all(entry in listed for entry in entries)
