"""The costly steps of an audit: opening a signed statement, and verifying a record.

No step depends on the result of another, and what it takes and returns can be pickled. So the
steps can be taken in any order, and in other processes.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from heldout.audit.shard_sets import Attempt
from heldout.audit.signatures import Remembering
from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError
from heldout.formats.base import Level, Outcome, SiteKind
from heldout.formats.exchange import DATA_KEY, exchange_of
from heldout.formats.ledger import Entry
from heldout.formats.node import Release
from heldout.formats.plan import Plan, SealedName
from heldout.formats.record import Member, Record
from heldout.formats.trust import Trust
from heldout.statements import S, Signed
from heldout.verdict import cautions, programs
from heldout.verdict.chain import need, require
from heldout.verdict.ledger_proof import Log
from heldout.verdict.missing_keys import signed_by
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import Findings, examine, first_failed

# A plan's name, the images of its model, harness and relay, and the label of what it tests.
Names = tuple[str, str | None, str, str, str | None]


@dataclass(frozen=True, slots=True)
class Planned:
    """What an audit uses of a plan whose signature has verified."""

    signer: str
    sequence: int
    names: Names
    builtin_relay: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class Recorded:
    """What an audit uses of a record that has passed every check."""

    outcome: Outcome
    reason: str | None
    level: Level | None
    site: str | None
    site_kind: SiteKind | None
    metrics: dict[str, float]
    unconfirmed_metrics: dict[str, float]
    cautions: list[cautions.Caution]
    used_key: bool  # by the job's own statement
    attempt: Attempt | None


class Examiner:
    """Each method raises EvidenceError for what does not verify."""

    def __init__(self, trust: Trust, log: Log) -> None:
        self.trust, self._log, self._verified = trust, log, Remembering()

    def signed(
        self,
        role: str,
        kind: type[S],
        data: bytes,
        keys: list[PublicKey],
        index: int,
        among: Collection[str] | None = None,
    ) -> Signed[S]:
        """Open a statement of the event at `index`, where its signer must not be revoked."""
        signed = signed_by(role, kind, data, keys, self.trust, self._verified, among)
        unrevoked = self.trust.counts(signed.signer.id, self._log.tree.origin, index)
        require(unrevoked, f"it is signed by {signed.signer.id}, which had been revoked")
        return signed

    def plan(
        self, *, data: bytes, index: int, signers: Collection[str], sealed: SealedName, terms: str
    ) -> Planned:
        """Open a plan, which must have these `terms` for its input named `sealed`."""
        keys = [key for key in self.trust.keys_of("evaluator") if key.id in signers]
        signed = self.signed("evaluator", Plan, data, keys, index, signers)
        plan = signed.body
        named = {each.name: each.terms for each in plan.sealed}
        require(named.get(sealed) == terms, "the plan names other terms")
        model = plan.model.image.digest if plan.model else None
        harness, relay = plan.harness.image.digest, plan.relay.image.digest
        names = plan.name, model, harness, relay, plan.tested.label
        builtin = programs.is_builtin(plan, plan.relay)
        return Planned(signed.signer.id, plan.sequence, names, builtin)

    def release(self, *, data: bytes, index: int, broker: str) -> Release:
        """Open a release, which the broker with that key id or its successor must have signed."""
        return self.signed("broker", Release, data, self.trust.brokers(broker), index).body

    def record(
        self, *, entries: list[Entry], documents: Mapping[str, bytes], denial: str | None
    ) -> Recorded:
        """Verify the record in the last of a run's entries. `denial` is the ledger's, by digest."""
        trust, verified, event = self.trust, self._verified, entries[-1].event
        digests, exchange = dict(event.documents), exchange_of(event)
        # The ledger does not keep the sealed results. The verifier ties this digest to the job's.
        with suppress(EvidenceError, KeyError):
            record = verified(Record, documents[Member.RECORD], trust.keys_of("operator")).body
            digests.setdefault(Member.RESULTS, record.members[Member.RESULTS])
        log = replace(self._log, entries=entries)
        e = Findings(trust, documents, digests, verified=verified, log=log, audited=exchange)
        if failed := first_failed(examine(e, Demands())):
            raise EvidenceError(f"{failed.id}: {failed.detail}")
        require(digests.get(exchange.denial) == denial, "it differs from the ledger on a denial")
        found, used = need(e.record, "the record").body.summary, None
        if e.run:
            used = e.run.body.release if exchange is DATA_KEY else e.run.body.model_release
        return Recorded(
            outcome=found.outcome,
            reason=found.reason,
            level=found.level,
            site=e.site.name if e.site else None,
            site_kind=e.site.kind if e.site else None,
            metrics=found.metrics,
            unconfirmed_metrics=cautions.unconfirmed_metrics(e, found),
            cautions=cautions.of(e, found, log),
            used_key=used is not None,
            attempt=Attempt.of(e),
        )
