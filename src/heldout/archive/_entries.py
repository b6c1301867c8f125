"""What scanning, packing and reading share: entries, limits and the rules for names."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heldout import streams

Read = Callable[[int], bytes]
Write = Callable[[bytes], object]

MAX_NAME = 2048
MAX_DEPTH = 80
BLOCK = 512
PIECE = streams.BATCH  # so that a piece reaches a hashing thread without being copied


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


@contextmanager
def hashing(name: str, digests: dict[str, str] | None) -> Iterator[Write]:
    """A `write` for one file's contents, which puts their SHA-256 into `digests`, if given."""
    if digests is None:
        yield lambda _: None
        return
    digest = hashlib.sha256()
    with streams.behind(digest.update) as write:
        yield write
    digests[name] = digest.hexdigest()


def excess_over(limits: Limits, files: int, size: int) -> str | None:
    if files > limits.files:
        return f"more than the limit of {limits.files} files and folders"
    if size > limits.bytes:
        return f"more than the limit of {limits.bytes} bytes"
    return None


def inode_of(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


def raw_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def text_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def show(name: str | Path) -> str:
    """A name that is safe to print: others chose it, control characters and all."""
    return repr(str(name))


class Names:
    """The files and folders of one archive so far, with the folders that their names imply."""

    def __init__(self) -> None:
        # Keyed by digest, so that long names cost no more memory than short ones.
        self._kinds: dict[bytes, Literal["file", "folder", "implied"]] = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def add(self, name: str, is_dir: bool) -> str | None:
        """Take the name, or say what is wrong with it."""
        raw = raw_name(name)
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
