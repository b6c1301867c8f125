"""Copies folders into a guest and out of it, as tar streams. No folder is shared with it."""

import os
import shutil
import tarfile
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from .guest import Guest
from .link import Broken

_HEADERS = 16 << 10  # the most that tar may spend on one entry's name


def send(guest: Guest, folder: Path, target: str) -> None:
    def as_roots(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        return entry

    def pack(file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w|", format=tarfile.GNU_FORMAT) as archive:
            archive.add(folder, ".", filter=as_roots)

    script = 'mkdir -p "$1" && tar -x -C "$1"'
    if guest.stream(["sh", "-c", script, "sh", f".{target}"], pack, into=True):
        raise Broken(f"could not take in {target}. If its disk is full, give it a larger one")


def fetch(guest: Guest, script: str, folder: Path, most_bytes: int, most_files: int) -> None:
    """Unpack the tar stream that `script` writes in the guest."""
    read = partial(unpack, folder=folder, most_bytes=most_bytes, most_files=most_files)
    status = guest.stream(["sh", "-c", script], read, into=False)
    if status and status != 128 + 13:  # SIGPIPE, since we stop reading at a limit
        raise Broken("could not hand over its files")


class _Bounded:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.left = file, 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.left -= len(data)
        if self.left < 0:
            raise tarfile.ReadError("a header is too long")
        return data


def unpack(file: IO[bytes], folder: Path, most_bytes: int, most_files: int) -> None:
    """Write a hostile tar stream into an empty folder.

    It stops just beyond a limit, and makes a pipe for whatever is no file or folder. Whoever
    collects the folder then refuses it, exactly as if a container had left it so.
    """
    source = _Bounded(file)
    try:
        source.left = _HEADERS
        with tarfile.open(fileobj=source, mode="r|", bufsize=512 * 8) as archive:  # type: ignore[call-overload]
            while most_bytes >= 0 and most_files >= 0 and (entry := archive.next()):
                path = _within(folder, entry.name)
                for parent in [parent for parent in path.parents[::-1] if not parent.exists()]:
                    parent.mkdir()
                    if (most_files := most_files - 1) < 0:
                        return
                most_files -= path != folder or entry.offset > 0
                if entry.isdir():
                    path.mkdir(exist_ok=True)
                elif entry.islnk() and (first := _within(folder, entry.linkname)).is_file():
                    most_bytes -= Path(shutil.copyfile(first, path)).stat().st_size
                elif entry.isreg() and not entry.issparse():
                    size = min(entry.size, most_bytes + 1)
                    source.left, most_bytes = size + _HEADERS, most_bytes - size
                    _copy(archive.extractfile(entry), path, size)
                else:
                    os.mkfifo(path)
                source.left = _HEADERS
    except (tarfile.TarError, OSError, ValueError, RecursionError) as error:
        raise Broken(f"sent files that cannot be unpacked ({type(error).__name__})") from None


def _within(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(name)
    return folder / path


def _copy(source: IO[bytes], path: Path, size: int) -> None:
    with path.open("xb") as target:
        while size > 0 and (piece := source.read(min(size, 1 << 20))):
            size -= target.write(piece)
