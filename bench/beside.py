"""Measures ours beside what a user would use instead, and prints one row of the comparison."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from heldout_images import tools

Sample = Callable[[], float]


def in_turn(ours: Sample, theirs: Sample, rounds: int) -> tuple[list[float], list[float]]:
    """The side that goes first changes each round, so that drift in the machine hits both."""
    found: tuple[list[float], list[float]] = [], []
    for round in range(rounds):
        for side in (round % 2, 1 - round % 2):
            found[side].append((ours, theirs)[side]())
    return found


def timer(note: str) -> list[str | Path]:
    """Runs a command and notes its peak in KiB. Started by us, it would count our size too."""
    return [tools.program("time", "time"), "--format=%M", f"--output={note}"]


def megabytes(command: Sequence[str | Path]) -> float:
    """The peak resident size of the command's largest process, by the kernel's count."""
    with tempfile.NamedTemporaryFile("r") as note:
        timed = [*timer(note.name), *command]
        subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        return int(note.read()) * 1024 / 1e6


def report(
    work: str,
    peer: str,
    samples: tuple[Sequence[float], Sequence[float]],
    unit: str,
    target: float,
    *,
    at_least: bool = False,
    memory: tuple[float | None, float | None] = (None, None),
) -> bool:
    """True if the ratio of the medians meets the target."""
    ratio = median(samples[0]) / median(samples[1])
    met = ratio >= target if at_least else ratio <= target
    bound = f"at {'least' if at_least else 'most'} {target:g}"
    print(f"{work}: {ratio:.3g} times ({bound}): {'met' if met else 'MISSED'}")
    for name, values, peak in zip(("heldout", peer), samples, memory, strict=True):
        spread = f"({min(values):.4g} to {max(values):.4g}, n={len(values)})"
        size = "" if peak is None else f", peak {peak:.0f} MB"
        print(f"    {name}: {median(values):.4g} {unit} {spread}{size}", flush=True)
    return met
