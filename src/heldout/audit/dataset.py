"""Follows the events of one dataset or offer, in the ledger's order."""

from collections.abc import Mapping
from dataclasses import replace

from heldout import statements
from heldout.audit.checks import Tally
from heldout.audit.history import AuditedRun, DatasetHistory, Standing
from heldout.audit.numbering import Releases, Sequences
from heldout.audit.run import FIRST, Run
from heldout.audit.shard_sets import ShardSets
from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, exchange_of, plain_kind
from heldout.formats.ledger import RESUMPTION, Entry
from heldout.formats.node import Release
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Resumption
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.statements import S, Signed, Verifier
from heldout.verdict import programs
from heldout.verdict.cautions import LATE_RELEASE
from heldout.verdict.chain import require
from heldout.verdict.clocks import SKEW_SECONDS
from heldout.verdict.ledger_proof import Log
from heldout.verdict.missing_keys import signed_by

_OF_NO_RUN = ("registered", "revoked", "restored", "resumed")
_Names = tuple[str, str | None, str, str, str | None]


class Dataset:
    def __init__(
        self, first: Entry, terms: bytes, trust: Trust, log: Log, tally: Tally, verified: Verifier
    ) -> None:
        """Raises EvidenceError unless `first` registers trusted terms."""
        self._trust, self._log, self._tally, self._verified = trust, log, tally, verified
        require((first.event.kind, first.event.run) == ("registered", None), "it is not registered")
        kind = statements.kind_of_terms(terms)
        self._exchange = MODEL_KEY if kind is Offer else DATA_KEY
        signed = self._signed(kind, terms, trust.keys_of(statements.owners_role(kind)), first)
        require(signed.digest == first.event.terms, "it is registered with other terms")
        self._terms, self._digest, self._owner = signed.body, signed.digest, signed.signer
        self._signers = [k for k in trust.keys_of("evaluator") if k.id in signed.body.signers]
        self._brokers = trust.brokers(signed.body.broker)
        self._releases = Releases(signed.body.name, tally)
        self._sequences = Sequences(signed.body.name, tally)
        self._standing: Standing = "open"
        self._revoked_at = 0
        self._in_flight: set[int] = set()  # the runs that awaited an answer at the revocation
        self._runs: dict[int, Run] = {}
        self._shard_sets = ShardSets()
        self._notes: list[str] = []
        self._names: dict[_Names, _Names] = {}  # one copy for all the runs that share them

    def _signed(self, kind: type[S], data: bytes, keys: list[PublicKey], at: Entry) -> Signed[S]:
        role = (
            "broker" if kind is Release else "evaluator" if kind is Plan else self._exchange.owner
        )
        among = self._terms.signers if kind is Plan else None
        signed = signed_by(role, kind, data, keys, self._trust, self._verified, among)
        unrevoked = self._trust.counts(signed.signer.id, self._log.tree.origin, at.index)
        require(unrevoked, f"it is signed by {signed.signer.id}, which had been revoked")
        return signed

    def add(self, entry: Entry, documents: Mapping[str, bytes]) -> None:
        kind, number = plain_kind(entry.event), entry.event.run
        what = f"event {entry.index} ({kind}, of {f'run {number}' if number else self._terms.name})"
        if kind in ("admitted", "released", "lapsed", "resumed"):
            awaited = kind in ("released", "lapsed") and number in self._in_flight
            allowed = self._standing != "revoked" or awaited
            self._tally.require("revoked-datasets", allowed, f"{what} follows the revocation")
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
        self._notes.append(f"At event {entry.index} {note}.")

    def _resume(self, entry: Entry, data: bytes) -> int:
        try:
            said = self._signed(Resumption, data, [self._owner], entry).body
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
            self._runs[number] = Run(
                shown, entry.event.documents.get(Member.PLAN), exchange=self._exchange
            )
        self._runs[number].add(entry)
        return self._runs[number]

    def _step(self, run: Run, entry: Entry, documents: Mapping[str, bytes]) -> None:
        kind, named, exchange = plain_kind(entry.event), entry.event.documents, self._exchange
        try:
            if kind in FIRST:
                self._plan(run, entry, documents.get(Member.PLAN, b""))
            elif kind == "requested":
                run.request, run.spent = named.get(exchange.request), self._releases.resumed
            elif kind == "denied":
                run.denial = named.get(exchange.denial)
            elif kind in ("released", "lapsed"):
                self._release(run, entry, documents.get(exchange.release, b""))
            elif kind == "recorded":
                checked = run.judge(documents, self._trust, self._log, self._verified)
                if uncounted := self._shard_sets.add(checked):
                    run.shown = replace(run.shown, cautions=[*run.shown.cautions, *uncounted])
                too_late = run.used_key and run.shown.run in self._in_flight
                fault = f"run {run.shown.run} got the key after the revocation"
                self._tally.require("revoked-datasets", not too_late, fault)
        except EvidenceError as error:
            if kind != "refused":  # the gate may have refused the plan for its very signature
                check = {"admitted": "plans", "recorded": "records"}.get(kind, "release-signatures")
                self._tally.fail(check, f"run {run.shown.run}: {error}")

    def _plan(self, run: Run, entry: Entry, data: bytes) -> None:
        signed = self._signed(Plan, data, self._signers, entry)
        plan, admitted = signed.body, entry.event.kind == "admitted"
        named = {sealed.name: sealed.terms for sealed in plan.sealed}
        require(named.get(self._exchange.input) == self._digest, "the plan names other terms")
        if self._exchange is DATA_KEY:  # an evaluator numbers their plans for each dataset
            self._sequences.add(signed.signer.id, plan.sequence, run.shown.run, admitted=admitted)
        model = plan.model.image.digest if plan.model else None
        said = (
            plan.name,
            model,
            plan.harness.image.digest,
            plan.relay.image.digest,
            plan.tested.label,
        )
        name, model, harness, relay, label = self._names.setdefault(said, said)
        run.shown = replace(
            run.shown,
            name=name,
            sequence=plan.sequence,
            model=model,
            harness=harness,
            relay=relay,
            label=label,
            builtin_relay=programs.is_builtin(plan, plan.relay),
        )

    def _release(self, run: Run, entry: Entry, data: bytes) -> None:
        release = self._signed(Release, data, self._brokers, entry).body
        ours = (self._digest, run.plan, run.request)
        require((release.terms, release.plan, release.request) == ours, "it is another run's")
        self._releases.add(release.number, run.shown.run, run.spent)
        run.shown = replace(run.shown, release=release.number)
        if run.shown.run in self._in_flight:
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
            owner=next(key.name for key in self._trust.keys if key.public == self._owner),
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
