"""Lists a file or folder as entries, and refuses what an archive cannot hold."""

import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heldout.archive._entries import Entry, Limits, excess_over, inode_of, raw_name, show, text_name
from heldout.errors import InputError

# Lower than an archive's own limits, so that what a scan accepts can be packed under a prefix.
MAX_SCANNED_NAME = 1024
MAX_SCANNED_DEPTH = 64


class TooLarge(InputError):
    """A folder holds more than its limits allow."""


def scan(
    path: Path,
    *,
    links: Literal["refuse", "inside"] = "refuse",
    skip: Collection[str] = (),
    limits: Limits | None = None,
) -> list[Entry]:
    """A folder's contents, sorted and each folder before its own; or one file under its name.

    With `links="inside"`, `path` itself may be a link, and a link that stays in the folder (or in
    a Hugging Face snapshot's `blobs`) is taken as what it leads to.
    """
    try:
        real = Path(os.path.realpath(path, strict=True)) if links == "inside" else path.absolute()
        scanner = _Scanner(_link_targets(real) if links == "inside" else [], skip, limits)
        status = real.lstat()
        if stat.S_ISDIR(status.st_mode):
            return list(scanner.walk(real, "", linked=False))
        scanner.count(real, files=1)
        return [scanner.entry(_tar_name(path.name), real, status)]
    except OSError as error:
        raise InputError(f"cannot read {show(error.filename or path)}: {error.strerror}") from None


def scan_image(path: Path) -> list[Entry]:
    """A folder image or an input, as a plan pins it."""
    return scan(path, links="inside", skip={"__pycache__"})


def _tar_name(file_name: str) -> str:
    """The same text for the same bytes on disk, whatever the locale."""
    return text_name(os.fsencode(file_name))


def _link_targets(folder: Path) -> list[Path]:
    """The folders that a link may lead into. `blobs` is not resolved: it must be no link itself."""
    if folder.parent.name == "snapshots":
        return [folder, folder.parent.parent / "blobs"]
    return [folder]


@dataclass
class _Scanner:
    link_targets: list[Path]
    skip: Collection[str]
    limits: Limits | None
    files: int = 0
    size: int = 0

    def walk(self, folder: Path, prefix: str, *, linked: bool) -> Iterator[Entry]:
        for file_name in self._list(folder):
            path, name = folder / file_name, prefix + _tar_name(file_name)
            if len(raw_name(name)) > MAX_SCANNED_NAME or name.count("/") >= MAX_SCANNED_DEPTH:
                raise TooLarge(
                    f"{show(path)} is more than {MAX_SCANNED_DEPTH} folders deep,"
                    f" or its path is longer than {MAX_SCANNED_NAME} bytes"
                )
            status = path.lstat()
            follow = stat.S_ISLNK(status.st_mode) and bool(self.link_targets)
            if follow:
                path = self._follow(path, linked=linked)
                status = path.lstat()
            entry = self.entry(name, path, status)
            yield entry
            if entry.is_dir:
                yield from self.walk(path, name + "/", linked=linked or follow)

    def entry(self, name: str, path: Path, status: os.stat_result) -> Entry:
        if stat.S_ISDIR(status.st_mode):
            return Entry(name, path, is_dir=True)
        if stat.S_ISLNK(status.st_mode):
            raise InputError(f"{show(path)} is a link: put what it leads to in its place")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{show(path)} is a FIFO, device or socket: remove it")
        self.count(path, size=status.st_size)
        executable = bool(status.st_mode & stat.S_IXUSR)
        return Entry(name, path, status.st_size, executable, inode=inode_of(status))

    def count(self, path: Path, *, files: int = 0, size: int = 0) -> None:
        self.files += files
        self.size += size
        if self.limits and (excess := excess_over(self.limits, self.files, self.size)):
            raise TooLarge(f"{show(path)} brings the total to {excess}")

    def _list(self, folder: Path) -> list[str]:
        names = []
        with os.scandir(folder) as children:
            for child in children:
                if child.name not in self.skip:
                    self.count(folder, files=1)  # before sorting, which would hold any number
                    names.append(child.name)
        return sorted(names, key=os.fsencode)

    def _follow(self, link: Path, *, linked: bool) -> Path:
        try:
            target = Path(os.path.realpath(link, strict=True))
        except OSError:
            raise InputError(f"{show(link)} is a broken link or a loop: remove it") from None
        if not any(target.is_relative_to(folder) for folder in self.link_targets):
            raise InputError(
                f"{show(link)} is a link that leaves the folder: put what it leads to in its place"
            )
        # This ends every loop, and also chains of links that double the tree at each step.
        if linked and target.is_dir():
            raise InputError(
                f"{show(link)} is a loop, or a link to a folder within a linked folder: remove it"
            )
        return target
