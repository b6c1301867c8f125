"""Signs plans, and keeps each until the control plane has numbered it.

A plan that was signed is sent again as it is, so a lost reply makes no second run, and no gap in
the sequence numbers. One that the control plane will not take is given up, with no gap either.
"""

import secrets
from contextlib import suppress
from pathlib import Path

from heldout import files, statements
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.encoding import canonical, sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.formats.plan import Harness, Limits, Metric, Plan, Relay, Resources
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.progress import warn

_LAST_SEQUENCE = 2**53 - 1


class _Refused(InputError):
    """The control plane answered, and gave the plan no number."""


def check_signable(plan: Plan) -> None:
    """Raises InputError unless gate, node and auditor could read the plan once it is signed."""
    longest = plan.model_copy(update={"sequence": _LAST_SEQUENCE})
    envelope = statements.sign(PrivateKey.generate(), longest)
    if len(envelope) > dsse.MAX_ENVELOPE_BYTES:
        tables = plan.model_dump(exclude={"containers"})
        tables |= {part.name: part.model_dump() for part in plan.containers}
        sizes = {name: len(canonical(value)) for name, value in tables.items()}
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"the plan is too large: signed, it would have {len(envelope)} bytes, and the limit is "
            f"{dsse.MAX_ENVELOPE_BYTES}. Its largest part is [{largest}]. "
            "Shorten that, or move what is long into the image or an input. Nothing was spent."
        )
    try:
        statements.unverified(Plan, envelope)
    except EvidenceError as error:
        raise InputError(
            f"the plan could not be read once it is signed: {error}. Correct that. "
            "Nothing was spent."
        ) from None


def admit(home: Home, plan: Plan) -> int:
    """Give the plan its nonce and sequence number, sign it, and return its run's number."""
    check_signable(plan)
    kept = home.folder("outbox") / f"{plan.terms}.json"

    def keep(sequence: int) -> None:
        files.write(kept, _signed(home, plan, sequence), 0o600)

    with locked(kept.parent):
        if kept.exists() and (number := _finish_earlier(home, plan, kept)):
            return number
        home.next_sequence(plan.terms, keep)
        return _send(home, kept.read_bytes(), kept)


def _signed(home: Home, plan: Plan, sequence: int) -> bytes:
    fresh = plan.model_copy(update={"nonce": secrets.token_hex(16), "sequence": sequence})
    return statements.sign(home.key("evaluator"), fresh)


def _send(home: Home, envelope: bytes, kept: Path) -> int:
    """Have a plan numbered, and then let go of the one that is kept."""
    try:
        number = home.view.admit(envelope)
    except OSError as error:
        raise InputError(
            f"the plan may or may not have arrived: {error}\n"
            "Submit it again: that will not make a second run."
        ) from None
    except (InputError, EvidenceError) as error:
        raise _Refused(
            f"the control plane did not take the plan: {error}\nMend that and submit it again, or "
            "submit another plan. This one then goes first, and is given up if it is still refused."
        ) from None
    files.write(home.folder("runs") / str(number), sha256(envelope).encode())
    kept.unlink()
    files.sync_folder(kept.parent)
    return number


def _finish_earlier(home: Home, plan: Plan, kept: Path) -> int | None:
    """Send the kept plan, or give it up. Returns its run's number if it is `plan` itself."""
    envelope, counted = kept.read_bytes(), home.count("sequences", plan.terms)
    earlier, number = None, None
    with suppress(EvidenceError):
        earlier = statements.unverified(Plan, envelope)
    if not counted or (earlier and earlier.sequence > counted):
        return None  # one that the counter does not cover was never sent
    if earlier:
        if earlier.model_copy(update={"nonce": plan.nonce, "sequence": plan.sequence}) == plan:
            return _send(home, envelope, kept)
        with suppress(_Refused):
            number = _send(home, envelope, kept)
        if number:
            warn(
                f"an earlier submit of '{printable(earlier.name)}' was cut off, and is run "
                f"{number}. If you no longer want it, run `heldout cancel {number}`."
            )
            return None
    # If the control plane takes no plan at all, this fails too, and the earlier one stays.
    number = _send(
        home, _signed(home, _stand_in(plan), earlier.sequence if earlier else counted), kept
    )
    home.broker.withdraw(sha256(envelope))
    why = "the control plane refuses it" if earlier else "it is too large to read, or damaged"
    warn(
        f"an earlier plan on this dataset was given up, because {why}. The ledger shows that as "
        f"the refused run {number}, so that auditors find no gap."
    )
    return None


def _stand_in(plan: Plan) -> Plan:
    """A small plan on the same dataset, which the gate logs and refuses, as it names no real site.

    To use the sequence number again for a real run would hide that a plan had been signed.
    """
    return Plan(
        **plan.model_dump(include={"nonce", "sequence", "sealed", "recipient"}),
        version=plan.version,
        name="given up",
        site=f"given-up-{secrets.token_hex(4)}",
        containers=[
            Relay(name="relay", role="relay", image=plan.relay.image),
            Harness(name="harness", role="harness", image=plan.relay.image, network="none"),
        ],
        metrics={"none": Metric(min=0, max=0)},
        limits=Limits(),
        resources=Resources(),
    )


def plan_of(home: Home, number: int) -> str | None:
    """The digest of the plan that this home submitted as that run."""
    note = home.path / "runs" / str(number)
    return note.read_text() if note.exists() else None


def submitted(home: Home) -> list[int]:
    """The numbers of the runs that this home has submitted, in order."""
    return sorted(int(note.name) for note in (home.path / "runs").glob("[0-9]*"))
