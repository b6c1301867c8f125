"""The key broker: holds the data keys, and releases each against evidence. Any doubt, no key."""

import base64
from collections.abc import Mapping
from pathlib import Path

from heldout import age, statements
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import printable
from heldout.formats.node import Denial, Release
from heldout.formats.plan import Terms
from heldout.formats.record import Job, Member
from heldout.formats.trust import Trust
from heldout.keys import PrivateKey
from heldout.verdict import chain
from heldout.verdict.conditions import CONDITIONS, Case
from heldout.verdict.logged import logged_events
from heldout_control.database import Database

_SCHEMA = """
CREATE TABLE IF NOT EXISTS datasets (terms TEXT PRIMARY KEY, envelope BLOB NOT NULL, key TEXT);
CREATE TABLE IF NOT EXISTS answers (
    terms TEXT, nonce TEXT, request TEXT NOT NULL, statement BLOB NOT NULL, wrapped_key TEXT,
    PRIMARY KEY (terms, nonce));
"""


class Broker:
    def __init__(self, path: Path, key: PrivateKey, trust: Trust) -> None:
        self._db = Database(path, _SCHEMA)
        self._key, self._trust = key, trust

    def hold(self, envelope: bytes, data_key: str) -> None:
        terms = statements.verified(Terms, envelope, self._trust.keys_of("evaluator"))
        if terms.body.broker != self._key.public.id:
            raise InputError("the terms name another key broker")
        self._db.rows(
            "INSERT OR IGNORE INTO datasets VALUES (?, ?, ?)", terms.digest, envelope, data_key
        )

    def data_key(self, terms: str) -> str | None:
        """For the key's holder, on their own machine."""
        key: str | None = self._db.one("SELECT key FROM datasets WHERE terms = ?", terms)
        return key

    def decide(
        self, terms: str, members: Mapping[str, bytes], job: Job | None
    ) -> tuple[str, bytes]:
        """A signed release or denial, with its name in the bundle. A run gets one answer, ever."""
        envelope = self._db.one("SELECT envelope FROM datasets WHERE terms = ?", terms)
        if envelope is None:
            raise ReasonError("key-refused", "the broker holds no key for this dataset")
        content = {
            name: members[name] for name in (Member.PLAN, *Member.FOR_KEY) if name in members
        }
        content[Member.TERMS] = envelope
        e = chain.Evidence(self._trust, content, {n: sha256(data) for n, data in content.items()})
        faults = chain.follow_all(e)
        if e.plan is None:
            raise ReasonError("unknown-signer", next(iter(faults.values()), "there is no plan"))
        request, nonce = sha256(content.get(Member.REQUEST, b"")), e.plan.body.nonce
        with self._db.transaction():
            query = (
                "SELECT request, statement, wrapped_key FROM answers WHERE terms = ? AND nonce = ?"
            )
            if earlier := self._db.rows(query, terms, nonce):
                asked, statement, wrapped = earlier[0]
                if asked != request:
                    raise ReasonError("key-already-requested")
            else:
                answer, wrapped = self._answer(e, faults, job, request, e.plan.digest, terms)
                statement = statements.sign(self._key, answer)
                row = (terms, nonce, request, statement, wrapped)
                self._db.rows("INSERT INTO answers VALUES (?, ?, ?, ?, ?)", *row)
        return Member.RELEASE if wrapped else Member.DENIAL, statement

    def hand_over(self, release: bytes, checkpoint: bytes, proof: bytes) -> str:
        """The wrapped key, once the ledger has shown that it holds the release."""
        logged = {
            (event.terms, event.documents.get(Member.RELEASE))
            for event in logged_events(checkpoint, proof, self._trust)
            if event.kind == "released"
        }
        terms = statements.verified(Release, release, [self._key.public]).body.terms
        if (terms, sha256(release)) not in logged:
            raise EvidenceError("the ledger does not hold this release")
        query = "SELECT wrapped_key FROM answers WHERE terms = ? AND statement = ?"
        return str(self._db.one(query, terms, release))

    def _answer(
        self,
        e: chain.Evidence,
        faults: dict[str, str],
        job: Job | None,
        request: str,
        plan: str,
        terms: str,
    ) -> tuple[Release | Denial, str | None]:
        number = 1 + self._db.one("SELECT count(wrapped_key) FROM answers WHERE terms = ?", terms)
        try:
            if faults:
                raise EvidenceError(next(iter(faults.values())))
            case = Case.of(e, job, number)
            for condition in CONDITIONS.values():
                condition(case)
            recipient = chain.need(e.request, "the key request").body.recipient
            wrapped = age.encrypt(recipient, chain.need(self.data_key(terms), "the key").encode())
        except (EvidenceError, ValueError) as error:
            reason, detail = "bad-key-request", str(error)
        except ReasonError as error:
            reason, detail = error.code, error.detail
        else:
            release = Release(request=request, plan=plan, terms=terms, number=number)
            return release, base64.b64encode(wrapped).decode()
        return Denial(request=request, plan=plan, reason=reason, detail=printable(detail)), None
