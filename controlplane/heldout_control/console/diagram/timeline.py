"""A run's ledger events in words."""

from dataclasses import dataclass
from datetime import UTC, datetime

from heldout.formats.ledger import EventKind
from heldout.reasons import explain
from heldout_control.console.diagram.facts import Fact, event
from heldout_control.ledger.run_state import Run

_WORDS: dict[EventKind, str] = {
    "admitted": "The gate admitted the plan",
    "refused": "The gate refused the plan",
    "submitting": "The courier took the run",
    "submitted": "The scheduler queued the job",
    "started": "The job started",
    "requested": "The node asked for the key",
    "released": "The broker released the key",
    "denied": "The broker refused the key",
    "stopping": "The run was told to stop",
    "recorded": "The operator recorded the run",
    "lapsed": "A key release came after the end, and lapsed",
    "model-admitted": "The gate filed the run under the model's offer",
    "model-requested": "The node asked for the model's key",
    "model-released": "The provider's broker released the model's key",
    "model-denied": "The provider's broker refused the model's key",
    "model-recorded": "The record was filed under the model's offer",
    "model-lapsed": "A release of the model's key came after the end, and lapsed",
}


@dataclass(frozen=True)
class Step:
    """One ledger event in the timeline, with its time in UTC."""

    minute: str
    fact: Fact


def steps(run: Run) -> list[Step]:
    """List a run's events in words.

    Times are given only to the minute, because the model decides how long some steps take. For the
    same reason the record's time is rounded down, so it may lie before the event above it.
    """
    found, latest = [], 0
    for kind, logged in run.events.items():
        why = explain(logged.stop.reason, logged.stop.detail) if logged.stop else ""
        latest = max(latest, logged.time) if kind.endswith("recorded") else logged.time
        minute = datetime.fromtimestamp(latest, UTC).strftime("%Y-%m-%d %H:%M")
        found.append(Step(minute, Fact(kind, _WORDS.get(kind, kind), event(kind), why)))
    return found
