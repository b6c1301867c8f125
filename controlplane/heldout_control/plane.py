"""The control plane: its parts wired together, and what a courier asks of it."""

import time
from collections.abc import Mapping
from contextlib import suppress

from heldout import statements
from heldout.errors import InputError
from heldout.formats.exchange import DATA_KEY, MODEL_KEY
from heldout.formats.node import Answer
from heldout.formats.offer import PROVIDER, Offer
from heldout.formats.plan import Plan
from heldout.formats.policy import Policy
from heldout.formats.record import Job, Member, Stop, Summary
from heldout_control.gate import Gate
from heldout_control.interface import (
    AWAITS_APPROVAL,
    CourierEvent,
    DatasetView,
    Deferred,
    NotFound,
    Report,
    Work,
    waiting_its_turn,
)
from heldout_control.keys.broker import Broker, LedgerRewound
from heldout_control.keys.release_log import LATELY_SECONDS, ReleaseLog
from heldout_control.ledger.cosignatures import Cosignatures
from heldout_control.ledger.datasets import Datasets
from heldout_control.ledger.log import Ledger
from heldout_control.ledger.run_state import Run
from heldout_control.ledger.runs import Runs
from heldout_control.recorder import Recorder
from heldout_control.site import CurrentKey, CurrentTrust, Site
from heldout_control.status_cache import StatusCache, seconds_since
from heldout_control.storage.file_store import FileStore


class ControlPlane:
    """A `CourierPlane`. Evaluators see it through a `EvaluatorView`."""

    def __init__(
        self,
        *,
        ledger: Ledger,
        broker: Broker,
        operator: CurrentKey,
        trust: CurrentTrust,
        site: Site,
        policy: Policy,
        policy_digest: str,
        blobs: FileStore,
        results: FileStore,
        status_cache: StatusCache,
    ) -> None:
        self.ledger, self.broker, self.trust = ledger, broker, trust
        self.site, self.policy = site, policy
        self.blobs, self.results, self.status_cache = blobs, results, status_cache
        self.datasets = Datasets(ledger, broker, trust)
        self.runs = Runs(ledger)
        self.keys = ReleaseLog(ledger, self.datasets, trust, status_cache)
        self.cosignatures = Cosignatures(ledger, trust)
        self.recorder = Recorder(ledger, operator, trust, results, self.cosignatures, policy_digest)

    def admit(self, envelope: bytes, owner: str | None = None) -> int:
        """Number the run, and log that it was admitted or refused. A refusal ends it at once."""
        plan = statements.unverified(Plan, envelope)
        dataset = self.datasets.by_terms(plan.terms, owner)
        if dataset.key_holder == PROVIDER:
            raise NotFound("the plan names an offer as its dataset. Name it as the model's offer.")
        if dataset.key_holder == "evaluator":
            self.status_cache.expect_broker(self.datasets.owner(dataset.terms))
        with suppress(NotFound):  # the gate refuses it then
            if plan.offer and self._held_apart(self.datasets.offer(plan.offer.terms)):
                self.status_cache.expect_broker(self.datasets.owner(plan.offer.terms))
        self.notice_rewind()
        gate = Gate(self.ledger, self.datasets, self.recorder, self.trust, self.site, self.policy)
        return gate.admit(envelope, dataset.envelope)

    def _held_apart(self, offer: DatasetView) -> bool:
        return not self.broker.answers_for(statements.terms_in(offer.envelope).broker)

    def notice_rewind(self) -> bool:
        """Treat the ledger as restored if it has lost events that the broker has seen."""
        try:
            self.broker.follow(self.keys)
        except LedgerRewound:
            self.mark_restored()
            return True
        return False

    def mark_restored(self) -> None:
        """Open runs may have gone on, and keys gone out, in the part of the ledger that is lost."""
        with self.ledger.db.transaction():
            self.datasets.freeze_all()
            for run in self.runs.open():
                self.runs.note(run.number, "stopping", stop=Stop(reason="ledger-restored"))
        self.broker.forget_checkpoint()

    def work(self, only: int | None = None) -> Work:
        runs = [self.runs.get(only)] if only else self.runs.open()
        if only and not ("submitting" in runs[0] or "recorded" in runs[0]):
            runs += self._deserted()
        return Work(now=int(time.time()), runs=[run for run in runs if "recorded" not in run])

    def _deserted(self) -> list[Run]:
        """At a full site, the runs that hold a place although no courier carries them."""
        claimed, deserted = self.runs.claimed(), []
        if len(claimed) >= self.site.max_jobs:
            for number in claimed:
                age = self.status_cache.read(number)[1]
                if age is None:
                    age = seconds_since(self.runs.get(number).events["submitting"].time)
                if age > LATELY_SECONDS:
                    deserted.append(self.runs.get(number))
        return deserted

    def plan(self, number: int) -> bytes:
        return self.ledger.document(self.runs.get(number).documents[Member.PLAN])

    def read_blob(self, digest: str, offset: int, size: int) -> bytes:
        return self.blobs.read(digest, offset, size)

    def claim(self, number: int, token: str) -> bool:
        db = self.ledger.db
        with db.transaction():
            run = self.runs.get(number)
            if not (run.stop or "submitting" in run):
                self._check_turn(run)
                self.recorder.reserve_room(number)
            if not run.stop and self.runs.note(number, "submitting"):
                db.rows("UPDATE runs SET claim = ? WHERE run = ?", token, number)
            return bool(db.one("SELECT claim = ? FROM runs WHERE run = ?", token, number))

    def _check_turn(self, run: Run) -> None:
        """Raises Deferred. Within the claim's transaction, this holds for all couriers together."""
        held_apart = self.datasets.by_terms(run.terms).key_holder == "evaluator"
        if held_apart and self.status_cache.broker_is_away(self.datasets.owner(run.terms)):
            raise Deferred(
                "not submitted: the evaluator's key broker has not been seen lately. The run goes "
                f"on once `heldout broker` or `heldout wait {run.number}` runs in their home"
            )
        if run.offer:
            self._check_provider(run, self.datasets.offer(run.offer))
        if len(self.runs.claimed()) >= self.site.max_jobs:
            raise Deferred(waiting_its_turn(self.site))

    def _check_provider(self, run: Run, offer: DatasetView) -> None:
        approved = self.ledger.db.one("SELECT approved FROM offered_runs WHERE run = ?", run.number)
        if statements.unverified(Offer, offer.envelope).approve and not approved:
            raise Deferred(
                f"not submitted: {AWAITS_APPROVAL}. The run goes on once "
                f"they have run `heldout approve {run.number}`"
            )
        provider = self.datasets.owner(offer.terms)
        if self._held_apart(offer) and self.status_cache.broker_is_away(provider):
            raise Deferred(
                "not submitted: the provider's key broker has not been seen lately. The run goes "
                "on once `heldout broker` runs in their home"
            )

    def note(
        self,
        number: int,
        kind: CourierEvent,
        documents: Mapping[str, bytes] = {},
        *,
        job: Job | None = None,
        stop: Stop | None = None,
    ) -> bool:
        stopping = kind == "stopping"
        expected = {Member.SCHEDULER_CONFIG} if kind == "started" else set()
        fits = (bool(stop), bool(job), set(documents)) == (stopping, not stopping, expected)
        if not (fits and all(documents.values())):
            raise InputError(f"these are not the parts of a '{kind}' event.")
        return self.runs.note(number, kind, documents, job=job, stop=stop)

    def report(self, reports: Mapping[int, Report]) -> None:
        self.status_cache.post(reports)

    def request_key(self, number: int, members: Mapping[str, bytes]) -> Answer | None:
        self.notice_rewind()
        run = self.runs.get(number)
        if not (run.stop or "requested" in run):
            self.recorder.reserve_room(number)
        exchange = MODEL_KEY if MODEL_KEY.request in members else DATA_KEY
        case = self.keys.case(self.keys.log_request(number, members, exchange), exchange)
        if self.broker.answers_for(case.broker):
            self.broker.deliver(self.keys, self.broker.decide(case))
        return self.keys.answer(number, exchange)

    def close(
        self,
        number: int,
        from_node: Mapping[str, bytes],
        job: Job | None,
        stop: Stop | None = None,
        results: str | None = None,
    ) -> Summary:
        self.notice_rewind()
        self.broker.settle(self.keys)  # what it counted just before a crash
        summary = self.recorder.close(number, from_node, job, stop, results)
        self.status_cache.drop(number)
        return summary
