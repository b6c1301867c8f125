"""The batch job: starts the runner, and carries bytes between it and the spool.

The runner opens no path that its caller names. It writes a line of JSON, `get` or `put` with a
name, and each body follows a line that gives its size.
"""

import errno
import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from heldout import files, spool
from heldout.errors import ReasonError

_PIECE = 1 << 20
_MAX_MESSAGE = 1 << 20


class NotStored(ReasonError):
    """The spool did not take a message, and may take it later."""


def _send(stream: IO[bytes], **message: object) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _pieces(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        piece = stream.read(min(size, _PIECE))
        if not piece:
            raise ReasonError("spool-error")
        size -= len(piece)
        yield piece


def serve(folder: Path, nonce: str, requests: IO[bytes], replies: IO[bytes]) -> None:
    """Answer the runner's requests from the spool, as the job's account, until the runner ends."""
    run_folder = spool.run_folder(folder, nonce)
    with suppress(OSError):  # the usual 64 KiB work too, but the two ends then take turns
        fcntl.fcntl(replies, fcntl.F_SETPIPE_SZ, _PIECE)
    for line in requests:
        match json.loads(line):
            case {"get": name, "blob": blob, "limit": limit}:
                _give(spool.blob(folder, name) if blob else run_folder / name, limit, replies)
            case {"put": name, "size": size}:
                _send(replies, stored=_store(run_folder / name, _pieces(requests, size)))


def _give(path: Path, limit: int, replies: IO[bytes]) -> None:
    try:
        file = files.open_regular(path)
    except OSError:
        _send(replies, size=None)
        return
    with file:
        size = min(os.fstat(file.fileno()).st_size, limit)
        _send(replies, size=size)
        sent = 0
        with suppress(OSError):  # not every file system can hand its pages to a pipe
            while moved := os.splice(file.fileno(), replies.fileno(), min(size - sent, _PIECE)):
                sent += moved
        for piece in _pieces(file, size - sent):
            replies.write(piece)
        replies.flush()


def _store(path: Path, pieces: Iterator[bytes]) -> str:
    """Returns "yes", "later" if the spool may recover, or "never"."""
    try:
        with files.replacing(path) as file:
            file.writelines(pieces)
    except OSError as error:
        for _ in pieces:
            pass
        return "never" if error.errno in (errno.EISDIR, errno.EFBIG) else "later"
    return "yes"


class SpoolPipe:
    """The runner's end of the pipe to the spool. Nothing that arrives here is trusted."""

    def __init__(self, replies: IO[bytes], requests: IO[bytes]) -> None:
        self._replies = replies
        self._requests = requests

    def message(self, name: str) -> bytes | None:
        """Read a message from the run's folder, or return None if it is not there."""
        size = self._get(name, blob=False, limit=_MAX_MESSAGE)
        return None if size is None else b"".join(_pieces(self._replies, size))

    @contextmanager
    def blob(self, digest: str, size: int) -> Iterator[Callable[[int], bytes]]:
        """A `read` of a blob's bytes, unchecked. Raises `ReasonError` if it is missing."""
        # One byte more than expected, so that a longer file has another digest.
        found = self._get(digest, blob=True, limit=size + 1)
        if found is None:
            raise ReasonError("spool-error", f"blob {digest} is missing")
        left = found

        def read(most: int) -> bytes:
            nonlocal left
            piece = next(_pieces(self._replies, min(left, most)), b"")
            left -= len(piece)
            return piece

        try:
            yield read
        finally:
            while read(_PIECE):  # keeps the pipe in step, so that the run statement can still leave
                pass

    def put(self, name: str, data: bytes) -> None:
        """Store a message in the run's folder. Raises `NotStored` if a retry may succeed."""
        with self.putting(name, len(data)) as write:
            write(data)

    @contextmanager
    def putting(self, name: str, size: int) -> Iterator[Callable[[bytes], object]]:
        """Store a message as `put` does, through a function that must be given `size` bytes."""
        _send(self._requests, put=name, size=size)
        yield self._requests.write
        self._requests.flush()
        stored = self._reply("stored")
        if stored == "later":
            raise NotStored("spool-error")
        if stored != "yes":
            raise ReasonError("spool-error")

    def _get(self, name: str, blob: bool, limit: int) -> int | None:
        """Ask for a file, and return how many of its bytes follow."""
        _send(self._requests, get=name, blob=blob, limit=limit)
        size = self._reply("size")
        if size is None:
            return None
        if not (isinstance(size, int) and 0 <= size <= limit):
            raise ReasonError("spool-error")
        return size

    def _reply(self, field: str) -> Any:
        try:
            return json.loads(self._replies.readline(100))[field]
        except (ValueError, KeyError, TypeError):
            raise ReasonError("spool-error") from None
