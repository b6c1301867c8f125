"""The ledger's side of a key release: it logs the request and the answer, then passes the key on.

The operator's broker and an evaluator's both come here, through `BrokerPlane`.
"""

import math
from collections.abc import Mapping

from heldout import statements
from heldout.crypto import dsse
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.exchange import DATA_KEY, EXCHANGES, MODEL_KEY, Exchange
from heldout.formats.node import Answer, Denial, Release
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_control.interface import AWAITS, REPORT_SECONDS, Consistency, KeyCase, Logged
from heldout_control.ledger.datasets import Datasets, check_standing
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.run_state import Run
from heldout_control.ledger.runs import KEY_TABLES, Runs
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

    def log_request(
        self, number: int, members: Mapping[str, bytes], exchange: Exchange = DATA_KEY
    ) -> Run:
        """A run asks once for each key. Any other request, or a stop, raises ReasonError."""
        asked = {name: members[name] for name in exchange.for_key if name in members}
        with self._db.transaction():
            run = self._runs.get(number)
            if run.stop:
                raise ReasonError(run.stop.reason, run.stop.detail)
            if "recorded" in run:
                raise ReasonError("key-refused", "the run has ended")
            self._check_both_parties(run, exchange)
            if first := run.events.get("model-requested"):  # one record must hold both requests
                start = {n: sha256(asked.get(n, b"")) for n in Member.OF_START}
                if any(first.documents.get(n, d) != d for n, d in start.items()):
                    raise ReasonError("key-already-requested", "another job asked for the model's")
            self._runs.note(number, exchange.event("requested"), asked)
        run = self._runs.get(number)
        request = sha256(asked[exchange.request]) if exchange.request in asked else None
        if run.events[exchange.event("requested")].documents.get(exchange.request) != request:
            raise ReasonError("key-already-requested")
        return run

    def _check_both_parties(self, run: Run, exchange: Exchange) -> None:
        """So that neither party spends a release on a run that the other is known to refuse."""
        dataset = self._datasets.by_terms(run.terms)
        check_standing(dataset)
        if run.offer:
            check_standing(self._datasets.offer(run.offer))
        if exchange is DATA_KEY:
            if run.offer and "model-released" not in run:
                raise ReasonError("bad-key-request", "the model's key has not been released")
        elif not run.offer:
            raise ReasonError("bad-key-request", "the plan names no offer")
        elif "model-requested" not in run and dataset.releases >= (dataset.max_runs or math.inf):
            raise ReasonError("max-runs-reached", f"max-runs {dataset.max_runs}")

    def answer(self, number: int, exchange: Exchange = DATA_KEY) -> Answer | None:
        named = self._runs.get(number).documents
        table = KEY_TABLES[exchange.input]
        wrapped = self._db.one(f"SELECT wrapped_key FROM {table} WHERE run = ?", number)
        if digest := named.get(exchange.release if wrapped else exchange.denial):
            return Answer(statement=self._ledger.document(digest).decode(), wrapped_key=wrapped)
        return None

    def case(self, run: Run, exchange: Exchange = DATA_KEY) -> KeyCase:
        guard = self._datasets.by_terms(run.filed_under(exchange))
        named = run.first.documents | run.events[exchange.event("requested")].documents
        # A provider's broker needs the dataset's terms to tell who may sign the plan.
        wanted = (Member.PLAN, *exchange.for_key, *([Member.TERMS] if run.offer else []))
        return KeyCase(
            run=run.number,
            terms=guard.terms,
            broker=statements.terms_in(guard.envelope).broker,
            members={name: self._ledger.document(named[name]) for name in wanted if name in named},
            job=run.job,
            releases=guard.releases,
        )

    def key_cases(self) -> list[KeyCase]:
        if self._owner:
            self._status_cache.see_broker(self._owner)
        cases, size = [], 0
        for run in self._runs.open(self._owner):
            exchange = DATA_KEY if "requested" in run else MODEL_KEY
            if self._job_waits(run, exchange) and self._is_owner(run, exchange):
                cases.append(self.case(run, exchange))
                size += sum(map(len, cases[-1].members.values()))
                if size > _MOST_CASE_BYTES:
                    break
        return cases

    def _is_owner(self, run: Run, exchange: Exchange) -> bool:
        return self._owner in (None, self._datasets.owner(run.filed_under(exchange)))

    def _job_waits(self, run: Run, exchange: Exchange) -> bool:
        """Whether a courier has just seen the job waiting for its key.

        A release counts once it is signed. Without a courier the job may have given up long ago,
        and nobody would carry the key to it anyway.
        """
        if run.state != "awaiting-key":
            return False
        report, age = self._status_cache.read(run.number)
        if report and report.wiping:
            return False
        if seconds_since(run.events[exchange.event("requested")].time) <= LATELY_SECONDS:
            return True
        waits = report and AWAITS[exchange.input] in report.doing
        return bool(waits and (age or 0) <= LATELY_SECONDS)

    def consistency(self, since: int) -> Consistency:
        checkpoint, path = self._ledger.consistency(since)
        return Consistency(checkpoint=checkpoint, path=path)

    def log_answer(self, statement: bytes, since: int) -> Logged | None:
        with self._db.transaction():
            run, answer = self._checked(statement)
            exchange = EXCHANGES[answer.input]
            if isinstance(answer, Denial):
                self._runs.note(run.number, exchange.event("denied"), {exchange.denial: statement})
                return None
            self._datasets.count(answer.terms, answer.number)
            if exchange.event("released") not in run:
                # The broker has counted it, so the ledger must hold it even if the run is over.
                kind = exchange.event("lapsed" if "recorded" in run else "released")
                self._ledger.append(kind, answer.terms, run.number, {exchange.release: statement})
            if not self._takes_key(run):
                return None
        size = self._ledger.size()
        checkpoint, path = self._ledger.consistency(since, size)
        proof = self._ledger.prove(run.number, (exchange.event("released"),), size)[1]
        return Logged(checkpoint=checkpoint, path=path, proof=proof)

    def give_key(self, release: bytes, wrapped_key: str) -> None:
        with self._db.transaction():
            run, answer = self._checked(release)
            if EXCHANGES[answer.input].event("released") not in run:
                raise InputError("the ledger does not hold this release. Log it first.")
            if self._takes_key(run):
                table = KEY_TABLES[answer.input]
                query = f"UPDATE {table} SET wrapped_key = ? WHERE run = ? AND wrapped_key IS NULL"
                self._db.rows(query, wrapped_key, run.number)

    @staticmethod
    def _takes_key(run: Run) -> bool:
        """A revocation stops the dataset's runs in the transaction that logs it."""
        return "recorded" not in run and not run.stop

    def _checked(self, statement: bytes) -> tuple[Run, Release | Denial]:
        """Whatever is logged here goes into a bundle, which must verify."""
        answer = read_answer(statement)
        run, exchange = self._runs.of_plan(answer.plan, self._owner), EXCHANGES[answer.input]
        if not self._is_owner(run, exchange):
            raise EvidenceError(f"only the {exchange.owner} answers for this key")
        terms = run.filed_under(exchange)
        named = statements.terms_in(self._ledger.document(terms)).broker
        documents = run.documents
        earlier = documents.get(exchange.release) or documents.get(exchange.denial)
        if earlier != sha256(statement):  # what is logged outlasts a rotation of its key
            dsse.verify(statement, self._trust().live().brokers(named))
        request = documents.get(exchange.request, sha256(b""))
        if exchange.event("requested") not in run or answer.request != request:
            raise EvidenceError("the answer is to a request that the ledger does not hold")
        plan = statements.unverified(Plan, self._ledger.document(documents[Member.PLAN]))
        if answer.version != plan.version:
            raise EvidenceError("the answer is not of the plan's version")
        if isinstance(answer, Release) and answer.terms != terms:
            raise EvidenceError("the release names other terms")
        if earlier not in (None, sha256(statement)):
            raise EvidenceError("the run has another answer already")
        return run, answer
