"""Follows the events of one dataset or offer, in the ledger's order.

The order of events is checked as they are read. What a run's statements say arrives later, through
the backlog. A note or a fault that both could add goes through the backlog too, to keep its place.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from heldout import statements
from heldout.audit.backlog import Backlog
from heldout.audit.checks import Tally
from heldout.audit.examiner import Examiner, Names, Planned, Recorded
from heldout.audit.history import AuditedRun, DatasetHistory, Standing
from heldout.audit.numbering import Releases, Sequences
from heldout.audit.run import FIRST, Run
from heldout.audit.shard_sets import ShardSets
from heldout.errors import EvidenceError
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, exchange_of, plain_kind
from heldout.formats.ledger import RESUMPTION, Entry
from heldout.formats.node import Release
from heldout.formats.offer import Offer
from heldout.formats.plan import Resumption
from heldout.formats.record import Member
from heldout.verdict.cautions import LATE_RELEASE
from heldout.verdict.chain import require
from heldout.verdict.clocks import SKEW_SECONDS

T = TypeVar("T")

_OF_NO_RUN = ("registered", "revoked", "restored", "resumed")
# By an event's kind, the check that its statement can fail. A refused plan fails none, since the
# gate may have refused it for its very signature.
_CHECKS = {
    "admitted": "plans",
    "released": "release-signatures",
    "lapsed": "release-signatures",
    "recorded": "records",
}


class Dataset:
    def __init__(self, first: Entry, terms: bytes, backlog: Backlog, tally: Tally) -> None:
        """Raises EvidenceError unless `first` registers trusted terms."""
        self._backlog, self._examiner, self._tally = backlog, backlog.examiner, tally
        require((first.event.kind, first.event.run) == ("registered", None), "it is not registered")
        kind = statements.kind_of_terms(terms)
        self._exchange = MODEL_KEY if kind is Offer else DATA_KEY
        owners = self._examiner.trust.keys_of(statements.owners_role(kind))
        signed = self._examiner.signed(self._exchange.owner, kind, terms, owners, first.index)
        require(signed.digest == first.event.terms, "it is registered with other terms")
        self._terms, self._digest, self._owner = signed.body, signed.digest, signed.signer
        self._releases = Releases(signed.body.name, tally)
        self._sequences = Sequences(signed.body.name, tally)
        self._standing: Standing = "open"
        self._revoked_at = 0
        self._in_flight: set[int] = set()  # the runs that awaited an answer at the revocation
        self._runs: dict[int, Run] = {}
        self._shard_sets = ShardSets()
        self._notes: list[str] = []
        self._names: dict[Names, Names] = {}  # one copy for all the runs that share them

    def add(self, entry: Entry, documents: Mapping[str, bytes]) -> None:
        kind, number = plain_kind(entry.event), entry.event.run
        what = f"event {entry.index} ({kind}, of {f'run {number}' if number else self._terms.name})"
        if kind in ("admitted", "released", "lapsed", "resumed"):
            awaited = kind in ("released", "lapsed") and number in self._in_flight
            if self._standing == "revoked" and not awaited:
                fault = f"{what} follows the revocation"
                self._backlog.in_turn(partial(self._tally.fail, "revoked-datasets", fault))
        if kind == "admitted":
            frozen = self._standing == "frozen"
            self._tally.require("restores", not frozen, f"{what} follows a restore, unresumed")
        try:
            require((number is None) == (kind in _OF_NO_RUN), "has the wrong run for its kind")
            ours = number is None or exchange_of(entry.event) is self._exchange
            require(ours, "is of a kind that is filed elsewhere")
            if number is None:
                self._stand(entry, documents)
            else:
                self._step(self._run(number, entry), entry, documents)
        except EvidenceError as error:
            self._tally.fail("event-order", f"{what} {error}")

    def _stand(self, entry: Entry, documents: Mapping[str, bytes]) -> None:
        kind = entry.event.kind
        require(kind != "registered", "is repeated")
        if kind == "revoked":
            if self._standing != "revoked":
                self._revoked_at = entry.event.time
                self._in_flight = {n for n, run in self._runs.items() if run.awaits_answer}
            self._standing = "revoked"
            return
        if self._standing != "revoked":
            self._standing = "frozen" if kind == "restored" else "open"
        if kind == "restored":
            note = "the ledger was restored from a backup. What followed that backup is lost"
        else:
            count = self._resume(entry, documents.get(RESUMPTION, b""))
            note = f"the dataset was resumed by its owner, who declared {count} releases spent"
        self._backlog.in_turn(partial(self._notes.append, f"At event {entry.index} {note}."))

    def _resume(self, entry: Entry, data: bytes) -> int:
        role = self._exchange.owner
        try:
            said = self._examiner.signed(role, Resumption, data, [self._owner], entry.index).body
        except EvidenceError as error:
            raise EvidenceError(f"is not its owner's word: {error}") from None
        ours = (said.terms, said.releases) == (self._digest, entry.event.count)
        require(ours, "is not what its owner signed")
        self._releases.resumed = max(self._releases.resumed, said.releases)
        declared = self._sequences.declared
        declared[self._owner.id] = max(declared.get(self._owner.id, 0), said.sequence)
        return said.releases

    def _run(self, number: int, entry: Entry) -> Run:
        if number not in self._runs:
            require(plain_kind(entry.event) in FIRST, "comes before the gate's decision")
            shown = AuditedRun(run=number, position=len(self._runs) + 1, time=entry.event.time)
            self._runs[number] = Run(shown, entry.event.documents.get(Member.PLAN))
        self._runs[number].add(entry)
        return self._runs[number]

    def _step(self, run: Run, entry: Entry, documents: Mapping[str, bytes]) -> None:
        kind, named, exchange = plain_kind(entry.event), entry.event.documents, self._exchange
        in_flight = run.shown.run in self._in_flight  # now, and not once the result has come
        if kind in FIRST:
            plan = partial(
                Examiner.plan,
                data=(data := documents.get(Member.PLAN, b"")),
                index=entry.index,
                signers=self._terms.signers,
                sealed=exchange.input,
                terms=self._digest,
            )
            self._examine(entry, plan, len(data), partial(self._plan, run, entry))
        elif kind == "requested":
            run.request, run.spent = named.get(exchange.request), self._releases.resumed
        elif kind == "denied":
            run.denial = named.get(exchange.denial)
        elif kind in ("released", "lapsed"):
            data, broker = documents.get(exchange.release, b""), self._terms.broker
            release = partial(Examiner.release, data=data, index=entry.index, broker=broker)
            self._examine(entry, release, len(data), partial(self._release, run, entry, in_flight))
        elif kind == "recorded":
            proven, size = run.take_proven(), sum(map(len, documents.values()))
            step = partial(Examiner.record, entries=proven, documents=documents, denial=run.denial)
            self._examine(entry, step, size, partial(self._record, run, in_flight))

    def _examine(
        self, entry: Entry, step: Callable[[Examiner], T], size: int, use: Callable[[T], None]
    ) -> None:
        def use_or_fail(result: Callable[[], T]) -> None:
            try:
                use(result())
            except EvidenceError as error:
                if (kind := plain_kind(entry.event)) != "refused":
                    self._tally.fail(_CHECKS[kind], f"run {entry.event.run}: {error}")

        self._backlog.add(step, size, use_or_fail)

    def _plan(self, run: Run, entry: Entry, plan: Planned) -> None:
        if self._exchange is DATA_KEY:  # an evaluator numbers their plans for each dataset
            admitted = entry.event.kind == "admitted"
            self._sequences.add(plan.signer, plan.sequence, run.shown.run, admitted=admitted)
        name, model, harness, relay, label = self._names.setdefault(plan.names, plan.names)
        run.shown = replace(
            run.shown,
            name=name,
            sequence=plan.sequence,
            model=model,
            harness=harness,
            relay=relay,
            label=label,
            builtin_relay=plan.builtin_relay,
        )

    def _release(self, run: Run, entry: Entry, in_flight: bool, release: Release) -> None:
        ours = (self._digest, run.plan, run.request)
        require((release.terms, release.plan, release.request) == ours, "it is another run's")
        self._releases.add(release.number, run.shown.run, run.spent)
        run.shown = replace(run.shown, release=release.number)
        if in_flight:
            self._note_release_in_flight(run, entry, release)
        if plain_kind(entry.event) == "lapsed":
            run.shown = replace(run.shown, cautions=[*run.shown.cautions, LATE_RELEASE])
            self._notes.append(
                f"Release {release.number} was logged after run {run.shown.run} had ended. It "
                "counts as spent."
            )

    def _note_release_in_flight(self, run: Run, entry: Entry, release: Release) -> None:
        """An answer can be lost on its way, and be logged only after the revocation."""
        what = f"event {entry.index} ({entry.event.kind}, of run {run.shown.run})"
        in_time = release.time <= self._revoked_at + SKEW_SECONDS
        self._tally.require("revoked-datasets", in_time, f"{what} was signed after the revocation")
        self._notes.append(
            f"Run {run.shown.run} asked for the key before the revocation, and release "
            f"{release.number} was logged after it. That release counts as spent."
        )

    def _record(self, run: Run, in_flight: bool, record: Recorded) -> None:
        if "released" in run.kinds:  # no other answer can follow, which alone would need them
            run.plan = run.request = None
        uncounted = self._shard_sets.add(record.attempt) if record.attempt else []
        run.shown = replace(
            run.shown,
            outcome=record.outcome,
            reason=record.reason,
            level=record.level,
            site=record.site,
            site_kind=record.site_kind,
            metrics=record.metrics,
            unconfirmed_metrics=record.unconfirmed_metrics,
            cautions=record.cautions + uncounted,
        )
        fault = f"run {run.shown.run} got the key after the revocation"
        self._tally.require("revoked-datasets", not (in_flight and record.used_key), fault)

    def close(self) -> DatasetHistory:
        terms, count = self._terms, self._releases.count
        fault = f"{terms.name} had {count} releases, and its terms allow {terms.max_runs}"
        self._tally.require("release-limit", count <= (terms.max_runs or count), fault)
        for number, run in self._runs.items():
            self._tally.require(
                "unrecorded-releases",
                "recorded" in run.kinds or "released" not in run.kinds,
                f"run {number} got the key and has no record. It may still be open: get a new "
                "export later. If it stays so, its result is being withheld",
            )
        if not terms.data.files:
            self._notes.append(
                "It is empty, and stands for runs on public data. They held nothing out, and "
                "each has data of its own, so their scores need not be comparable."
            )
        if self._standing == "frozen":
            self._notes.append("It has not been resumed since, so it may have had more releases.")
        return DatasetHistory(
            name=terms.name,
            owner=next(key.name for key in self._examiner.trust.keys if key.public == self._owner),
            terms=self._digest,
            ciphertext=terms.ciphertext,
            public=not terms.data.files,
            offer=isinstance(terms, Offer),
            key_holder=terms.key_holder,
            max_runs=terms.max_runs,
            releases=count,
            standing=self._standing,
            notes=[*self._notes, *self._releases.close(), *self._sequences.close()],
            runs=[run.shown for run in self._runs.values()],
            shard_sets=self._shard_sets.close(),
        )
