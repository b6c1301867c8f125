"""Times `heldout check` on a large sealed CSV file, beside a bare pass of `csv.reader`.

    .venv/bin/python bench/check.py [--rows N] [--repeats N]

Both sides are whole processes. The status is 1 if a target is missed.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import measure

TARGET_RATIO, TARGET_MB = 5, 300
BARE = "import csv\nfor row in csv.reader(open('data.csv', newline='', encoding='utf-8')): pass"
PLAN = """
name = "check"
dataset = { sealed = "data.sealed" }
model = { image = "model", routes = ["POST /invocations"], protocol = "mlflow" }
harness = { builtin = { input = "text", label = "label" } }
limits = { calls = 100_000_000, out_bytes = "8G" }
"""


def prepare(rows: int) -> None:
    """Seal a table of short reviews, of which some need quotes."""
    draw = random.Random(0)
    words = ["film", "plot", "warm,", "café", "dull", "acting", "the", "a", "surprising", "was"]
    with open("data.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for at in range(rows):
            writer.writerow([at, " ".join(draw.choices(words, k=14)), draw.choice(["pos", "neg"])])
    Path("plan.toml").write_text(PLAN)
    Path("model").mkdir()
    Path("model/run").write_text("#!/bin/sh\n")
    Path("model/run").chmod(0o755)
    seal = ["seal", "data.csv", "-o", "data.sealed", "--allow", "swap", "--allow", "core-dumps"]
    for command in (["init"], seal):
        subprocess.run([measure.HELDOUT, *command], capture_output=True, check=True)


def once(command: list[str]) -> tuple[float, float, float]:
    """The command's seconds on the clock and on the CPU, and its peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="heldout-bench-") as name:
        os.chdir(name)
        os.environ["HELDOUT_HOME"] = f"{name}/home"
        prepare(options.rows)
        size = Path("data.csv").stat().st_size / 1e6
        print(f"{options.rows:,} rows, {size:.0f} MB; load average: {os.getloadavg()[0]:.1f}")
        rounds = [
            (once([measure.HELDOUT, "check", "plan.toml"]), once([sys.executable, "-c", BARE]))
            for _ in range(options.repeats)
        ]
    met = []
    for at, clock in enumerate(("wall", "CPU")):
        for side, times in zip(("check", "csv.reader"), zip(*rounds, strict=True), strict=True):
            found = [one[at] for one in times]
            print(f"  {side} {clock} {median(found):.2f} s ({min(found):.2f} to {max(found):.2f})")
        ratios = [ours[at] / bare[at] for ours, bare in rounds]
        met.append(measure.row(f"ratio of {clock} time", ratios, "", TARGET_RATIO))
    met.append(measure.row("peak memory", [ours[2] for ours, _ in rounds], "MB", TARGET_MB))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
