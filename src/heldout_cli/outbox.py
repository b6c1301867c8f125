"""Signs plans, and keeps each until the control plane has numbered it.

A plan that was signed is sent again as it is, so a lost reply makes no second run, and no gap in
the sequence numbers.
"""

import secrets

from heldout import files, statements
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout_cli.home import Home
from heldout_cli.locking import locked
from heldout_cli.progress import warn


def admit(home: Home, plan: Plan) -> int:
    """Give the plan its nonce and sequence number, sign it, and return its run's number."""
    kept = home.folder("outbox") / f"{plan.terms}.json"

    def sign(sequence: int) -> None:
        fresh = plan.model_copy(update={"nonce": secrets.token_hex(16), "sequence": sequence})
        files.write(kept, statements.sign(home.key("evaluator"), fresh), 0o600)

    def send() -> int:
        envelope = kept.read_bytes()
        try:
            number = home.desk.admit(envelope)
        except OSError as error:
            raise InputError(
                f"the plan may or may not have arrived: {error}\n"
                "Submit it again: that will not make a second run."
            ) from None
        except InputError as error:
            raise InputError(
                f"{error}\nThe signed plan goes again with this dataset's next one. To give it "
                f"up, remove {kept}; `heldout resume` then declares the gap to auditors."
            ) from None
        files.write(home.folder("runs") / str(number), sha256(envelope).encode())
        kept.unlink()
        files.sync_folder(kept.parent)
        return number

    with locked(kept.parent):
        earlier = statements.unverified(Plan, kept.read_bytes()) if kept.exists() else None
        # One that the counter does not cover was never sent.
        if earlier and earlier.sequence <= home.count("sequences", plan.terms):
            number = send()
            if earlier.model_copy(update={"nonce": plan.nonce, "sequence": plan.sequence}) == plan:
                return number
            warn(
                f"an earlier submit of '{printable(earlier.name)}' was cut off, and is run "
                f"{number}. If you no longer want it, run `heldout cancel {number}`."
            )
        home.next_sequence(plan.terms, sign)
        return send()


def plan_of(home: Home, number: int) -> str | None:
    """The digest of the plan that this home submitted as that run."""
    note = home.path / "runs" / str(number)
    return note.read_text() if note.exists() else None
