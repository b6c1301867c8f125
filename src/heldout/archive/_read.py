"""Reads a tar stream that is not trusted, member by member."""

import io
import tarfile
from collections.abc import Iterator

from heldout.archive._entries import (
    BLOCK,
    MAX_NAME,
    PIECE,
    Limits,
    Names,
    Read,
    excess_over,
    show,
    text_name,
)
from heldout.errors import EvidenceError


class Member(io.BufferedIOBase):
    """One member's contents, readable until the next member is asked for."""

    def __init__(self, read: Read, size: int) -> None:
        self.size = size
        self._read = read
        self._left = size

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.closed:
            raise ValueError("the archive has moved past this member")
        count = self._left if size is None or size < 0 else min(size, self._left)
        self._left -= count
        return _take(self._read, count)

    def _finish(self) -> None:
        while self._left:
            count = min(self._left, PIECE)
            self._left -= len(_take(self._read, count))
        self.close()
        _take_padding(self._read, self.size)


def members(read: Read, limits: Limits) -> Iterator[tuple[str, Member]]:
    """Each regular file, without touching disk. The stream is whole only once this has ended."""
    return ((info.name, body) for info, body in read_archive(read, limits) if info.isreg())


def read_archive(read: Read, limits: Limits) -> Iterator[tuple[tarfile.TarInfo, Member]]:
    names, size = Names(), 0
    while info := _read_member_header(read):
        if fault := names.add(info.name, info.isdir()):
            raise EvidenceError(f"the archive holds {show(info.name)}, whose name {fault}")
        size += info.size
        if excess := excess_over(limits, len(names), size):
            raise EvidenceError(f"the archive holds {excess}")
        body = Member(read, info.size)
        yield info, body
        body._finish()
    rest = _take(read, BLOCK)
    while rest:
        _require_zeros(rest)
        rest = read(PIECE)


def _read_member_header(read: Read) -> tarfile.TarInfo | None:
    """The next member's header, or None at the first of the two blocks that end the archive."""
    block = _take(read, BLOCK)
    if not any(block):
        return None
    info = _decode_header(block)
    if info.type == tarfile.GNUTYPE_LONGNAME:
        if info.size > MAX_NAME + 2:  # a folder's slash, and a NUL
            raise EvidenceError(f"the archive holds a name longer than {MAX_NAME} bytes")
        name = text_name(_take(read, info.size).removesuffix(b"\0"))
        _take_padding(read, info.size)
        info = _decode_header(_take(read, BLOCK))
        info.name = name.removesuffix("/") if info.isdir() else name
    if info.type != tarfile.REGTYPE and not (info.isdir() and info.size == 0):
        raise EvidenceError(f"the archive holds {show(info.name)}: not a regular file or a folder")
    return info


def _decode_header(block: bytes) -> tarfile.TarInfo:
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except (tarfile.HeaderError, ValueError):
        raise EvidenceError("the archive has a malformed header") from None
    if info.size < 0:
        raise EvidenceError("the archive has a member of negative size")
    return info


def _take(read: Read, count: int) -> bytes:
    pieces = []
    while count:
        # In pieces, so that a size which is only claimed allocates nothing.
        if not (piece := read(min(count, PIECE))):
            raise EvidenceError("the archive is cut short")
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def _take_padding(read: Read, size: int) -> None:
    _require_zeros(_take(read, -size % BLOCK))


def _require_zeros(padding: bytes) -> None:
    if padding != bytes(len(padding)):
        raise EvidenceError("the archive has data where only zero padding may be")
