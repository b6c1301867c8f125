"""One run's events, and their order."""

from dataclasses import dataclass, field

from heldout.audit.history import AuditedRun
from heldout.formats.exchange import plain_kind
from heldout.formats.ledger import Entry, EventKind
from heldout.verdict.chain import require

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
    kinds: list[EventKind] = field(default_factory=list)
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

    def take_proven(self) -> list[Entry]:
        """The entries that the run's bundle would prove. They are needed once, for its record."""
        entries, self._proven = self._proven, []
        return entries
