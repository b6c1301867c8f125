"""Changes of trust that must agree with a home's ledger: revoking as of now, and rotating.

A rotation takes effect in one step, when trust.toml is replaced. The new key is on disk before
that, under another name, and `Home.signing_key` signs with whichever key the file then lists.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from heldout import files
from heldout.crypto.keys import PrivateKey
from heldout.errors import EvidenceError, InputError
from heldout.formats.trust import KeyRole, Revocation, TrustedKey
from heldout.verdict.ledger_proof import trusted_checkpoint
from heldout_app.evaluator import dataset_checks
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.trust import trust_file, trusted_keys


@contextmanager
def present(home: Home) -> Iterator[dict[str, int]]:
    """Yield the ledger's present size, by its origin.

    A home's own ledger and broker stand still until the block ends.
    """
    dataset_checks.follow(home)
    if home.joined:
        tree = trusted_checkpoint(home.broker.checkpoint() or home.view.cosigned(0), home.trust)
        yield {tree.origin: tree.size}
        return
    plane, stuck = home.plane, set()
    while True:
        # An answer that is signed but not yet logged would be too late once its key is revoked.
        for statement in plane.broker.undelivered():
            try:
                plane.broker.deliver(plane.keys, statement)
            except EvidenceError:
                stuck.add(statement)
        with plane.broker.paused(), plane.ledger.db.transaction():
            if stuck.issuperset(plane.broker.undelivered()):
                yield {home.settings.origin: plane.ledger.size()}
                return


def _check_no_denial_is_open(home: Home) -> None:
    """A bundle places a denial where its record is, so both must come before the revocation."""
    for run in home.plane.runs.open():
        if "denied" in run and home.broker.answers_for(home.plane.keys.case(run).broker):
            raise InputError(
                f"nothing was rotated: run {run.number} was denied its key, and has no record yet. "
                "Let the courier end it, and rotate again."
            )


def rotate(home: Home, role: KeyRole) -> list[trust_file.Entry]:
    """Replace one of the home's keys, revoke the old one, and return what others must add.

    A rotation that was cut off is finished instead.
    """
    if home.joined:
        raise InputError(
            "only the operator's home rotates keys. An evaluator's credential is tied to their "
            "broker key: to change it, join from a new home under a new name, and seal again."
        )
    folder = home.path / "keys"
    with locked(folder):
        old = home.key(role).public
        if not (waiting := folder / f"{role}{creation.NEXT}.key").exists():
            files.write(waiting, PrivateKey.generate().pem(), 0o600)
        new = home.key(role + creation.NEXT).public
        with present(home) as size, trust_file.editing(home.path / "trust.toml") as draft:
            if not (entry := trusted_keys.holder(draft.trust, new.id)):
                if role == "broker" and draft.trust.counts(old.id):
                    _check_no_denial_is_open(home)
                entry = TrustedKey(
                    role=role,
                    name=getattr(trusted_keys.holder(draft.trust, old.id), "name", role),
                    key=new.text,
                    replaces=trusted_keys.lineage(draft.trust, [old.id])
                    if role == "broker"
                    else [],
                )
                draft.add(entry, Revocation(key=old.id, kept=size))
        files.write(folder / f"{role}.pub", new.pem())
        waiting.replace(folder / f"{role}.key")
        files.sync_folder(folder)
    return [entry, Revocation(key=old.id, kept=trusted_keys.kept(draft.trust, old.id) or {})]
