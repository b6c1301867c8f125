"""A run's state, as a pure function of its ledger events."""

from typing import Literal

from heldout.errors import InputError
from heldout.formats.base import Format, Positive
from heldout.formats.exchange import DATA_KEY, Exchange
from heldout.formats.ledger import Event, EventKind
from heldout.formats.record import Job, Stop

State = Literal["admitted", "queued", "starting", "awaiting-key", "running", "stopping", "recorded"]

# The first of these events that a run has gives its state.
_STATES: dict[EventKind, State] = {
    "recorded": "recorded",
    "stopping": "stopping",
    "denied": "stopping",
    "model-denied": "stopping",
    "released": "running",
    "requested": "awaiting-key",
    "model-released": "starting",
    "model-requested": "awaiting-key",
    "started": "starting",
    "submitted": "queued",
}


class Run(Format):
    number: Positive
    events: dict[EventKind, Event]  # in the ledger's order

    def __contains__(self, kind: EventKind) -> bool:
        return kind in self.events

    @property
    def state(self) -> State:
        return next((state for kind, state in _STATES.items() if kind in self), "admitted")

    @property
    def first(self) -> Event:
        """Its admission or refusal."""
        return next(iter(self.events.values()))

    @property
    def terms(self) -> str:
        return self.first.terms

    @property
    def offer(self) -> str | None:
        """The digest of the offer under which it was admitted, if its model is a provider's."""
        return self.events["model-admitted"].terms if "model-admitted" in self else None

    @property
    def got_a_key(self) -> bool:
        """Whether a secret may be on the node: the data, or an offered model."""
        return "released" in self or "model-released" in self

    def filed_under(self, exchange: Exchange) -> str:
        """The digest of the terms that guard one of its keys. Raises InputError."""
        if exchange is DATA_KEY:
            return self.terms
        if self.offer is None:
            raise InputError(f"run {self.number} has no offered model.")
        return self.offer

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
