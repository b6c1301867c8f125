"""Writes entries as a tar stream, reading only the files that the scan saw."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator

from heldout.archive._entries import (
    BLOCK,
    PIECE,
    Entry,
    Names,
    Write,
    hashing,
    inode_of,
    raw_name,
    show,
)
from heldout.errors import InputError

_END = bytes(2 * BLOCK)


def packed_size(entries: Iterable[Entry]) -> int:
    """The exact number of bytes that `pack` writes."""
    total = len(_END)
    for entry in entries:
        name = len(raw_name(entry.name)) + entry.is_dir  # a folder's name ends in a slash
        if name > tarfile.LENGTH_NAME:
            total += BLOCK + _padded(name + 1)
        total += BLOCK + (0 if entry.is_dir else _padded(entry.size))
    return total


def pack(entries: Iterable[Entry], write: Write, digests: dict[str, str] | None = None) -> None:
    """Write the entries in the order given. `write` must take all that it is given.

    `digests` gets each file's SHA-256, by its name.
    """
    names = Names()
    for entry in entries:
        if fault := names.add(entry.name, entry.is_dir):
            raise InputError(f"cannot pack {show(entry.name)}: its name {fault}")
        write(_header(entry))
        if not entry.is_dir:
            with hashing(entry.name, digests) as hash_later:
                for piece in contents(entry):
                    hash_later(piece)
                    write(piece)
            write(bytes(-entry.size % BLOCK))
    write(_END)


def contents(entry: Entry) -> Iterable[bytes]:
    """A file's bytes, in pieces. Raises InputError if it is no longer what the scan saw."""
    return _read_file(entry) if entry.data is None else [entry.data]


def _padded(size: int) -> int:
    return size + -size % BLOCK


def _header(entry: Entry) -> bytes:
    info = tarfile.TarInfo(entry.name)
    info.type = tarfile.DIRTYPE if entry.is_dir else tarfile.REGTYPE
    info.mode = 0o755 if entry.is_dir or entry.executable else 0o644
    info.size = 0 if entry.is_dir else entry.size
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def _read_file(entry: Entry) -> Iterator[bytes]:
    if entry.path is None:
        raise ValueError(f"the entry {entry.name!r} has neither a path nor data")
    try:
        # O_NONBLOCK, or a FIFO swapped in would block us for ever.
        fd = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            yield from _read_unchanged(fd, entry)
        finally:
            os.close(fd)
    except OSError as error:
        raise InputError(f"cannot read {show(entry.path)}: {error.strerror}") from None


def _read_unchanged(fd: int, entry: Entry) -> Iterator[bytes]:
    status = os.fstat(fd)
    # O_NOFOLLOW guards the last step of the path. The inode guards the folders above it.
    if stat.S_ISREG(status.st_mode) and entry.inode in (None, inode_of(status)):
        left = entry.size
        while left and (piece := os.read(fd, min(left, PIECE))):
            left -= len(piece)
            yield piece
        if not left and not os.read(fd, 1):
            return
    raise InputError(
        f"{show(entry.path or entry.name)} changed while it was being packed:"
        " try again when nothing is writing to it"
    )
