"""Fills a folder from a tar stream that is not trusted."""

import contextlib
import os
import stat
from pathlib import Path

from heldout.archive._entries import (
    PIECE,
    Limits,
    Read,
    Write,
    hashing,
    raw_name,
    show,
)
from heldout.archive._read import Member, read_archive
from heldout.errors import InputError

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def unpack(
    read: Read,
    destination: Path,
    limits: Limits,
    *,
    owner: tuple[int, int] | None = None,
    private: bool = False,
    digests: dict[str, str] | None = None,
) -> None:
    """Fill the empty folder `destination`, which keeps its mode and at the end gets `owner` too.

    `digests` gets the SHA-256 of what was written to each file, by its name.
    After an error, what was written stays: the caller knows whether to delete it or to wipe it.
    """
    if not destination.is_dir() or any(destination.iterdir()):
        raise InputError(f"cannot unpack into {show(destination)}: give an empty folder")
    root = os.open(destination, os.O_RDONLY | os.O_DIRECTORY)
    tree = _Tree(root, owner, 0o700 if private else 0o755)
    try:
        for info, body in read_archive(read, limits):
            if info.isdir():
                tree.enter(raw_name(info.name))
            else:
                executable = bool(info.mode & stat.S_IXUSR)
                with hashing(info.name, digests) as hash_later:
                    tree.add_file(raw_name(info.name), body, hash_later, executable=executable)
        if owner is not None:
            os.fchown(root, *owner)
    finally:
        tree.close()
        os.close(root)


class _Tree:
    """Makes files under `root` through descriptors, so that no link can redirect a write."""

    def __init__(self, root: int, owner: tuple[int, int] | None, mode: int) -> None:
        self._root = root
        self._owner = owner
        self._mode = mode
        self._open: list[tuple[bytes, int]] = []  # from the root down to the current folder

    def enter(self, folder: bytes) -> int:
        """A descriptor of `folder`, which is made if need be."""
        fd = self._root
        for depth, part in enumerate(folder.split(b"/") if folder else []):
            if depth >= len(self._open) or self._open[depth][0] != part:
                self.close(keep=depth)
                self._descend(fd, part)
            fd = self._open[depth][1]
        return fd

    def add_file(self, name: bytes, body: Member, also: Write, *, executable: bool) -> None:
        folder, _, base = name.rpartition(b"/")
        fd = os.open(base, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.enter(folder))
        try:
            while piece := body.read(PIECE):
                also(piece)
                rest = memoryview(piece)
                while rest:
                    rest = rest[os.write(fd, rest) :]
            self._hand_over(fd, self._mode if executable else self._mode & 0o666)
        finally:
            os.close(fd)

    def close(self, keep: int = 0) -> None:
        while len(self._open) > keep:
            os.close(self._open.pop()[1])

    def _descend(self, parent: int, name: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        fd = os.open(name, _OPEN_FOLDER, dir_fd=parent)
        self._open.append((name, fd))
        self._hand_over(fd, self._mode)

    def _hand_over(self, fd: int, mode: int) -> None:
        os.fchmod(fd, mode)
        if self._owner is not None:
            os.fchown(fd, *self._owner)
