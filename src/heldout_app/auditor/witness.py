"""A witness: it cosigns a ledger's checkpoint only if that extends the last one that it signed."""

import time
from contextlib import suppress

from heldout import files
from heldout.config import config_files
from heldout.crypto import merkle, signed_note
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.trust import TrustedKey
from heldout.verdict.ledger_proof import trusted_checkpoint
from heldout_app.home import creation
from heldout_app.home.home import Home, connect
from heldout_app.locking import locked
from heldout_control.client.remote import RemoteWitness

_MOST_STEPS = 32  # in one round, however fast the others sign


class Inconsistent(EvidenceError):
    """The ledger signed a checkpoint that does not extend the one that this witness remembers."""


class Witness:
    """Cosigns one ledger's checkpoints from an auditor's home, and remembers the last of them."""

    def __init__(self, home: Home) -> None:
        if not home.settings.url:
            raise InputError(
                "a witness is another party than the operator. Run it in a home made by "
                "`heldout join` with an auditor's code."
            )
        credential = config_files.load(
            creation.Credential, home.path / creation.CREDENTIAL, "credential"
        )
        if credential.role != "auditor":
            raise InputError(
                f"this home joined as {credential.role}. Ask the operator for an auditor's code, "
                "and join with it from a new home."
            )
        self._home, self._folder = home, home.folder("witness")
        self._memory = self._folder / "checkpoint"
        self._plane = RemoteWitness(connect(home.path, home.settings.url))
        with locked(self._folder):
            if not (home.path / "keys/witness.key").exists():
                # Before the key, so that a key with no memory means that the memory was lost.
                self._memory.touch()
                files.sync_folder(self._folder)
            self._key = creation.own_key(home.path, "witness")
        self.entry = TrustedKey(role="witness", name=credential.name, key=self._key.public.text)

    def round(self) -> tuple[signed_note.Checkpoint, bool]:
        """Catch up with the ledger, and return its checkpoint and whether anything was cosigned.

        Raises Inconsistent if the ledger does not extend the remembered checkpoint.
        """
        signed_any = False
        with locked(self._folder):
            for _ in range(_MOST_STEPS):
                remembered, old = self._recall()
                offer = self._plane.offer(old.size)
                new = self._opened(offer.checkpoint)
                path = [bytes.fromhex(node) for node in offer.path]
                if not merkle.verify_consistency(old.size, old.root, new.size, new.root, path):
                    raise self._inconsistent(remembered, old, offer.checkpoint, new)
                if new != old:
                    files.write(self._memory, offer.checkpoint)  # on disk before it is signed
                name = self.entry.name
                if not signed_note.is_cosigned(offer.checkpoint, name, self._key.public):
                    line = signed_note.cosignature(
                        offer.checkpoint, name, self._key, int(time.time())
                    )
                    self._plane.cosign(new.size, line)
                    signed_any = True
                if not offer.more:
                    break
        return new, signed_any

    def _opened(self, signed: bytes) -> signed_note.Checkpoint:
        tree = trusted_checkpoint(signed, self._home.trust)
        if tree.origin != self._home.settings.origin:
            raise EvidenceError(f"the checkpoint is of another ledger, {tree.origin}")
        return tree

    def _recall(self) -> tuple[bytes, signed_note.Checkpoint]:
        try:
            if signed := self._memory.read_bytes():
                return signed, self._opened(signed)
        except (FileNotFoundError, EvidenceError) as error:
            raise InputError(
                f"cannot read the last checkpoint in {self._memory} ({error}). Without it this key "
                "could cosign a fork. Put it back, or witness from a new home, with a new key."
            ) from None
        return b"", signed_note.Checkpoint(self._home.settings.origin, 0, merkle.EMPTY_ROOT)

    def _inconsistent(
        self,
        remembered: bytes,
        old: signed_note.Checkpoint,
        shown: bytes,
        new: signed_note.Checkpoint,
    ) -> EvidenceError:
        if not remembered:
            return EvidenceError("the consistency proof from an empty ledger is wrong")
        kept = [self._keep(remembered, old), self._keep(shown, new)]
        if new.size > old.size:
            # A failed proof is unsigned. Two signed roots for one size convince anybody.
            with suppress(OSError, InputError, EvidenceError):
                rival = self._opened(shown := self._plane.checkpoint(old.size))
                if rival.size == old.size and rival != old:
                    kept[1], new = self._keep(shown, rival), rival
        if new.size == old.size and new != old:
            found = (
                f"FORK, proven: the ledger's key signed two different histories of {old.size} "
                "events. The two checkpoints prove that to anybody"
            )
        elif new.size < old.size:
            found = (
                f"ROLLBACK: the ledger signed {old.size} events, and now shows {new.size}. The "
                "checkpoints prove both sizes. That the smaller came later is this witness's "
                "word, and no fork is proven yet"
            )
        else:
            found = (
                f"the ledger's proof that its {new.size} events extend the {old.size} that it "
                "signed before is wrong. Neither a fork nor a rollback is proven"
            )
        return Inconsistent(
            f"{found}. It was not cosigned. Show these to the operator and the auditors:"
            + "".join(f"\n  {path}" for path in kept)
        )

    def _keep(self, signed: bytes, tree: signed_note.Checkpoint) -> str:
        path = self._folder / f"conflict-{tree.size}-{sha256(tree.root)[:16]}.checkpoint"
        files.write(path, signed)
        return str(path)
