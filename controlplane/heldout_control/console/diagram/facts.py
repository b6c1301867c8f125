"""What a diagram is made of. Everything in it says how it is known, and where to look."""

from dataclasses import dataclass
from typing import Literal

from heldout.formats.ledger import EventKind

Assurance = Literal["verified", "logged", "reported", "planned", "unknown"]
PartState = Literal[
    "moving", "ready", "starting", "pending", "failing", "completed", "torn down", "not running"
]
LinkState = Literal[
    "traffic", "connected", "not yet connected", "broken", "closed", "no run", "blocked", "open"
]
Tone = Literal["plain", "good", "warn", "bad"]

ASSURANCES: dict[Assurance, str] = {
    "verified": "a signature was checked",
    "logged": "on the operator's word",
    "reported": "unsigned",
    "planned": "not observed",
    "unknown": "no evidence",
}
PART_STATES: dict[PartState, str] = {
    "moving": "at work",
    "ready": "up, and waiting for work",
    "starting": "being set up",
    "pending": "its turn has not come",
    "failing": "it failed, refused or is being stopped",
    "completed": "it did its part",
    "torn down": "it was stopped at the end",
    "not running": "not seen to run",
}
# What each part that is no container is for, and what it can reach, by its id on the page.
PURPOSES = {
    "control-gate": "Admits plans that meet the terms.",
    "control-ledger": "Logs each step. Holds no data.",
    "control-broker": "Holds the key, and checks the node first.",
    "control-courier": "Carries files that it cannot open.",
    "control-controller": "Gives the job a whole node.",
    "control-scheduler": "Stands in for Slurm.",
    "wipe": "Ends the job's processes, and erases its files.",
}
LINK_STATES: dict[LinkState, str] = {
    "traffic": "calls have passed",
    "connected": "in place",
    "not yet connected": "its turn has not come",
    "broken": "an end failed",
    "closed": "it has ended",
    "no run": "never used",
    "blocked": "a way out, shown to be shut",
    "open": "a way out that is not shut",
}


@dataclass(frozen=True)
class Basis:
    """How something in the diagram is known, and which evidence shows it."""

    assurance: Assurance
    evidence: str | None = None  # a path below the run's page


UNKNOWN = Basis("unknown")
REPORTED = Basis("reported", "report")


def member(name: str, assurance: Assurance = "verified") -> Basis:
    """Return the basis of something that one of the run's members shows."""
    return Basis(assurance, f"members/{name}")


def event(kind: EventKind) -> Basis:
    """Return the basis of something that a ledger event shows."""
    return Basis("logged", f"events/{kind}")


@dataclass(frozen=True)
class Fact:
    """A labelled value in the diagram."""

    label: str
    value: str = "unknown"
    basis: Basis = UNKNOWN
    note: str = ""
    tone: Tone = "plain"
    digest: bool = False


@dataclass(frozen=True)
class Part:
    """A box in the diagram: a container, or a part of the control plane."""

    name: str
    state: PartState | None = None  # None if it is not known
    basis: Basis = UNKNOWN
    note: str = ""
    facts: tuple[Fact, ...] = ()
    purpose: str = ""  # of a container: what it is for, and what it can reach


@dataclass(frozen=True)
class Link:
    """A line in the diagram: a connection between parts, or a way out of the namespace."""

    name: str
    state: LinkState | None = None
    basis: Basis = UNKNOWN
    note: str = ""
    facts: tuple[Fact, ...] = ()
