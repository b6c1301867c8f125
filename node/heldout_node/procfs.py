"""Reads /proc. A process can end at any moment, so callers expect `GONE`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

GONE = (FileNotFoundError, ProcessLookupError)


class Mount(NamedTuple):
    """One line of a `mountinfo` file."""

    id: int
    device: int
    root: str
    target: str
    type: str
    source: str
    options: list[str]  # the mount's, then its file system's


def fields(path: str) -> dict[str, list[str]]:
    """Read a file of `Name: values` lines, such as `status` or `meminfo`."""
    with open(path, "rb") as file:
        # Not splitlines: a process chooses its own name, and only its newlines are escaped.
        lines = file.read().decode("latin-1").split("\n")
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def processes() -> Iterator[tuple[int, dict[str, list[str]]]]:
    """Yield the pid and the `status` fields of each process that we may see."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            yield int(name), fields(f"/proc/{name}/status")
        except (*GONE, PermissionError):
            continue


def mounts(pid: int | str = "self") -> list[Mount]:
    """List the mounts that a process sees, with their targets relative to its root."""
    found = []
    for line in os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes()).split("\n")[:-1]:
        words = line.split(" ")
        kind, source, options = words[words.index("-", 6) + 1 :][:3]
        device = os.makedev(*map(int, words[2].split(":")))
        root, target = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), w) for w in words[3:5])
        both = f"{words[5]},{options}".split(",")
        found.append(Mount(int(words[0]), device, root, target, kind, source, both))
    return found


def outer_uid(uid: int) -> int:
    """Return the number that `uid` has outside this user namespace."""
    for line in Path("/proc/self/uid_map").read_text().splitlines():
        inner, outer, count = map(int, line.split())
        if inner <= uid < inner + count:
            return outer + uid - inner
    return 0  # unmapped, so not one of ours: report the uid that no check accepts
