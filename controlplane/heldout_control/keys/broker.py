"""The key broker: releases the keys of datasets and offers against evidence. Any doubt, no key.

It trusts no control plane. It keeps its own count of releases, and the last checkpoint that it saw.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

from heldout import statements
from heldout.crypto import age, merkle
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import printable
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, Exchange
from heldout.formats.node import Denial, Release
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict import chain, properties
from heldout.verdict.conditions import Case, check_all
from heldout.verdict.ledger_proof import proven, trusted_checkpoint
from heldout_control.database import Database, Schema
from heldout_control.interface import BrokerPlane, Consistency, KeyCase, Logged, NotFound
from heldout_control.keys import key_wrap
from heldout_control.site import CurrentKey, CurrentTrust

C = TypeVar("C", Consistency, Logged | None)

_TABLES = """
CREATE TABLE IF NOT EXISTS datasets (
    terms TEXT PRIMARY KEY, envelope BLOB NOT NULL, key BLOB,
    heard INTEGER NOT NULL DEFAULT 0, frozen INTEGER NOT NULL DEFAULT 0);
CREATE TABLE IF NOT EXISTS withdrawn (plan TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS answers (
    terms TEXT, nonce TEXT, request TEXT NOT NULL, statement BLOB NOT NULL UNIQUE, number INTEGER,
    wrapped_key TEXT, delivered INTEGER NOT NULL DEFAULT 0, PRIMARY KEY (terms, nonce));
CREATE INDEX IF NOT EXISTS counted ON answers (terms, number);
CREATE INDEX IF NOT EXISTS undelivered ON answers (delivered) WHERE NOT delivered;
CREATE TABLE IF NOT EXISTS seen (one INTEGER PRIMARY KEY, size INTEGER, root BLOB, checkpoint BLOB);
"""
_SCHEMA = Schema("key broker", _TABLES, migrations=[])
# Made on first use, because older databases of the same version lack it.
_APPROVED = "CREATE TABLE IF NOT EXISTS approved (plan TEXT PRIMARY KEY)"


class LedgerRewound(EvidenceError):
    """The ledger does not extend a checkpoint that it signed earlier."""


class Broker:
    def __init__(self, path: Path, key: CurrentKey, trust: CurrentTrust, storage_key: str) -> None:
        self._db = Database(path, _SCHEMA)
        self._db.rows(_APPROVED)
        self._key, self._current_trust, self._storage_key = key, trust, storage_key
        self.recipient = age.recipient_of(storage_key)

    @property
    def id(self) -> str:
        return self._key().public.id

    def answers_for(self, named: str) -> bool:
        """Whether terms that name this key are ours: it is our key, or ours has replaced it."""
        ours = self._key().public
        return named == ours.id or ours in self._current_trust().brokers(named)

    def paused(self) -> AbstractContextManager[None]:
        """No process signs an answer meanwhile."""
        return self._db.transaction()

    def _trust(self) -> Trust:
        """An operator who could name the site's key could pose as the site, and get the data."""
        trust = self._current_trust()
        return trust.model_copy(update={"sites": [s for s in trust.sites if not s.unconfirmed]})

    def hold(self, envelope: bytes, data_key: bytes) -> None:
        """Keep a data key as it came: encrypted to `recipient`."""
        kind = statements.kind_of_terms(envelope)
        owners = self._trust().keys_of(statements.owners_role(kind))
        terms = statements.verified(kind, envelope, owners)
        self._opened(data_key)
        row = (terms.digest, envelope, data_key)
        self._db.rows(
            "INSERT OR IGNORE INTO datasets (terms, envelope, key) VALUES (?, ?, ?)", *row
        )

    def envelopes(self) -> list[bytes]:
        """The terms of every dataset whose key is here, or was."""
        return [row[0] for row in self._db.rows("SELECT envelope FROM datasets ORDER BY rowid")]

    def data_key(self, terms: str) -> str | None:
        """For the key's holder, on their own machine."""
        stored = self._db.one("SELECT key FROM datasets WHERE terms = ?", terms)
        return self._opened(stored) if stored else None

    def _opened(self, data_key: bytes) -> str:
        try:
            return age.decrypt(self._storage_key, data_key).decode()
        except (EvidenceError, ValueError):
            raise InputError(
                "a data key is not encrypted to this broker's storage key. Check keys/storage.key "
                "and $HELDOUT_STORAGE_KEY_FILE."
            ) from None

    def destroy(self, terms: str) -> None:
        with self._db.transaction():
            self._db.rows("UPDATE datasets SET key = NULL WHERE terms = ?", terms)
            self._db.rows("UPDATE answers SET wrapped_key = NULL WHERE terms = ?", terms)

    def releases(self, terms: str) -> int:
        own = self._db.one("SELECT max(number) FROM answers WHERE terms = ?", terms) or 0
        return max(int(own), self.heard(terms))

    def heard(self, terms: str) -> int:
        """The most releases that the ledger, or the key's owner, has ever told of."""
        return int(self._db.one("SELECT heard FROM datasets WHERE terms = ?", terms) or 0)

    def hear(self, terms: str, releases: int) -> None:
        if releases > self.heard(terms):
            query = "UPDATE datasets SET heard = max(heard, ?) WHERE terms = ?"
            self._db.rows(query, releases, terms)

    def freeze_all(self) -> None:
        """For a broker from a backup, whose counts are too low until their owner gives them."""
        self._db.rows("UPDATE datasets SET frozen = 1")

    def is_frozen(self, terms: str) -> bool:
        return bool(self._db.one("SELECT frozen FROM datasets WHERE terms = ?", terms))

    def thaw(self, terms: str, releases: int) -> None:
        with self._db.transaction():
            self.hear(terms, releases)
            self._db.rows("UPDATE datasets SET frozen = 0 WHERE terms = ?", terms)

    def withdraw(self, plan: str) -> None:
        """A signed plan stays valid, so the broker itself must know that it was cancelled."""
        self._db.rows("INSERT OR IGNORE INTO withdrawn VALUES (?)", plan)

    def approve(self, plan: str) -> None:
        """Note that the provider has read and accepted the plan with this digest."""
        self._db.rows("INSERT OR IGNORE INTO approved VALUES (?)", plan)

    def follow(self, plane: BrokerPlane) -> None:
        """Move on to the ledger's latest checkpoint. Raises LedgerRewound."""
        self._ask(plane.consistency)

    def checkpoint(self) -> bytes | None:
        seen: bytes | None = self._db.one("SELECT checkpoint FROM seen")
        return seen

    def forget_checkpoint(self) -> bytes | None:
        """Accept a restored ledger. Returns the old checkpoint, which is evidence of the rewind."""
        forgotten: bytes | None = self._db.one("DELETE FROM seen RETURNING checkpoint")
        return forgotten

    def _seen(self) -> tuple[int, bytes]:
        rows = self._db.rows("SELECT size, root FROM seen")
        return rows[0] if rows else (0, merkle.EMPTY_ROOT)

    def _ask(self, question: Callable[[int], C]) -> C:
        """No lock is held while the plane answers: by hanging, it could put off a revocation."""
        while True:
            seen = self._seen()
            shown = question(seen[0])
            with self._db.transaction():
                if seen == self._seen():
                    if shown:
                        self._remember(shown, *seen)
                    return shown

    def _remember(self, shown: Consistency, size: int, root: bytes) -> None:
        new = trusted_checkpoint(shown.checkpoint, self._trust())
        path = [bytes.fromhex(node) for node in shown.path]
        if not merkle.verify_consistency(size, root, new.size, new.root, path):
            raise LedgerRewound(
                f"the ledger, now of {new.size} events, does not extend the {size} that it showed "
                "before: it was restored from a backup, or rewritten"
            )
        if new.size > size:
            row = (new.size, new.root, shown.checkpoint)
            self._db.rows("REPLACE INTO seen VALUES (1, ?, ?, ?)", *row)

    def decide(self, case: KeyCase) -> bytes:
        """A signed release or denial. A run gets one answer, ever."""
        terms = case.terms
        envelope = self._db.one("SELECT envelope FROM datasets WHERE terms = ?", terms)
        if envelope is None or not self.answers_for(statements.terms_in(envelope).broker):
            raise ReasonError("key-refused", "the broker holds no key for this dataset")
        exchange = _exchange_for(envelope)
        wanted = (Member.TERMS, Member.PLAN, *exchange.for_key)
        content = {n: case.members[n] for n in wanted if n in case.members}
        content[exchange.terms] = envelope  # our own copy, whatever the case holds
        e = chain.Evidence(self._trust(), content, {n: sha256(data) for n, data in content.items()})
        faults = chain.follow_all(e)
        if e.plan is None:
            raise ReasonError("unknown-signer", next(iter(faults.values()), "there is no plan"))
        if exchange is MODEL_KEY and e.offer is None:  # no record could hold an answer
            raise ReasonError("offer-terms", faults[Member.OFFER])
        request, nonce = sha256(content.get(exchange.request, b"")), e.plan.body.nonce
        with self._db.transaction():
            query = "SELECT request, statement FROM answers WHERE terms = ? AND nonce = ?"
            if earlier := self._db.rows(query, terms, nonce):
                if earlier[0][0] != request:
                    raise ReasonError("key-already-requested")
                return bytes(earlier[0][1])
            if not self._trust().counts((key := self._key()).public.id):
                raise ReasonError("key-refused", "the broker's own key was revoked")
            answer, wrapped = self._answer(e, faults, case, request, e.plan, exchange)
            statement = statements.sign(key, answer)
            number = answer.number if isinstance(answer, Release) else None
            row = (terms, nonce, request, statement, number, wrapped)
            self._db.rows("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?, 0)", *row)
        return statement

    def _answer(
        self,
        e: chain.Evidence,
        faults: dict[str, str],
        case: KeyCase,
        request: str,
        plan: statements.Signed[Plan],
        exchange: Exchange,
    ) -> tuple[Release | Denial, str | None]:
        about: dict[str, Any] = {
            "version": plan.body.version,
            "input": exchange.input,
            "request": request,
            "plan": plan.digest,
        }
        # Either count may have come back from a backup, so the higher one holds.
        number = 1 + max(self.releases(case.terms), min(case.releases, 2**52))
        what = "offer" if e.offer else "dataset"
        try:
            if (key := self.data_key(case.terms)) is None:
                raise ReasonError(f"{what}-revoked")
            if self.is_frozen(case.terms):
                raise ReasonError(f"{what}-frozen", "the broker's own home was restored")
            if self._db.one("SELECT 1 FROM withdrawn WHERE plan = ?", plan.digest):
                raise ReasonError("cancelled")
            approved = self._db.one("SELECT 1 FROM approved WHERE plan = ?", plan.digest)
            if e.offer and e.offer.body.approve and not approved:
                raise ReasonError("offer-not-approved")
            if faults:
                raise EvidenceError(next(iter(faults.values())))
            chain.check_unrevoked(e)
            checked = Case.of(e, case.job, number, int(time.time()), exchange)
            check_all(checked)
            properties.check_required(e, exchange)
            wrapped, challenge = key_wrap.wrapped(key, e, exchange)
        except (EvidenceError, ValueError) as error:
            reason, detail = "bad-key-request", str(error)
        except ReasonError as error:
            reason, detail = error.code, error.detail
        else:
            about |= {"terms": case.terms, "number": number, "time": checked.time}
            return Release(**about, tpm_challenge=challenge), wrapped
        return Denial(**about, reason=reason, detail=printable(detail)), None

    def undelivered(self, terms: str | None = None) -> list[bytes]:
        """Answers that a crash, or a lost connection, kept from the ledger or from their job."""
        query = "SELECT statement FROM answers WHERE NOT delivered AND terms = coalesce(?, terms)"
        return [row[0] for row in self._db.rows(query, terms)]

    def settle(self, plane: BrokerPlane, terms: str | None = None) -> None:
        """Deliver the undelivered answers, of one dataset or of all. A refused one is kept."""
        for statement in self.undelivered(terms):
            with suppress(EvidenceError):
                self.deliver(plane, statement)

    def deliver(self, plane: BrokerPlane, statement: bytes) -> None:
        """Have an answer logged. A key goes out only once the ledger proves that it holds it."""
        try:
            logged = self._ask(lambda since: plane.log_answer(statement, since))
        except NotFound:  # a restored ledger has lost the run; the release stays counted here
            logged = None
        query = """SELECT envelope, wrapped_key FROM answers JOIN datasets USING (terms)
            WHERE statement = ?"""
        envelope, wrapped = self._db.rows(query, statement)[0]
        if logged and wrapped:
            log = proven(logged.checkpoint, logged.proof, self._trust())
            events = [entry.event for entry in log.entries]
            exchange = _exchange_for(envelope)
            held = {
                (e.kind, e.terms, e.ciphertext, e.documents.get(exchange.release)) for e in events
            }
            dataset = sha256(envelope), statements.terms_in(envelope).ciphertext
            if (exchange.event("released"), *dataset, sha256(statement)) not in held:
                raise EvidenceError("the ledger does not hold this release")
            plane.give_key(statement, wrapped)
        self._db.rows("UPDATE answers SET delivered = 1 WHERE statement = ?", statement)


def _exchange_for(terms: bytes) -> Exchange:
    """The kind of the terms decides, so that no case can have an offer judged as a dataset."""
    return MODEL_KEY if statements.kind_of_terms(terms) is Offer else DATA_KEY
