"""The time that weights add to a run in the lab, beside a copy into a tmpfs and one SHA-256.

    .venv/bin/python bench/weights.py [--mib 4096] [--rounds 3]

It needs root, and twice the weights' size both on disk and in memory. The weights are four files.
The extra time is that of a whole `heldout run`, less that of the same run without them. Everything
is done again at a tenth of the size, in twice as many rounds.
"""

import argparse
import os
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import beside
import data
import in_lab
import measure
import sealing

from heldout_app.evaluator import known_digests
from heldout_simulate.lab import layout

FILES = 4
HARNESS = """#!/usr/bin/env python3
open("/out/metrics.json", "w").write('{"right": 1}')
"""
WITH_WEIGHTS = in_lab.PLAN.replace("routes =", 'inputs.weights = "weights", routes =')


@dataclass
class Samples:
    first: list[float] = field(default_factory=list)
    repeat: list[float] = field(default_factory=list)
    copied: list[float] = field(default_factory=list)
    peaks: dict[str, float] = field(default_factory=dict)


def run(plan: str) -> list[str]:
    return [measure.HELDOUT, "run", plan, "--bundle=run.zip"]


def seconds(plan: str) -> float:
    measure.wait_a_random_moment()
    return measure.seconds(run(plan))


def new_weights(mib: int) -> None:
    """Weights that neither the home nor the spool has seen, in the page cache and on disk."""
    for blob in (layout.SPOOL / "blobs").iterdir():
        if blob.stat().st_size > 100 * data.MIB:
            data.discard(blob)
    for number in range(FILES):
        data.filled(Path("weights", str(number)), mib // FILES)
    time.sleep(known_digests.SETTLED_SECONDS)


def copy_and_hash() -> float:
    with data.tmpfs(Path("memory")) as memory:
        started = time.perf_counter()
        measure.seconds(["cp", "-r", "weights", str(memory)])
        for path in (memory / "weights").iterdir():
            data.digest(path)
        return time.perf_counter() - started


def sample(mib: int, rounds: int) -> Samples:
    found, without = Samples(), median(seconds("plan.toml") for _ in range(5))
    for _ in range(rounds):
        new_weights(mib)
        found.first.append(seconds("weights.toml") - without)
        found.copied.append(copy_and_hash())
        found.repeat.append(seconds("weights.toml") - without)
    new_weights(mib)
    found.peaks = measure.peak_megabytes(run("weights.toml"), sealing.name, top=1)
    return found


def compare(mib: int, rounds: int) -> bool:
    in_lab.prepare(0, HARNESS, "item\n", in_lab.PLAN)
    Path("weights.toml").write_text(WITH_WEIGHTS)
    Path("weights").mkdir()
    measure.seconds(run("plan.toml"))  # sends the images
    whole, tenth = sample(mib, rounds), sample(mib // 10, 2 * rounds)
    shutil.rmtree("weights")
    peer, size, met = "cp, then SHA-256", data.gib(mib), []
    for kind, large, small, target in (
        ("repeat", whole.repeat, tenth.repeat, 0.8),
        ("first", whole.first, tenth.first, 2),
    ):
        work = f"Extra time for {size} of weights, {kind} run"
        met.append(beside.report(work, peer, (large, whole.copied), "s", target))
        met.append(beside.report(work, "a tenth of the size", (large, small), "s", 10))
    growth = median(whole.copied) / median(tenth.copied)
    print(f"{peer} takes {growth:.3g} times as long as for a tenth. Peak memory, and for a tenth:")
    for process in ("command line", "job", "runner"):
        print(f"    {process}: {whole.peaks[process]:.0f} MB, {tenth.peaks[process]:.0f} MB")
        met.append(whole.peaks[process] < 1.1 * tenth.peaks[process])
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    data.require(os.geteuid() == 0, "run this as root: it starts a lab")
    return in_lab.run(lambda: compare(options.mib, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
