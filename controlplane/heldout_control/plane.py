"""The control plane: every step of a run as one ledger event. Any call may be repeated."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from heldout import statements
from heldout.encoding import sha256
from heldout.errors import InputError, ReasonError
from heldout.formats.base import printable
from heldout.formats.ledger import EventKind
from heldout.formats.node import Answer
from heldout.formats.plan import Plan, Terms
from heldout.formats.policy import Policy
from heldout.formats.record import Job, Member, Record, Stop
from heldout.formats.trust import Trust
from heldout.keys import PrivateKey
from heldout.verdict import chain
from heldout.verdict.summary import summarise
from heldout_control import gate
from heldout_control.broker import Broker
from heldout_control.ledger import Ledger
from heldout_control.site import Site
from heldout_control.state import Run


def stop_for(error: ReasonError) -> Stop:
    return Stop(reason=error.code, detail=printable(error.detail))


@dataclass(frozen=True)
class ControlPlane:
    ledger: Ledger
    broker: Broker
    operator: PrivateKey
    trust: Trust
    site: Site
    policy: Policy
    results: Path  # sealed results are too large for the ledger; each lies here by run number

    def register(self, envelope: bytes) -> None:
        terms = statements.verified(Terms, envelope, self.trust.keys_of("evaluator"))
        with self.ledger.db.transaction():
            known = self.terms_for(terms.body.ciphertext)
            if known is None:
                row = (terms.body.ciphertext, terms.digest)
                self.ledger.db.rows("INSERT INTO datasets VALUES (?, ?)", *row)
                self.ledger.append("registered", terms.digest, None, {Member.TERMS: envelope})
            elif known != envelope:
                raise InputError("this ciphertext has other terms already. Seal the data again.")

    def terms_for(self, ciphertext: str) -> bytes | None:
        digest = self.ledger.db.one("SELECT terms FROM datasets WHERE ciphertext = ?", ciphertext)
        return self.ledger.document(digest) if digest else None

    def admit(self, envelope: bytes) -> int:
        """Number the run, and log that it was admitted or refused. A refusal ends it at once."""
        claimed, db = statements.unverified(Plan, envelope), self.ledger.db
        query = "SELECT 1 FROM events WHERE terms = ? AND kind = 'registered'"
        if not db.one(query, claimed.terms):
            raise InputError("the plan names a dataset that is not registered here. Seal it first.")
        documents = {Member.PLAN: envelope, Member.TERMS: self.ledger.document(claimed.terms)}
        with db.transaction():
            if known := db.one("SELECT run FROM plans WHERE digest = ?", sha256(envelope)):
                return int(known)
            number = int(
                db.one("INSERT INTO plans (digest) VALUES (?) RETURNING run", sha256(envelope))
            )
            try:
                self._check(number, envelope, statements.unverified(Terms, documents[Member.TERMS]))
            except ReasonError as error:
                self.ledger.append(
                    "refused", claimed.terms, number, documents, stop=stop_for(error)
                )
                self.close(number, {}, None)
            else:
                self.ledger.append("admitted", claimed.terms, number, documents)
        return number

    def _check(self, number: int, envelope: bytes, terms: Terms) -> None:
        signed, db = gate.signed_plan(envelope, terms, self.trust), self.ledger.db
        plan = signed.body
        once = (plan.nonce, f"{plan.terms} {signed.signer.id} {plan.sequence}")
        if db.one("SELECT 1 FROM plans WHERE nonce = ? OR sequence = ?", *once):
            raise ReasonError("plan-reused")
        db.rows("UPDATE plans SET nonce = ?, sequence = ? WHERE run = ?", *once, number)
        gate.check(
            plan, terms, self.trust, self.site, self.policy, self.ledger.releases(plan.terms)
        )

    def run(self, number: int) -> Run:
        entries = self.ledger.entries(number) if 0 < number < 2**53 else []
        if not entries:
            raise InputError(f"there is no run {number}. Check the number and $HELDOUT_HOME.")
        return Run(number, {entry.event.kind: entry.event for entry in entries})

    def documents(self, run: Run) -> dict[str, bytes]:
        return {name: self.ledger.document(digest) for name, digest in run.documents.items()}

    def note(
        self,
        number: int,
        kind: EventKind,
        documents: Mapping[str, bytes] = {},
        *,
        job: Job | None = None,
        stop: Stop | None = None,
    ) -> bool:
        """False if the run has this event already, or has ended."""
        with self.ledger.db.transaction():
            run = self.run(number)
            if "recorded" in run:
                return False
            return self.ledger.append(kind, run.terms, number, documents, job=job, stop=stop)

    def request_key(self, number: int, members: Mapping[str, bytes]) -> Answer:
        """The same request gets the same answer. Any other, or a stop, raises ReasonError."""
        asked = {name: members[name] for name in Member.FOR_KEY if name in members}
        with self.ledger.db.transaction():
            if stop := self.run(number).stop:
                raise ReasonError(stop.reason, stop.detail)
            self.note(number, "requested", asked)
        run = self.run(number)
        if "requested" not in run:
            raise ReasonError("key-refused", "the run has ended")
        request = sha256(asked[Member.REQUEST]) if Member.REQUEST in asked else None
        if run.events["requested"].documents.get(Member.REQUEST) != request:
            raise ReasonError("key-already-requested")
        name, statement = self._settle(run)
        wrapped = None
        if name == Member.RELEASE:
            wrapped = self.broker.hand_over(statement, *self.ledger.prove(number, ("released",)))
        return Answer(statement=statement.decode(), wrapped_key=wrapped)

    def _settle(self, run: Run) -> tuple[str, bytes]:
        name, statement = self.broker.decide(run.terms, self.documents(run), run.job)
        self.note(run.number, "released" if name == Member.RELEASE else "denied", {name: statement})
        return name, statement

    def results_path(self, number: int) -> Path:
        return self.results / f"{number}.age"

    def close(
        self, number: int, from_node: Mapping[str, bytes], job: Job | None, stop: Stop | None = None
    ) -> None:
        """Sign the record. What came through the spool goes in only if it verifies."""
        results = {}
        if (path := self.results_path(number)).exists():
            with path.open("rb") as file:
                results[Member.RESULTS] = hashlib.file_digest(file, "sha256").hexdigest()
        with self.ledger.db.transaction():
            run = self.run(number)
            if "recorded" in run:
                return
            if "requested" in run and not ("released" in run or "denied" in run):
                try:  # the broker may have counted a release just before a crash
                    self._settle(run)
                except ReasonError as error:
                    stop = stop or stop_for(error)
                run = self.run(number)
            content = {**from_node, **self.documents(run)}
            digests = {name: sha256(data) for name, data in content.items()} | results
            e = chain.Evidence(self.trust, content, digests)
            faults = chain.follow_all(e)
            if "admitted" in run and (damaged := [n for n in faults if n in Member.FROM_NODE]):
                stop = stop or Stop(reason="evidence-damaged", detail=printable(faults[damaged[0]]))
                digests = {name: d for name, d in digests.items() if name not in damaged}
            stop = run.stop or stop
            record = Record(
                run=number,
                admitted="admitted" in run,
                stop=stop,
                job=job,
                summary=summarise(e, job, stop),
                members=digests,
            )
            kept = {name: data for name, data in content.items() if name in digests}
            kept[Member.RECORD] = statements.sign(self.operator, record)
            # The bundle shows both times, and the model decides how long it takes.
            released = run.events["released"].time if "released" in run else None
            self.ledger.append("recorded", run.terms, number, kept, job=job, minutes_after=released)

    def record(self, number: int) -> Record:
        envelope = self.ledger.document(self.run(number).documents[Member.RECORD])
        return statements.unverified(Record, envelope)

    def bundle(self, number: int) -> dict[str, bytes | Path]:
        named = self.run(number).events["recorded"].documents
        members: dict[str, bytes | Path] = {n: self.ledger.document(d) for n, d in named.items()}
        if Member.RESULTS in self.record(number).members:
            members[Member.RESULTS] = self.results_path(number)
        proven = self.ledger.prove(number, ("admitted", "refused", "released", "recorded"))
        members[Member.CHECKPOINT], members[Member.PROOF] = proven
        return members
