"""Reads tar files that may be compressed, damaged or hostile."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from heldout_images import tools

PIECE = 1 << 20
MOST_MEMBERS = 3_000_000
_READERS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZSTD = b"\x28\xb5\x2f\xfd"


class Damaged(Exception):
    """Says what is wrong with an image, as the end of "X is damaged: ..."."""


class _SmallReads(io.BufferedReader):
    """tarfile reads an extended header whole, at whatever size the header claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= 8 * PIECE:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def is_plain(start: bytes) -> bool:
    """Whether these first bytes are those of a tar file with no compression."""
    return start[257:262] == b"ustar"


def is_compressed(start: bytes) -> bool:
    return not is_plain(start) and start.startswith((*_READERS, _ZSTD))


def decompress(source: IO[bytes], target: Path, what: str) -> None:
    """Copy `source` to the file `target`, and undo whichever compression it has."""
    start = source.read(512)
    source.seek(0)
    magic = next(filter(start.startswith, _READERS), None) if is_compressed(start) else None
    with reading(what), target.open("wb") as copy:
        shutil.copyfileobj(_READERS[magic](source) if magic else source, copy, PIECE)  # type: ignore[operator]
    if is_compressed(start) and not magic:
        packed = target.rename(target.with_suffix(".zst"))
        zstd = tools.program("zstd", "zstd")
        tools.call([zstd, "--decompress", "--quiet", packed, "-o", target], f"decompress {what}")
        packed.unlink()


@contextmanager
def opened(path: Path, what: str) -> Iterator[tarfile.TarFile]:
    """Open an uncompressed tar file, and check that all of its members are there."""
    with _SmallReads(io.FileIO(path)) as file:
        with reading(what):
            tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
            for count, member in enumerate(tar):
                if count >= MOST_MEMBERS:
                    raise Damaged(f"{what} has more than {MOST_MEMBERS:,} files")
                if member.size < 0 or tar.offset <= member.offset:  # tarfile would go in circles
                    raise tarfile.ReadError("a file has a negative size")
            # tarfile takes a bad header for the end.
            file.seek(tar.offset)
            if any(file.read(tarfile.BLOCKSIZE)):
                raise tarfile.ReadError("a header is invalid")
        yield tar


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the many errors of tarfile and the decompressors into `Damaged`."""
    bad = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError, OverflowError)
    try:
        yield
    except (*bad, IndexError, RecursionError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, and not the image's
            raise
        raise Damaged(f"{what} cannot be read ({error})") from None
