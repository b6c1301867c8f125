"""The two keys that a job may ask for, and the names under which each one's exchange is kept."""

from dataclasses import dataclass
from typing import cast

from heldout.formats.ledger import OF_OFFER, Event, EventKind
from heldout.formats.plan import DATA, MODEL, SealedName
from heldout.formats.record import Member


@dataclass(frozen=True)
class Exchange:
    """One key's request and answer. The ledger files each under the terms that guard the key."""

    input: SealedName
    owner: str  # the party whose secret the key opens
    terms: str  # this and the next three are members of a bundle
    request: str
    release: str
    denial: str
    answer: str  # the spool's message with the wrapped key
    prefix: str  # of its events' kinds

    @property
    def for_key(self) -> tuple[str, ...]:
        """The node's messages on which a broker decides."""
        return (*Member.OF_START, self.request)

    def event(self, kind: EventKind) -> EventKind:
        """This exchange's own name for a kind of event."""
        return cast(EventKind, self.prefix + kind)


DATA_KEY = Exchange(
    DATA,
    "evaluator",
    Member.TERMS,
    Member.REQUEST,
    Member.RELEASE,
    Member.DENIAL,
    "answer.json",
    "",
)
MODEL_KEY = Exchange(
    MODEL,
    "provider",
    Member.OFFER,
    Member.MODEL_REQUEST,
    Member.MODEL_RELEASE,
    Member.MODEL_DENIAL,
    "model-answer.json",
    OF_OFFER,
)
EXCHANGES = {exchange.input: exchange for exchange in (MODEL_KEY, DATA_KEY)}  # in a run's order


def exchange_of(event: Event) -> Exchange:
    """The exchange to which one of a run's events belongs."""
    return MODEL_KEY if event.kind.startswith(OF_OFFER) else DATA_KEY


def plain_kind(event: Event) -> EventKind:
    """An event's kind, whether it is filed under a dataset or under an offer."""
    return cast(EventKind, event.kind.removeprefix(OF_OFFER))
