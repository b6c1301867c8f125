"""A run's state, as a pure function of its ledger events."""

from dataclasses import dataclass

from heldout.formats.ledger import Event, EventKind
from heldout.formats.record import Job, Stop


@dataclass(frozen=True)
class Run:
    number: int
    events: dict[EventKind, Event]  # in the ledger's order

    def __contains__(self, kind: EventKind) -> bool:
        return kind in self.events

    @property
    def terms(self) -> str:
        return next(iter(self.events.values())).terms

    @property
    def documents(self) -> dict[str, str]:
        return {name: d for event in self.events.values() for name, d in event.documents.items()}

    @property
    def job(self) -> Job | None:
        """The scheduler's latest logged word."""
        return next((e.job for e in reversed(self.events.values()) if e.job), None)

    @property
    def stop(self) -> Stop | None:
        return next((e.stop for e in self.events.values() if e.stop), None)
