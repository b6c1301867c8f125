"""Reading and writing files so that a crash, or another user, leaves nothing half done."""

import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, BinaryIO

_UNIX = os.name == "posix"  # an auditor writes reports and trust files on Windows too


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[BinaryIO]:
    """Write a file that appears under its name only once it is whole and on disk."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            if _UNIX:
                os.fchmod(descriptor, mode)
            yield file
            file.flush()
            os.fsync(descriptor)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if _UNIX:
        sync_folder(path.parent)


def start_writing_out(file: IO[bytes], offset: int = 0, size: int = 0) -> None:
    """Set the disk to work on a range, by default all, so that a later sync has less to wait for.

    Linux does that on this advice, and also frees those pages of the range that are written by now.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # not a file on a disk
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write(path: Path, data: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def open_regular(path: Path) -> BufferedReader:
    """Open a file in a folder that others can write: no link is followed and no FIFO blocks."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file")
    return open(descriptor, "rb")
