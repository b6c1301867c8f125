"""Reads which control groups a process is in. Slurm limits and ends a job through its own."""

from contextlib import suppress
from pathlib import Path

from heldout.encoding import sha256

_ROOT = Path("/sys/fs/cgroup")


def of(pid: int | str) -> str:
    """A digest that is equal for two threads if they are in the same group of each hierarchy."""
    return sha256(Path(f"/proc/{pid}/cgroup").read_bytes())


def memory_limit(own: Path = Path("/proc/self/cgroup"), root: Path = _ROOT) -> int | None:
    """The tightest limit that the kernel sets on our group's memory, or on a group above it."""
    limits = []
    for line in own.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, name = root, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = root / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # "max" is no number, and no limit
                limits.append(int((top / folder / name).read_text()))
    return min(limits, default=None)
