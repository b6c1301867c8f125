"""Reads which control groups a process is in. Slurm limits and ends a job through its own."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from heldout.encoding import sha256

_OWN = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def of(pid: int | str) -> str:
    """A digest that is equal for two threads if they are in the same group of each hierarchy."""
    return sha256(Path(f"/proc/{pid}/cgroup").read_bytes())


def memory_limit(own: Path = _OWN, root: Path = _ROOT) -> int | None:
    """The tightest limit that the kernel sets on our group's memory, or on a group above it."""
    texts = _texts(own, root, ("memory.max", "memory.limit_in_bytes"))
    return min((int(text) for text in texts if text.strip().isdigit()), default=None)


def memory_kills(own: Path = _OWN, root: Path = _ROOT) -> int:
    """How many of our own group's processes the kernel has ended for want of memory."""
    nearest = next(_texts(own, root, ("memory.events", "memory.oom_control")), "")
    return sum(map(int, re.findall(r"^oom_kill (\d+)$", nearest, re.MULTILINE)))


def _texts(own: Path, root: Path, names: tuple[str, str]) -> Iterator[str]:
    """A file of our memory group and of each above it, by its names in versions 2 and 1."""
    for line in own.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group, name = Path(path.lstrip("/")), names[bool(controllers)]
        for folder in (group, *group.parents):
            with suppress(OSError):
                yield (root / controllers / folder / name).read_text()
