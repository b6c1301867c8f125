"""Fills node memory: each role's folders, checked copies of images and inputs, and the data."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from heldout import archive, layout, streams
from heldout.crypto import age
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import ROLES, Role
from heldout.formats.observed import Copies
from heldout.formats.plan import Blob, Part, Plan
from heldout_node import linux
from heldout_node.runner.sandbox import Runtime, User
from heldout_node.settings import Accounts
from heldout_node.spool_pipe import SpoolPipe

_RETURN_EVERY = 16 << 20


class Memory:
    def __init__(self, path: Path, accounts: Accounts) -> None:
        self.path = path
        first, gid = accounts.first_uid, accounts.first_gid or accounts.gid
        self.users = {
            r: User(first + i if first else accounts.uid, gid) for i, r in enumerate(ROLES)
        }
        self._ciphertext = path / "ciphertext"
        # The three users may pass through to their own folders; nobody else gets this far.
        os.chown(path, -1, gid)
        path.chmod(0o710)

    def copy_ciphertext(self, pipe: SpoolPipe, plan: Plan) -> str:
        return _copy(pipe, plan.ciphertext, plan.data.size, self._ciphertext)

    def copy_part(self, pipe: SpoolPipe, role: Role, plan: Plan) -> Copies:
        part, own = plan.parts()[role], self.path / role
        bound = [Path(f"{self.path}{bind.source}") for bind in layout.binds(role, plan)]
        # Public data lies deeper, among the inputs.
        for folder in (own, own / "runtime", *(path for path in bound if path.parent == own)):
            self._folder(folder, self.users[role])
        image, *inputs = (
            _copy(pipe, blob.digest, blob.size, path) for path, blob in self._places(role, part)
        )
        return Copies(image=image, inputs=dict(zip(part.inputs, inputs, strict=True)))

    def load_part(self, runtime: Runtime, role: Role, part: Part) -> None:
        """Unpack the copies, which must have been checked by now."""
        for path, blob in self._places(role, part):
            if blob.kind == "folder":
                try:
                    with _consumed(path) as read:
                        path.mkdir()
                        archive.unpack(read, path, archive.Limits(blob.size, blob.files))
                except EvidenceError as error:
                    raise ReasonError("image-unusable", f"the {role}'s: {error}") from None
        runtime.load(part.image, self.path / role / "image", self.users[role])

    def open_data(self, key: str, plan: Plan) -> None:
        user = self.users["harness"]
        limits = archive.Limits(plan.data.size, plan.data.files)
        try:
            with _consumed(self._ciphertext) as read:
                opened = age.Decryptor(key, read).read
                data = self.path / "harness" / "data"
                data.mkdir(exist_ok=True)  # a public run's stays empty, and may not be mounted
                archive.unpack(opened, data, limits, owner=(user.uid, user.gid), private=True)
        except (EvidenceError, ValueError) as error:
            raise ReasonError("data-unreadable", str(error)) from None

    def _places(self, role: Role, part: Part) -> list[tuple[Path, Blob]]:
        inputs = [(self.path / role / "inputs" / name, blob) for name, blob in part.inputs.items()]
        return [(self.path / role / "image", part.image), *inputs]

    @staticmethod
    def _folder(path: Path, user: User) -> None:
        path.mkdir(mode=0o700)
        os.chown(path, user.uid, user.gid)


def _copy(pipe: SpoolPipe, digest: str, size: int, path: Path) -> str:
    """Returns the digest of what was written, whatever was asked for."""
    seen = hashlib.sha256()
    with path.open("xb") as file, streams.behind(seen.update) as hash_later:

        def write(piece: bytes) -> None:
            hash_later(piece)
            file.write(piece)

        pipe.blob(digest, size, write)
    return seen.hexdigest()


@contextmanager
def _consumed(path: Path) -> Iterator[Callable[[int], bytes]]:
    """Read a file once, giving its memory back on the way, so that it is never held twice."""
    with path.open("r+b") as file:
        path.unlink()
        position = returned = 0

        def read(size: int) -> bytes:
            nonlocal position, returned
            data = file.read(size)
            position += len(data)
            if position - returned >= _RETURN_EVERY:
                linux.punch_hole(file.fileno(), 0, position)
                returned = position
            return data

        yield read
