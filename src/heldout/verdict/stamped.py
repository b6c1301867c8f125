"""Checks a bundle's time stamps: by when its record was in the ledger, and on whose word."""

from base64 import b64decode
from dataclasses import dataclass

from heldout.errors import EvidenceError
from heldout.formats.record import Member
from heldout.verdict import ledger_proof
from heldout.verdict.chain import Evidence, about, need, require
from heldout.verdict.clocks import utc


@dataclass(frozen=True, order=True)
class Stamp:
    time: int  # Unix time
    authority: str  # by the trust file's name for it

    def __str__(self) -> str:
        return f"recorded no later than {utc(self.time)} UTC, on the word of {self.authority}"


def stamps(e: Evidence, log: ledger_proof.Log) -> list[Stamp]:
    """Those by trusted authorities, earliest first. Raises EvidenceError."""
    if e.digests.keys().isdisjoint(Member.OF_STAMPS):
        return []
    from heldout.crypto import time_stamps  # slow to load

    checkpoint = need(e.content.get(Member.STAMPED_CHECKPOINT), "the stamped checkpoint")
    proof = need(e.content.get(Member.STAMPED_PROOF), "the stamped checkpoint's proof")
    stamped = ledger_proof.proven(checkpoint, proof, e.trust)
    same = (stamped.tree.origin, stamped.entries) == (log.tree.origin, log.entries)
    require(same, "the stamped checkpoint does not cover this run's events")
    roots: dict[str, list[bytes]] = {}
    for authority in e.trust.time_authorities:
        roots.setdefault(authority.name, []).append(b64decode(authority.certificate))
    found: dict[str, int] = {}
    for member in (name for name in Member.STAMPS if name in e.content):
        for name, certificates in (roots or {"": []}).items():
            try:
                time = time_stamps.time_of(e.content[member], checkpoint, certificates)
            except EvidenceError as error:
                raise about(member, error) from None
            if time is not None:
                found[name] = min(time, found.get(name, time))
    return sorted(Stamp(time, name) for name, time in found.items())
