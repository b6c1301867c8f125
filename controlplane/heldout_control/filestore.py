"""Large files, named by digest. A transfer that was cut off goes on where it stopped."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from heldout import files
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_control.interface import Held, Receiver, Unknown

PIECE = 4 << 20
_RESERVE = 256 << 20  # uploads leave this much of the disk to the ledger

Write = Callable[[bytes], object]


class FileStore:
    def __init__(self, folder: Path, sender: str = "") -> None:
        """Each sender has pieces of their own, so that nobody can spoil another's transfer.

        The service keeps one sender's `append` and `commit` from overlapping.
        """
        self._folder, self._suffix = folder, f".{sha256(sender.encode())[:16]}.partial"

    def for_sender(self, sender: str) -> "FileStore":
        return FileStore(self._folder, sender)

    def path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise InputError("a file's name is its SHA-256, in lower-case hex.")
        return self._folder / digest

    def _partial(self, digest: str) -> Path:
        return self.path(digest).with_suffix(self._suffix)

    def held(self, digest: str) -> Held:
        for path, whole in ((self.path(digest), True), (self._partial(digest), False)):
            if path.exists():
                return Held(size=path.stat().st_size, whole=whole)
        return Held(size=0, whole=False)

    def require_room(self, size: int) -> None:
        """Raises OSError unless the disk has room for this many more bytes."""
        if shutil.disk_usage(self._folder).free < _RESERVE + size:
            raise OSError(errno.ENOSPC, "the control plane's disk is nearly full")

    def append(self, digest: str, offset: int, piece: bytes) -> None:
        held = self.held(digest)
        if held.whole:
            return
        if offset > held.size:
            raise InputError(f"{held.size} bytes have arrived. Go on from there.")
        self.require_room(len(piece))
        with open(os.open(self._partial(digest), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(piece)

    def commit(self, digest: str) -> None:
        partial = self._partial(digest)
        try:
            with partial.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
                os.fsync(file.fileno())
            if found != digest:
                partial.unlink()
                raise InputError("the file was changed on its way, or while read. Send it again.")
            partial.replace(self.path(digest))
        except FileNotFoundError:
            if not self.path(digest).exists():
                raise Unknown("nothing of this file has arrived. Send it first.") from None
        files.sync_folder(self._folder)

    def read(self, digest: str, offset: int, size: int) -> bytes:
        try:
            with self.path(digest).open("rb") as file:
                return os.pread(file.fileno(), min(size, PIECE), offset)
        except FileNotFoundError:
            raise Unknown(f"the control plane holds no file {digest}.") from None


def upload(receiver: Receiver, digest: str, produce: Callable[[Write], object]) -> None:
    """Send what the receiver lacks. `produce` writes the whole file, from its start."""
    held = receiver.held(digest)
    if held.whole:
        return
    skip, offset, waiting = held.size, held.size, bytearray()

    def write(data: bytes) -> None:
        nonlocal skip, offset
        waiting.extend(data[skip:])
        skip = max(0, skip - len(data))
        while len(waiting) >= PIECE:
            receiver.append(digest, offset, bytes(waiting[:PIECE]))
            del waiting[:PIECE]
            offset += PIECE

    produce(write)
    if waiting:
        receiver.append(digest, offset, bytes(waiting))
    receiver.commit(digest)
