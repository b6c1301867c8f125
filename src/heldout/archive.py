"""Regular files and folders as a deterministic tar stream, and a strict reader for it.

The stream is GNU tar with owner, group and time 0 and modes 644 or 755, so the same files give the
same bytes and `tar` opens them. Contents are streamed; only a small record for each name is kept.
Of `tarfile` we use the header codec alone.
"""

import contextlib
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heldout.errors import EvidenceError, InputError

Read = Callable[[int], bytes]
Write = Callable[[bytes], object]

MAX_NAME = 2048
MAX_DEPTH = 80
# A scan stops earlier, so that whatever it accepts can still be packed under a prefix.
MAX_SCANNED_NAME = 1024
MAX_SCANNED_DEPTH = 64

_BLOCK = 512
_END = bytes(2 * _BLOCK)
_PIECE = 256 * 1024
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TooLarge(InputError):
    """A folder holds more than its limits allow."""


@dataclass(frozen=True)
class Limits:
    bytes: int  # of all contents together
    files: int  # folders count too


@dataclass(frozen=True, slots=True)
class Entry:
    """One member to pack: a folder, the file at `path`, or `data`, whose length is its size."""

    name: str
    path: Path | None = None
    size: int = 0
    executable: bool = False
    is_dir: bool = False
    data: bytes | None = None
    inode: int | None = None  # which file `scan` saw, so that `pack` reads no other

    def __post_init__(self) -> None:
        if self.data is not None:
            object.__setattr__(self, "size", len(self.data))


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
            count = min(self._left, _PIECE)
            self._left -= len(_take(self._read, count))
        self.close()
        _take_padding(self._read, self.size)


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
        raise InputError(f"cannot read {_show(error.filename or path)}: {error.strerror}") from None


def scan_image(path: Path) -> list[Entry]:
    """A folder image or an input, as a plan pins it."""
    return scan(path, links="inside", skip={"__pycache__"})


def packed_size(entries: Iterable[Entry]) -> int:
    """The exact number of bytes that `pack` writes."""
    total = len(_END)
    for entry in entries:
        name = len(_raw(entry.name)) + entry.is_dir  # a folder's name ends in a slash
        if name > tarfile.LENGTH_NAME:
            total += _BLOCK + _padded(name + 1)
        total += _BLOCK + (0 if entry.is_dir else _padded(entry.size))
    return total


def pack(entries: Iterable[Entry], write: Write) -> None:
    """Write the entries in the order given. `write` must take all that it is given."""
    names = _Names()
    for entry in entries:
        if fault := names.add(entry.name, entry.is_dir):
            raise InputError(f"cannot pack {_show(entry.name)}: its name {fault}")
        write(_header(entry))
        if not entry.is_dir:
            for piece in _read_file(entry) if entry.data is None else [entry.data]:
                write(piece)
            write(bytes(-entry.size % _BLOCK))
    write(_END)


def members(read: Read, limits: Limits) -> Iterator[tuple[str, Member]]:
    """Each regular file, without touching disk. The stream is whole only once this has ended."""
    return ((info.name, body) for info, body in _read_archive(read, limits) if info.isreg())


def unpack(
    read: Read,
    destination: Path,
    limits: Limits,
    *,
    owner: tuple[int, int] | None = None,
    private: bool = False,
) -> None:
    """Fill the empty folder `destination`, which keeps its mode and at the end gets `owner` too.

    After an error, what was written stays: the caller knows whether to delete it or to wipe it.
    """
    if not destination.is_dir() or any(destination.iterdir()):
        raise InputError(f"cannot unpack into {_show(destination)}: give an empty folder")
    root = os.open(destination, os.O_RDONLY | os.O_DIRECTORY)
    tree = _Tree(root, owner, 0o700 if private else 0o755)
    try:
        for info, body in _read_archive(read, limits):
            if info.isdir():
                tree.enter(_raw(info.name))
            else:
                tree.add_file(_raw(info.name), body, executable=bool(info.mode & stat.S_IXUSR))
        if owner is not None:
            os.fchown(root, *owner)
    finally:
        tree.close()
        os.close(root)


# Names


def _raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _tar_name(file_name: str) -> str:
    """The same text for the same bytes on disk, whatever the locale."""
    return _text(os.fsencode(file_name))


def _show(name: str | Path) -> str:
    """A name that is safe to print: others chose it, control characters and all."""
    return repr(str(name))


class _Names:
    """The files and folders of one archive so far, with the folders that their names imply."""

    def __init__(self) -> None:
        # Keyed by digest, so that long names cost no more memory than short ones.
        self._kinds: dict[bytes, Literal["file", "folder", "implied"]] = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def add(self, name: str, is_dir: bool) -> str | None:
        """Take the name, or say what is wrong with it."""
        raw = _raw(name)
        parts = raw.split(b"/")
        if b"\0" in raw or not {b"", b".", b".."}.isdisjoint(parts):
            return "is not a plain relative path"
        if len(raw) > MAX_NAME or len(parts) > MAX_DEPTH or max(map(len, parts)) > 255:
            return "is too long or too deep"
        key = hashlib.sha256(raw).digest()
        if key in self._kinds and not (is_dir and self._kinds[key] == "implied"):
            return "is repeated"
        self._kinds[key] = "folder" if is_dir else "file"
        while raw := raw.rpartition(b"/")[0]:
            key = hashlib.sha256(raw).digest()
            if key in self._kinds:
                return "lies under a file" if self._kinds[key] == "file" else None
            self._kinds[key] = "implied"
        return None


# Scanning


def _link_targets(folder: Path) -> list[Path]:
    """The folders that a link may lead into. `blobs` is not resolved: it must be no link itself."""
    if folder.parent.name == "snapshots":
        return [folder, folder.parent.parent / "blobs"]
    return [folder]


def _inode(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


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
            if len(_raw(name)) > MAX_SCANNED_NAME or name.count("/") >= MAX_SCANNED_DEPTH:
                raise TooLarge(
                    f"{_show(path)} is more than {MAX_SCANNED_DEPTH} folders deep,"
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
            raise InputError(f"{_show(path)} is a link: put what it leads to in its place")
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{_show(path)} is a FIFO, device or socket: remove it")
        self.count(path, size=status.st_size)
        executable = bool(status.st_mode & stat.S_IXUSR)
        return Entry(name, path, status.st_size, executable, inode=_inode(status))

    def count(self, path: Path, *, files: int = 0, size: int = 0) -> None:
        self.files += files
        self.size += size
        if self.limits and (excess := _excess(self.limits, self.files, self.size)):
            raise TooLarge(f"{_show(path)} brings the total to {excess}")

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
            raise InputError(f"{_show(link)} is a broken link or a loop: remove it") from None
        if not any(target.is_relative_to(folder) for folder in self.link_targets):
            raise InputError(
                f"{_show(link)} is a link that leaves the folder: put what it leads to in its place"
            )
        # This ends every loop, and also chains of links that double the tree at each step.
        if linked and target.is_dir():
            raise InputError(
                f"{_show(link)} is a loop, or a link to a folder within a linked folder: remove it"
            )
        return target


def _excess(limits: Limits, files: int, size: int) -> str | None:
    if files > limits.files:
        return f"more than the limit of {limits.files} files and folders"
    if size > limits.bytes:
        return f"more than the limit of {limits.bytes} bytes"
    return None


# Packing


def _padded(size: int) -> int:
    return size + -size % _BLOCK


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
        raise InputError(f"cannot read {_show(entry.path)}: {error.strerror}") from None


def _read_unchanged(fd: int, entry: Entry) -> Iterator[bytes]:
    status = os.fstat(fd)
    # O_NOFOLLOW guards the last step of the path. The inode guards the folders above it.
    if stat.S_ISREG(status.st_mode) and entry.inode in (None, _inode(status)):
        left = entry.size
        while left and (piece := os.read(fd, min(left, _PIECE))):
            left -= len(piece)
            yield piece
        if not left and not os.read(fd, 1):
            return
    raise InputError(
        f"{_show(entry.path or entry.name)} changed while it was being packed:"
        " try again when nothing is writing to it"
    )


# Reading


def _read_archive(read: Read, limits: Limits) -> Iterator[tuple[tarfile.TarInfo, Member]]:
    names, size = _Names(), 0
    while info := _read_member_header(read):
        if fault := names.add(info.name, info.isdir()):
            raise EvidenceError(f"the archive holds {_show(info.name)}, whose name {fault}")
        size += info.size
        if excess := _excess(limits, len(names), size):
            raise EvidenceError(f"the archive holds {excess}")
        body = Member(read, info.size)
        yield info, body
        body._finish()
    rest = _take(read, _BLOCK)
    while rest:
        _require_zeros(rest)
        rest = read(_PIECE)


def _read_member_header(read: Read) -> tarfile.TarInfo | None:
    """The next member's header, or None at the first of the two blocks that end the archive."""
    block = _take(read, _BLOCK)
    if not any(block):
        return None
    info = _decode_header(block)
    if info.type == tarfile.GNUTYPE_LONGNAME:
        if info.size > MAX_NAME + 2:  # a folder's slash, and a NUL
            raise EvidenceError(f"the archive holds a name longer than {MAX_NAME} bytes")
        name = _text(_take(read, info.size).removesuffix(b"\0"))
        _take_padding(read, info.size)
        info = _decode_header(_take(read, _BLOCK))
        info.name = name.removesuffix("/") if info.isdir() else name
    if info.type != tarfile.REGTYPE and not (info.isdir() and info.size == 0):
        raise EvidenceError(f"the archive holds {_show(info.name)}: not a regular file or a folder")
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
        if not (piece := read(min(count, _PIECE))):
            raise EvidenceError("the archive is cut short")
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def _take_padding(read: Read, size: int) -> None:
    _require_zeros(_take(read, -size % _BLOCK))


def _require_zeros(padding: bytes) -> None:
    if padding != bytes(len(padding)):
        raise EvidenceError("the archive has data where only zero padding may be")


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

    def add_file(self, name: bytes, body: Member, *, executable: bool) -> None:
        folder, _, base = name.rpartition(b"/")
        fd = os.open(base, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.enter(folder))
        try:
            while piece := memoryview(body.read(_PIECE)):
                while piece:
                    piece = piece[os.write(fd, piece) :]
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
