"""What the benchmarks share: wall time, the peak memory of a tree of processes, and a table."""

import ctypes
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

HELDOUT = str(Path(sys.executable).with_name("heldout"))
# The command lines from the top of the tree down to one process, to its name if it is wanted.
Namer = Callable[[list[str]], str | None]

_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.002


def seconds(command: Sequence[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def wait_a_random_moment() -> None:
    """The lab's Slurm starts jobs once a second, and runs in a row would fall into step with it."""
    time.sleep(random.random())


def peak_megabytes(command: Sequence[str], name: Namer, top: int) -> dict[str, float]:
    """The highest resident size, by name, of the processes under `top` while `command` runs.

    This samples the kernel's high-water mark, so only growth in a process's last few
    milliseconds is missed. Sampling takes a core: do not time the same run.
    """
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in the tree
    peaks: dict[str, float] = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for lineage, size in _tree(top, []):
                if found := name(lineage):
                    peaks[found] = max(peaks.get(found, 0), size / 1e6)
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peaks


def _tree(pid: int, above: list[str]) -> Iterator[tuple[list[str], int]]:
    with suppress(OSError):  # it has ended
        folder = Path("/proc", str(pid))
        lineage = [*above, os.fsdecode((folder / "cmdline").read_bytes()).replace("\0", " ")]
        if peak := re.search(rb"VmHWM:\s+(\d+)", (folder / "status").read_bytes()):
            yield lineage, int(peak[1]) * 1024
        for thread in (folder / "task").iterdir():
            for child in (thread / "children").read_text().split():
                yield from _tree(int(child), lineage)


def row(what: str, values: Sequence[float], unit: str, target: float) -> bool:
    """Print the median and the range. True if the median meets the target."""
    middle = median(values)
    spread = f"({min(values):.1f} to {max(values):.1f}, n={len(values)})"
    verdict = "met" if middle <= target else "MISSED"
    print(
        f"  {what:<26}{middle:6.1f} {unit:<3}{spread:<24}target {target:g}: {verdict}", flush=True
    )
    return middle <= target
