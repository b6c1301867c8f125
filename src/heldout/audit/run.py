"""One run's events: their order, and the verdict on its record."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from heldout.audit.history import AuditedRun
from heldout.errors import EvidenceError
from heldout.formats.exchange import DATA_KEY, Exchange, plain_kind
from heldout.formats.ledger import Entry, EventKind
from heldout.formats.record import Member, Record
from heldout.formats.trust import Trust
from heldout.statements import Verifier
from heldout.verdict import cautions
from heldout.verdict.chain import need, require
from heldout.verdict.ledger_proof import Log
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import Findings, examine, first_failed

FIRST = ("admitted", "refused")
_ANSWERS = ("released", "denied", "lapsed")
_PROVEN = (*FIRST, "released", "recorded")


@dataclass(slots=True)
class Run:
    shown: AuditedRun
    plan: str | None  # this and the next two are digests
    request: str | None = None
    denial: str | None = None
    spent: int = 0  # the releases that had been declared spent when it asked for the key
    used_key: bool = False  # by the job's own statement
    kinds: list[EventKind] = field(default_factory=list)
    exchange: Exchange = DATA_KEY  # the key whose history is being audited
    _proven: list[Entry] = field(default_factory=list)

    @property
    def awaits_answer(self) -> bool:
        """Whether it has asked for the key, and the ledger holds no answer yet."""
        return "requested" in self.kinds and not any(kind in self.kinds for kind in _ANSWERS)

    def add(self, entry: Entry) -> None:
        """Raises EvidenceError for an event that is out of order."""
        kind, had = plain_kind(entry.event), self.kinds
        require(kind not in had, "is repeated")
        require(not (had and kind in FIRST), "follows the gate's decision")
        require(("recorded" in had) == (kind == "lapsed"), "is on the wrong side of the record")
        require("refused" not in had or kind == "recorded", "follows a refusal")
        if kind in _ANSWERS:
            require("requested" in had, "answers no request")
            require(not any(answer in had for answer in _ANSWERS), "follows another answer")
        had.append(kind)
        if kind in _PROVEN:
            self._proven.append(entry)

    def judge(
        self, documents: Mapping[str, bytes], trust: Trust, log: Log, verified: Verifier
    ) -> Findings:
        """Takes the outcome from the verifier, once `recorded` is added. Raises EvidenceError."""
        entries, self._proven = self._proven, []
        digests = dict(entries[-1].event.documents)
        # The ledger does not keep the sealed results. The verifier ties this digest to the job's.
        with suppress(EvidenceError, KeyError):
            record = verified(Record, documents[Member.RECORD], trust.keys_of("operator")).body
            digests.setdefault(Member.RESULTS, record.members[Member.RESULTS])
        log = replace(log, entries=entries)
        e = Findings(trust, documents, digests, verified=verified, log=log, audited=self.exchange)
        if failed := first_failed(examine(e, Demands())):
            raise EvidenceError(f"{failed.id}: {failed.detail}")
        same = digests.get(self.exchange.denial) == self.denial
        require(same, "it differs from the ledger on a denial")
        if "released" in self.kinds:  # no other answer can follow, which alone would need them
            self.plan = self.request = None
        found = need(e.record, "the record").body.summary
        if e.run:
            used = e.run.body.release if self.exchange is DATA_KEY else e.run.body.model_release
            self.used_key = used is not None
        self.shown = replace(
            self.shown,
            outcome=found.outcome,
            reason=found.reason,
            level=found.level,
            site=e.site.name if e.site else None,
            site_kind=e.site.kind if e.site else None,
            metrics=found.metrics,
            unconfirmed_metrics=cautions.unconfirmed_metrics(e, found),
            cautions=cautions.of(e, found, log),
        )
        return e
