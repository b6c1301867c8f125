"""Large files, named by digest. A transfer that was cut off goes on where it stopped."""

import copy
import errno
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from heldout import files
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_control.interface import Held, NotFound, Receiver

PIECE = 4 << 20
_RESERVE = 256 << 20  # the least that uploads leave free
_WRITING = threading.Lock()  # two pieces must not both count on the same room

Write = Callable[[bytes], object]


class OverQuota(InputError):
    """An upload would take its sender past their quota."""


def is_full(error: BaseException | None) -> bool:
    """Whether a write failed because a disk, or an account's share of it, has no room."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sender_tag(sender: str) -> str:
    """Return the tag that stands for a sender in the names of their files."""
    return sha256(sender.encode())[:16]


def left_by_uploads(reserved: int) -> int:
    """The bytes that an evaluator's upload must leave free, where this many are reserved."""
    return max(_RESERVE, reserved)


class FileStore:
    """A folder of files named by SHA-256. It is a `Receiver`, which takes them in pieces."""

    def __init__(self, folder: Path, kept_free: Callable[[], int] = lambda: 0) -> None:
        """Use `folder`. `kept_free` gives the bytes of its disk that must be left to others."""
        self.folder, self._kept_free, self._sender = folder, kept_free, ""

    def for_sender(self, sender: str) -> Self:
        """Return a view of the store in which unfinished files are this sender's own.

        Nobody can then spoil another's transfer. The service keeps one sender's `append` and
        `commit` from overlapping.
        """
        store = copy.copy(self)
        store._sender = sender
        return store

    def path(self, digest: str) -> Path:
        """Return where the file of this digest belongs. Raises InputError if it is no digest."""
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise InputError("a file's name is its SHA-256, in lower-case hex.")
        return self.folder / digest

    def _partial(self, digest: str) -> Path:
        return self.path(digest).with_suffix(f".{sender_tag(self._sender)}.partial")

    def held(self, digest: str) -> Held:
        """Say how much of the file has arrived."""
        for path, whole in ((self.path(digest), True), (self._partial(digest), False)):
            if path.exists():
                return Held(size=path.stat().st_size, whole=whole)
        return Held(size=0, whole=False)

    def append(self, digest: str, offset: int, piece: bytes) -> None:
        """Write one piece of the file, at an offset no later than what has arrived.

        A transfer that runs out of room is dropped, so that it stands in nobody's way.
        """
        held, partial = self.held(digest), self._partial(digest)
        if held.whole:
            partial.unlink(missing_ok=True)  # another sender has ended first
            return
        if offset > held.size:
            raise InputError(f"{held.size} bytes have arrived. Go on from there.")
        try:
            with _WRITING:
                self._require_room(max(0, offset + len(piece) - held.size))
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(piece)
                    files.start_writing_out(file, offset, len(piece))
        except (OSError, OverQuota) as error:
            if isinstance(error, OverQuota) or is_full(error):
                partial.unlink(missing_ok=True)
            raise

    def _require_room(self, growth: int) -> None:
        if shutil.disk_usage(self.folder).free < self._kept_free() + growth:
            raise OSError(
                errno.ENOSPC,
                "the disk is nearly full, so the transfer was dropped. The operator can make room "
                "with `heldout prune`",
            )

    def commit(self, digest: str) -> None:
        """Name the file if it has this digest. Otherwise drop it, and raise InputError."""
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
                raise NotFound("nothing of this file has arrived. Send it first.") from None
        files.sync_folder(self.folder)

    def read(self, digest: str, offset: int, size: int) -> bytes:
        """Read at most one piece of a whole file. Raises NotFound."""
        try:
            with self.path(digest).open("rb") as file:
                return os.pread(file.fileno(), min(size, PIECE), offset)
        except FileNotFoundError:
            raise NotFound(f"the control plane holds no file {digest}.") from None


def upload(receiver: Receiver, digest: str, produce: Callable[[Write], object]) -> bool:
    """Send what the receiver lacks, and say whether it lacked anything.

    `produce` writes the whole file, from its start.
    """
    held = receiver.held(digest)
    if held.whole:
        return False
    skip, offset, waiting = held.size, held.size, bytearray()

    def write(data: bytes) -> None:
        nonlocal skip, offset
        waiting.extend(data[skip:])
        skip = max(0, skip - len(data))
        while len(waiting) >= PIECE:
            receiver.append(digest, offset, bytes(memoryview(waiting)[:PIECE]))
            del waiting[:PIECE]
            offset += PIECE

    produce(write)
    if waiting:
        receiver.append(digest, offset, bytes(waiting))
    receiver.commit(digest)
    return True
