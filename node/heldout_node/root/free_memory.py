"""Overwrites the node's free memory after a run, where the centre has asked for that.

A child process takes free pages, which the kernel zeroes as it hands them out, and then ends. It
leaves the kernel's reserves alone, so this lessens what stays in RAM and does not rule it out.
"""

import mmap
import os
import re
import sys
import time
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

SECONDS = 120  # some sites end an epilog after 300 s
_STEP = 8 << 20
_MARGIN = 16 << 20  # and a hundredth of the node's memory, for whatever else runs meanwhile


def overwrite(config: Path, alone: Callable[[], bool]) -> int | None:
    """Return the percentage of free memory that was overwritten, or None if the site asks for none.

    It stops as soon as `alone` says that another job is on the node.
    """
    with suppress(OSError, ValueError):  # the runner refuses every run under a damaged file
        settings = tomllib.loads((config / "node-policy.toml").read_text())
        if settings.get("overwrite_free_memory") is True:
            return _in_child(alone)
    return None


def _in_child(alone: Callable[[], bool]) -> int:
    try:
        if confined():
            raise OSError("the epilog may use only a part of the node's memory")
        if (pid := os.fork()) == 0:
            percent = 0
            try:
                # Should another process want the last free page, the kernel ends this one.
                Path("/proc/self/oom_score_adj").write_text("1000")
                percent = _take_free_pages(alone)
            finally:
                os._exit(percent)
        return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)
    except OSError as error:
        print(f"heldout: free memory is not overwritten: {error}", file=sys.stderr)
        return 0


def _take_free_pages(alone: Callable[[], bool]) -> int:
    deadline, memory = time.monotonic() + SECONDS, _meminfo()
    marks = re.findall(r"^ +high +(\d+)$", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    # Below its zones' high marks, the kernel starts to take memory from others.
    reserve = sum(map(int, marks)) * mmap.PAGESIZE + _MARGIN + memory["MemTotal"] // 100
    held: list[mmap.mmap] = []
    with suppress(OSError):  # such as a kernel that does not overcommit
        while min(_meminfo()["MemFree"], memory["MemFree"] - len(held) * _STEP) > reserve + _STEP:
            if time.monotonic() > deadline or not alone():
                break
            held.append(mmap.mmap(-1, _STEP, mmap.MAP_PRIVATE))
            held[-1][:: mmap.PAGESIZE] = bytes(_STEP // mmap.PAGESIZE)
    return 100 * len(held) * _STEP // memory["MemFree"]


def _meminfo() -> dict[str, int]:
    found = re.findall(r"(Mem\w+): +(\d+) kB", Path("/proc/meminfo").read_text())
    return {name: int(kilobytes) * 1024 for name, kilobytes in found}


def confined(root: Path = Path("/")) -> bool:
    """Whether a cgroup's limit, or a choice of memory banks, applies to this process.

    It would then run out of memory while the node still had some, and might take slurmd with it.
    """
    banks = root / "sys/devices/system/node/has_memory"
    allowed = re.findall(r"Mems_allowed_list:\s*(\S+)", (root / "proc/self/status").read_text())
    if allowed and banks.exists() and allowed != banks.read_text().split():
        return True
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        for folder in (Path(cgroup), *Path(cgroup).parents):
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
                file = root / f"sys/fs/cgroup/{controllers}{folder}/{name}"
                # Version 1 writes "no limit" as nearly 2**63.
                if file.exists() and re.fullmatch(r"\d{1,18}\n", file.read_text()):
                    return True
    return False
