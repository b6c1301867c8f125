"""Waits for the cosignatures that a home's own trust file requires of a bundle."""

import os
import time
from contextlib import suppress

from heldout import bundle
from heldout.errors import EvidenceError, InputError
from heldout.formats.record import Member
from heldout.verdict import ledger_proof
from heldout_app.home.home import Home
from heldout_app.progress import Reporter

_SECONDS = "120"


def patience() -> int:
    given = os.environ.get("HELDOUT_WITNESS_SECONDS") or _SECONDS
    if not (given.isascii() and given.isdecimal()):
        raise InputError("$HELDOUT_WITNESS_SECONDS is not a whole number of seconds. Correct it.")
    return int(given)


def awaited(home: Home, read: bundle.Bundle, number: int, seconds: int, report: Reporter) -> bool:
    """True if the bundle lacked cosignatures, and has them when it is fetched again."""
    trust = home.trust
    try:
        log = ledger_proof.proven(
            read.content[Member.CHECKPOINT], read.content[Member.PROOF], trust
        )
        covering, names = log.entries[-1].index + 1, log.witnesses
    except (LookupError, EvidenceError):
        return False  # the verifier says what is wrong with it
    if len(names) >= trust.witnesses:
        return False
    deadline = time.monotonic() + seconds
    while len(names) < trust.witnesses:
        count = f"{len(names)} of the {trust.witnesses} witnesses that trust.toml requires"
        if time.monotonic() >= deadline:
            raise EvidenceError(
                f"run {number} is recorded, but only {count} have cosigned it. Ask the others to "
                "run `heldout witness`, and the operator to list them. Then get the bundle with "
                f"`heldout wait {number}`; do not run the plan again."
            )
        report(f"run {number}: recorded; {count} have cosigned", None)
        time.sleep(1)
        with suppress(OSError):  # only the checkpoint is asked for: a bundle may be large
            signed = home.view.cosigned(covering)
            if ledger_proof.trusted_checkpoint(signed, trust).size >= covering:
                names = ledger_proof.witnesses(signed, trust)
    return True
