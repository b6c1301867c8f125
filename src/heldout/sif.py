"""Reads a SIF's table of 585-byte descriptors. The file may be hostile, so nothing is mounted."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MAGIC = slice(32, 41)
_PARTITION, _SQUASHFS, _PRIMARY = 0x4004, 1, 2


def is_sif(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64)[_MAGIC] == b"SIF_MAGIC"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def root_offset(path: Path) -> int | None:
    """Where the squashfs root starts."""
    found = extent(path)
    return found[0] if found else None


def extent(path: Path, name: str | None = None) -> tuple[int, int] | None:
    """The offset and the size of the data object of that name, or else of the squashfs root."""
    for kind, offset, size, called, extra in _objects(path):
        root = (kind, *struct.unpack_from("<ii", extra)) == (_PARTITION, _SQUASHFS, _PRIMARY)
        if (kind != _PARTITION and called == name.encode()) if name else root:
            return offset, size
    return None


def attachment(path: Path, name: str, limit: int) -> bytes | None:
    """The data object of that name, unless it is larger than `limit` or cut short."""
    for kind, offset, size, called, _ in _objects(path):
        if kind != _PARTITION and called == name.encode() and size <= limit:
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
    return None


def _objects(path: Path) -> Iterator[tuple[int, int, int, bytes, bytes]]:
    """The kind, offset, size, name and extra field of each that lies within the file."""
    length = path.stat().st_size
    with path.open("rb") as file, suppress(struct.error, ValueError, OSError):
        count, table = struct.unpack_from("<qq", file.read(128), 88)
        file.seek(table)
        for _ in range(min(count, 1000)):
            kind, used, offset, size, name, extra = struct.unpack(
                "<i?12xQQ40x128s384s", file.read(585)
            )
            if used and offset + size <= length:
                yield kind, offset, size, name.rstrip(b"\0"), extra
