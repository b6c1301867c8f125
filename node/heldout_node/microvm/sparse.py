"""Packs a snapshot's memory, disk and state, which are mostly zeros.

A packed file is a row of pieces. Each is its offset (8 bytes), its packed size (4 bytes), and up
to 64 KiB compressed with zlib.
"""

import errno
import os
import struct
import zlib
from pathlib import Path

_PIECE = 1 << 16
_HEAD = struct.Struct(">QI")


def pack(source: Path, target: Path) -> None:
    with source.open("rb", buffering=0) as file, target.open("wb") as packed:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset < size:
            try:
                offset = file.seek(offset, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return
            piece = file.read(_PIECE)
            if piece.count(0) < len(piece) or offset + len(piece) == size:
                small = zlib.compress(piece, 1)
                packed.write(_HEAD.pack(offset, len(small)) + small)
            offset += len(piece)


def unpack(source: Path, start: int, length: int, target: Path, most: int) -> None:
    """Unpack `length` bytes of `source`. Raises ValueError if they are damaged or exceed `most`."""
    with source.open("rb") as packed, target.open("wb") as file:
        packed.seek(start)
        while packed.tell() < start + length:
            try:
                offset, size = _HEAD.unpack(packed.read(_HEAD.size))
                inflating = zlib.decompressobj()
                piece = inflating.decompress(packed.read(min(size, 2 * _PIECE)), _PIECE + 1)
            except (struct.error, zlib.error) as error:
                raise ValueError(str(error)) from None
            if not inflating.eof or offset < file.tell() or offset + len(piece) > most:
                raise ValueError("a piece is cut short or out of place")
            file.seek(offset)
            file.write(piece)
