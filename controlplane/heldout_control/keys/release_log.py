"""The ledger's side of a key release: it logs the request and the answer, then passes the key on.

The operator's broker and an evaluator's both come here, through `BrokerPlane`.
"""

from collections.abc import Mapping

from heldout import statements
from heldout.crypto import dsse
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.ledger import EventKind
from heldout.formats.node import Answer, Denial, Release
from heldout.formats.plan import Plan, Terms
from heldout.formats.record import Member
from heldout_control.interface import AWAITS_BROKER, REPORT_SECONDS, Consistency, KeyCase, Logged
from heldout_control.ledger.datasets import Datasets, check_standing
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.run_state import Run
from heldout_control.ledger.runs import Runs
from heldout_control.site import CurrentTrust
from heldout_control.status_cache import StatusCache, seconds_since

LATELY_SECONDS = REPORT_SECONDS + 5  # a courier that is at work was heard within this time
_MOST_CASE_BYTES = 32 << 20  # in one reply, of which a broker reads 64 MiB in base64


def read_answer(statement: bytes) -> Release | Denial:
    if statements.is_of_kind(Release, statement):
        return statements.unverified(Release, statement)
    return statements.unverified(Denial, statement)


class ReleaseLog:
    def __init__(
        self,
        ledger: Ledger,
        datasets: Datasets,
        trust: CurrentTrust,
        status_cache: StatusCache,
        owner: str | None = None,
    ) -> None:
        self._ledger, self._db, self._runs = ledger, ledger.db, Runs(ledger)
        self._datasets, self._trust, self._status_cache, self._owner = (
            datasets,
            trust,
            status_cache,
            owner,
        )

    def log_request(self, number: int, members: Mapping[str, bytes]) -> Run:
        """A run asks once. Any other request, or a stop, raises ReasonError."""
        asked = {name: members[name] for name in Member.FOR_KEY if name in members}
        with self._db.transaction():
            run = self._runs.get(number)
            if run.stop:
                raise ReasonError(run.stop.reason, run.stop.detail)
            if "recorded" in run:
                raise ReasonError("key-refused", "the run has ended")
            check_standing(self._datasets.by_terms(run.terms))
            self._runs.note(number, "requested", asked)
        run = self._runs.get(number)
        request = sha256(asked[Member.REQUEST]) if Member.REQUEST in asked else None
        if run.events["requested"].documents.get(Member.REQUEST) != request:
            raise ReasonError("key-already-requested")
        return run

    def answer(self, number: int) -> Answer | None:
        named = self._runs.get(number).documents
        wrapped = self._db.one("SELECT wrapped_key FROM runs WHERE run = ?", number)
        if digest := named.get(Member.RELEASE if wrapped else Member.DENIAL):
            return Answer(statement=self._ledger.document(digest).decode(), wrapped_key=wrapped)
        return None

    def case(self, run: Run) -> KeyCase:
        dataset, named = self._datasets.by_terms(run.terms), run.documents
        wanted = (name for name in (Member.PLAN, *Member.FOR_KEY) if name in named)
        return KeyCase(
            run=run.number,
            terms=run.terms,
            broker=statements.unverified(Terms, dataset.envelope).broker,
            members={name: self._ledger.document(named[name]) for name in wanted},
            job=run.job,
            releases=dataset.releases,
        )

    def key_cases(self) -> list[KeyCase]:
        if self._owner:
            self._status_cache.see_broker(self._owner)
        cases, size = [], 0
        for run in filter(self._job_waits, self._runs.open(self._owner)):
            cases.append(self.case(run))
            size += sum(map(len, cases[-1].members.values()))
            if size > _MOST_CASE_BYTES:
                break
        return cases

    def _job_waits(self, run: Run) -> bool:
        """Whether a courier has just seen the job waiting for its key.

        A release counts once it is signed. Without a courier the job may have given up long ago,
        and nobody would carry the key to it anyway.
        """
        if run.state != "awaiting-key":
            return False
        report, age = self._status_cache.read(run.number)
        if report and report.wiping:
            return False
        if seconds_since(run.events["requested"].time) <= LATELY_SECONDS:
            return True
        return bool(report and AWAITS_BROKER in report.doing and (age or 0) <= LATELY_SECONDS)

    def consistency(self, since: int) -> Consistency:
        checkpoint, path = self._ledger.consistency(since)
        return Consistency(checkpoint=checkpoint, path=path)

    def log_answer(self, statement: bytes, since: int) -> Logged | None:
        with self._db.transaction():
            run, answer = self._checked(statement)
            if isinstance(answer, Denial):
                self._runs.note(run.number, "denied", {Member.DENIAL: statement})
                return None
            self._datasets.count(run.terms, answer.number)
            if "released" not in run:
                # The broker has counted it, so the ledger must hold it even if the run is over.
                kind: EventKind = "lapsed" if "recorded" in run else "released"
                self._ledger.append(kind, run.terms, run.number, {Member.RELEASE: statement})
            if not self._takes_key(run):
                return None
        size = self._ledger.size()
        checkpoint, path = self._ledger.consistency(since, size)
        proof = self._ledger.prove(run.number, ("released",), size)[1]
        return Logged(checkpoint=checkpoint, path=path, proof=proof)

    def give_key(self, release: bytes, wrapped_key: str) -> None:
        with self._db.transaction():
            run, _ = self._checked(release)
            if "released" not in run:
                raise InputError("the ledger does not hold this release. Log it first.")
            if self._takes_key(run):
                query = "UPDATE runs SET wrapped_key = ? WHERE run = ? AND wrapped_key IS NULL"
                self._db.rows(query, wrapped_key, run.number)

    @staticmethod
    def _takes_key(run: Run) -> bool:
        """A revocation stops the dataset's runs in the transaction that logs it."""
        return "recorded" not in run and not run.stop

    def _checked(self, statement: bytes) -> tuple[Run, Release | Denial]:
        """Whatever is logged here goes into a bundle, which must verify."""
        answer = read_answer(statement)
        run = self._runs.of_plan(answer.plan, self._owner)
        named = statements.unverified(Terms, self._ledger.document(run.terms)).broker
        documents = run.documents
        earlier = documents.get(Member.RELEASE) or documents.get(Member.DENIAL)
        if earlier != sha256(statement):  # what is logged outlasts a rotation of its key
            dsse.verify(statement, self._trust().live().brokers(named))
        request = documents.get(Member.REQUEST, sha256(b""))
        if "requested" not in run or answer.request != request:
            raise EvidenceError("the answer is to a request that the ledger does not hold")
        plan = statements.unverified(Plan, self._ledger.document(documents[Member.PLAN]))
        if answer.version != plan.version:
            raise EvidenceError("the answer is not of the plan's version")
        if isinstance(answer, Release) and answer.terms != run.terms:
            raise EvidenceError("the release names other terms")
        if earlier not in (None, sha256(statement)):
            raise EvidenceError("the run has another answer already")
        return run, answer
