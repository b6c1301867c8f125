"""Drains 10 and then 100 queued runs through the lab, and counts the courier's Slurm calls.

    .venv/bin/python bench/many_runs.py [--poll SECONDS] [LENGTH...]

It needs root. Calls are counted by wrappers on the courier's PATH, first while the partition is
down and then while the queue drains. The status is 1 if a run is lost or submitted twice, or if a
long queue gets a quarter more calls a minute than a short one, held or draining. Draining rates are
compared within the longest drain, since a short one is mostly start-up and tail.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import measure

from heldout_app.evaluator import run_plan
from heldout_app.home.home import Home
from heldout_app.progress import silent

COUNTING = Path("/run/lab/counting")
CALLS = COUNTING / "calls"
HELD_SECONDS = 15
IMAGES = {
    "model": "exec python3 -m http.server --bind 127.0.0.1 $HELDOUT_PORT",
    "harness": """echo '{"size": '$(wc -c </data/item)'}' >/out/metrics.json""",
}
PLAN = """
name = "many"
dataset.sealed = "item.sealed"
model = { image = "model.sif", routes = ["GET /"] }
harness.image = "harness.sif"
metrics.size = { min = 0, max = 10 }
"""


def heldout(*arguments: str) -> None:
    subprocess.run([measure.HELDOUT, *arguments], stdout=subprocess.DEVNULL, check=True)


def prepare(poll: float) -> None:
    site = Path("/run/lab/site.toml")
    site.write_text(site.read_text().replace("poll_seconds = 0.25", f"poll_seconds = {poll}"))
    Path("item").write_text("an item")
    allowed = ("--allow=swap", "--allow=core-dumps", "--allow=visible-processes")
    heldout("seal", "item", "-o", "item.sealed", *allowed)
    COUNTING.mkdir(0o755)
    CALLS.touch()
    CALLS.chmod(0o666)
    for name in ("sbatch", "scancel", "scontrol", "squeue"):
        script(COUNTING / name, f'echo {name} >>{CALLS}; exec {shutil.which(name)} "$@"')
    for name, line in IMAGES.items():
        script(Path(name, "run"), line)
        heldout("build", name, "-o", f"{name}.sif")
    Path("plan.toml").write_text(PLAN)


def script(path: Path, line: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def calls() -> Counter[str]:
    return Counter(CALLS.read_text().split())


def partition(state: str) -> None:
    subprocess.run(["scontrol", "update", "PartitionName=heldout", f"State={state}"], check=True)


def drain(home: Home, length: int) -> tuple[bool, float, float]:
    """Whether each run succeeded with one job; calls a minute held; early over late draining."""
    partition("DOWN")
    CALLS.write_text("")
    numbers = [run_plan.submit(home, Path("plan.toml").absolute(), silent) for _ in range(length)]
    env = os.environ | {"PATH": f"{COUNTING}:{os.environ['PATH']}"}
    command = [measure.HELDOUT, "courier", "--until-idle"]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as courier:
        last = numbers[min(length, home.site.max_jobs) - 1]
        while courier.poll() is None and not home.view.status(last).job:
            time.sleep(0.2)
        before = calls().total()
        time.sleep(HELD_SECONDS)
        held, started = calls(), time.monotonic()
        partition("UP")
        passed: dict[int, tuple[float, int]] = {}  # by runs still open: the time, and the calls
        while courier.poll() is None:
            left = home.plane.ledger.db.one("SELECT count(*) FROM runs WHERE outcome IS NULL")
            for mark in range(left, length):
                passed.setdefault(mark, (time.monotonic(), calls().total()))
            time.sleep(0.2)
    minutes, made = (time.monotonic() - started) / 60, calls()
    ended = Counter(run_plan.fetch(home, n, Path("run.zip")).reason or "succeeded" for n in numbers)
    # The first submissions belong to the drain, or a short queue would seem to cost less a run.
    draining = made.total() - held["squeue"]
    rates = (held.total() - before) * 60 / HELD_SECONDS, draining / minutes
    each = (made.total() - made["squeue"]) / length
    early, late = ((length * high // 10, length * low // 10) for high, low in ((9, 6), (5, 2)))
    steady = [
        (passed[low][1] - passed[high][1]) * 60 / (passed[low][0] - passed[high][0])
        for high, low in (early, late)
    ]
    print(
        f"{length} runs: verified {dict(ended)} in {minutes * 60:.0f} s, with {dict(made)}\n"
        f"  Slurm calls a minute: {rates[0]:.0f} held, {rates[1]:.0f} draining; {each:.1f} a run\n"
        f"  draining from {early[0]} to {early[1]} open runs: {steady[0]:.0f}; "
        f"from {late[0]} to {late[1]}: {steady[1]:.0f}",
        flush=True,
    )
    return ended["succeeded"] == made["sbatch"] == length, rates[0], steady[0] / steady[1]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", nargs="*", type=int, default=[10, 100], metavar="LENGTH")
    parser.add_argument("--poll", type=float, default=1.0, metavar="SECONDS")
    parser.add_argument("--inside-lab", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside_lab:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HELDOUT_HOME"] = f"{folder}/home"
            again = [sys.executable, os.path.abspath(__file__), "--inside-lab", *sys.argv[1:]]
            return subprocess.call([measure.HELDOUT, "lab", "--", *again], cwd=folder) == 0
    prepare(options.poll)
    print(f"poll_seconds {options.poll}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    home = Home()
    rows = [drain(home, length) for length in sorted(options.lengths)]
    flat = rows[-1][1] <= 1.25 * rows[0][1] and rows[-1][2] <= 1.25
    return flat and all(row[0] for row in rows)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
