"""One piece of a run's evidence, decoded as text."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from heldout.crypto import dsse
from heldout.encoding import read_json
from heldout.errors import EvidenceError
from heldout.formats.ledger import Entry
from heldout.formats.record import Member
from heldout_control.console.diagram.facts import ASSURANCES, Assurance
from heldout_control.console.diagram.known import Held, Known
from heldout_control.interface import NotFound, Report

_SIGNED = (
    Member.TERMS,
    Member.PLAN,
    Member.CERTIFICATE,
    Member.PROLOG,
    Member.REQUEST,
    Member.RELEASE,
    Member.DENIAL,
    *Member.OF_OFFER,
    Member.RUN,
    Member.RECEIPT,
    Member.RECORD,
    Member.CHECKPOINT,
)
# How each member is verified. Any other, such as the scheduler's, is on the operator's word.
_GROUNDS = {
    **dict.fromkeys(_SIGNED, ASSURANCES["verified"]),
    **dict.fromkeys((Member.POLICY, Member.RESULTS, Member.START_LOG), "matches a signed digest"),
    Member.PROOF: "matches the signed checkpoint",
}


@dataclass(frozen=True)
class Exhibit:
    """What a page shows of one member, event or report."""

    title: str
    assurance: Assurance
    about: dict[str, str]
    text: str
    fault: str | None = None
    members: tuple[str, ...] = ()
    ground: str | None = None  # how it was verified


def of_member(k: Known, held: Held, name: str) -> Exhibit:
    """Decode one member of a run, and say whether it verified. Raises NotFound."""
    if name not in held.digests:
        raise NotFound(f"run {k.run.number} has no such member. Its page lists those that it has.")
    about, data = {"SHA-256": held.digests[name]}, held.content.get(name)
    text = "Sealed to the evaluator, who reads it with “heldout open”."
    if name == Member.START_LOG and Member.OFFER in held.digests:
        text = "Sealed to the provider, who reads it with “heldout logs”."
    elif data is not None:
        text = _lines(data)
        if name.endswith(".json"):
            with suppress(EvidenceError):
                text = _json(read_json(data))
                payload, key, _ = dsse.split(data)
                text = _json(read_json(payload))
                about["Key that it names"] = _lines(key.encode(errors="replace"))
    fault = k.member_faults.get(name)
    if fault:
        return Exhibit(name, "unknown", about, text, fault)
    # The verifier does not vouch for a plan that was refused.
    ground = None if name == Member.PLAN and "refused" in k.run else _GROUNDS.get(name)
    return Exhibit(name, "verified" if ground else "logged", about, text, ground=ground)


def of_event(entries: list[Entry], kind: str) -> Exhibit:
    """Show a run's ledger event of this kind. Raises NotFound."""
    entry = next((entry for entry in entries if entry.event.kind == kind), None)
    if not entry:
        raise NotFound("the run has no such event. Its timeline lists those that it has.")
    about = {"Place in the ledger": str(entry.index), "Leaf": entry.leaf().hex()}
    text = _json(entry.event.model_dump())
    members = () if kind.endswith("lapsed") else tuple(entry.event.documents)  # in no bundle
    return Exhibit(f"Ledger event: {kind}", "logged", about, text, members=members)


def of_report(report: Report | None) -> Exhibit:
    """Show the courier's latest report, or say that there is none."""
    title, about = "The courier's report", {"Kept": "Only the latest, until the run is recorded"}
    if not report:
        return Exhibit(title, "unknown", about, "There is none now.")
    return Exhibit(title, "reported", about, _json(report.model_dump()))


def _json(value: Any) -> str:
    return _lines(json.dumps(value, indent=2, ensure_ascii=False).encode(errors="replace"))


def _lines(data: bytes) -> str:
    """Characters that would hide or reorder text are shown as their escapes."""
    text = data.decode(errors="backslashreplace")
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
