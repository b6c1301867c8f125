"""Looks up one path in a SIF's file system.

The SIF may be hostile, and this runs beside the evaluator's keys, where there may be no Apptainer.
So nothing is mounted, and no program is started. Only the tables of names and inodes are read.
"""

import ctypes
import lzma
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from heldout import sif

_BLOCK = 8192  # the most that one block of a table holds
_MOST_BLOCKS = 4096  # that one look-up may read
_MOST_LINKS = 40
_FOLDER, _FILE, _LINK, _LARGE_FOLDER, _LARGE_FILE, _LARGE_LINK = 1, 2, 3, 8, 9, 10


def lacks_program(image: Path, path: str) -> bool:
    """Whether it is certain that a container of this SIF has no executable file at `path`.

    It is not certain if the file system is encrypted, damaged, or compressed with LZO or LZ4.
    """
    if (offset := sif.root_offset(image)) is None:
        return False
    try:
        with image.open("rb") as file:
            found = _Tables(file, offset).find(path.encode())
    except (OSError, ValueError, OverflowError, struct.error, zlib.error, lzma.LZMAError):
        return False
    return not (found and found.kind in (_FILE, _LARGE_FILE) and found.mode & 0o111)


def _zstd(data: bytes) -> bytes:
    """Python has no zstd before 3.14, but the package managers of Linux need this library."""
    decompress = ctypes.CDLL("libzstd.so.1").ZSTD_decompress
    decompress.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
    decompress.restype = ctypes.c_ssize_t
    plain = ctypes.create_string_buffer(_BLOCK)
    if (size := decompress(plain, _BLOCK, data, len(data))) < 0:
        raise ValueError("not zstd")
    return plain.raw[:size]


_DECOMPRESSORS: dict[int, Callable[[bytes], bytes]] = {
    1: lambda data: zlib.decompressobj().decompress(data, _BLOCK),
    4: lambda data: lzma.LZMADecompressor(memlimit=1 << 26).decompress(data, _BLOCK),
    6: _zstd,
}


@dataclass(frozen=True)
class _Inode:
    kind: int
    mode: int
    link: bytes = b""
    listing: tuple[int, int, int] | None = None  # a folder's block, offset in it, and size


class _Tables:
    def __init__(self, file: BinaryIO, start: int) -> None:
        file.seek(start)
        magic, compression, version, self._root, inodes, names = struct.unpack(
            "<4s16xH6xH2xQ24xQQ", file.read(80)
        )
        if (magic, version) != (b"hsqs", 4) or compression not in _DECOMPRESSORS:
            raise ValueError("not a squashfs that we can read")
        self._file, self._decompress = file, _DECOMPRESSORS[compression]
        self._inodes, self._names = start + inodes, start + names
        self._blocks_read, self._unread = 0, b""

    def find(self, path: bytes) -> _Inode | None:
        """Follow links as the kernel would, with the image as the root."""
        trail = [self._inode(self._root >> 16, self._root & 0xFFFF)]
        ahead, links = path.split(b"/")[::-1], 0
        while ahead:
            step = ahead.pop()
            if step == b".." and len(trail) > 1:
                trail.pop()
            if step in (b"", b".", b".."):
                continue
            found = self._child(trail[-1], step)
            if found is None or (links := links + bool(found.link)) > _MOST_LINKS:
                return None
            ahead += found.link.split(b"/")[::-1]
            if found.link.startswith(b"/"):
                del trail[1:]
            elif not found.link:
                trail.append(found)
        return trail[-1]

    def _inode(self, block: int, offset: int) -> _Inode:
        self._seek(self._inodes + block, offset)
        kind, mode = self._unpack("<HH12x")
        if kind == _FOLDER:
            block, size, offset = self._unpack("<I4xHH")
        elif kind == _LARGE_FOLDER:
            size, block, offset = self._unpack("<4xII6xH")
        elif kind in (_LINK, _LARGE_LINK):
            [size] = self._unpack("<4xI")
            return _Inode(kind, mode, link=self._read(min(size, 4096)))
        else:
            return _Inode(kind, mode)
        return _Inode(kind, mode, listing=(block, offset, size - 3))  # 3 stands for "." and ".."

    def _child(self, folder: _Inode, name: bytes) -> _Inode | None:
        block, offset, left = folder.listing or (0, 0, 0)
        if left > 0:
            self._seek(self._names + block, offset)
        while left > 0:
            count, block = self._unpack("<II4x")
            left -= 12
            for _ in range(count + 1):
                offset, length = self._unpack("<H4xH")
                if self._read(length + 1) == name:
                    return self._inode(block, offset)
                left -= 8 + length + 1
        return None

    def _seek(self, position: int, offset: int) -> None:
        self._file.seek(position)
        self._unread = b""
        self._read(offset)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._blocks_read += 1
            if self._blocks_read > _MOST_BLOCKS:
                raise ValueError("the tables are too long")
            [header] = struct.unpack("<H", self._file.read(2))
            stored = self._file.read(header & 0x7FFF)
            self._unread += stored if header & 0x8000 else self._decompress(stored)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data
