"""A 60 s evaluation in the lab, beside the same images under bare sbatch and apptainer run.

    .venv/bin/python bench/evaluation.py [--calls N] [--rounds N]

It needs root. The work is fixed: calls of 1 KiB, one after another, to a model that takes 100 ms.
heldout's time is the whole of `heldout run`, which ends with a verified bundle.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import beside
import in_lab
import measure

from heldout_simulate.lab import layout

HARNESS = """#!/usr/bin/env python3
import http.client, json, os, time
link = http.client.HTTPConnection(os.environ["HELDOUT_MODEL_URL"].removeprefix("http://"))
while not link.sock:
    try:
        link.connect()
    except ConnectionRefusedError:
        time.sleep(0.01)
right = 0
for item in open("/data/items", "rb"):
    link.request("POST", "/predict", item)
    right += link.getresponse().read() == item
json.dump({"right": right}, open("/out/metrics.json", "w"))
"""
BARE = f"""#!/bin/sh
run="{layout.APPTAINER} --quiet run --userns"
$run --env HELDOUT_PORT=8000 model.sif &
$run --env HELDOUT_MODEL_URL=http://127.0.0.1:8000 --bind data:/data,out:/out harness.sif
kill $!
"""


def prepare(calls: int) -> None:
    in_lab.prepare(0.1, HARNESS, "".join(f"{n:01023}\n" for n in range(calls)), in_lab.PLAN)
    Path("out").mkdir()
    Path("out").chmod(0o777)
    Path("bare.sh").write_text(BARE)


def attested(calls: int, peaks: list[float]) -> float:
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [*beside.timer(peak.name), measure.HELDOUT, "run", "plan.toml", "--json"]
        measure.wait_a_random_moment()
        started = time.perf_counter()
        said = subprocess.check_output([*command, "--bundle=run.zip"], stderr=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        peaks.append(int(peak.read()) * 1024 / 1e6)
    if json.loads(said)["metrics"] != {"right": calls}:
        sys.exit(f"the run went wrong: {said.decode()}")
    return seconds


def bare(calls: int) -> float:
    """Not `sbatch --wait`, which looks only every few seconds."""
    Path("out/metrics.json").unlink(missing_ok=True)
    options = ["--parsable", "--exclusive", "--partition=heldout", "--output=out/log"]
    measure.wait_a_random_moment()
    started = time.perf_counter()
    job = subprocess.check_output([*in_lab.AS_SUBMITTER, "sbatch", *options, "bare.sh"], text=True)
    while subprocess.check_output(["squeue", "--noheader", f"--job={job.strip()}"]):
        time.sleep(0.05 if Path("out/metrics.json").exists() else 0.25)
    seconds = time.perf_counter() - started
    if json.loads(Path("out/metrics.json").read_text()) != {"right": calls}:
        sys.exit(f"the bare job went wrong: {Path('out/log').read_text()}")
    return seconds


def compare(calls: int, rounds: int) -> bool:
    peaks: list[float] = []
    prepare(calls)
    samples = beside.in_turn(lambda: attested(calls, peaks), lambda: bare(calls), rounds)
    work = f"A {calls / 10:g} s evaluation"
    return beside.report(
        work, "sbatch and apptainer", samples, "s", 1.03, memory=(max(peaks), None)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    beside.timer("")  # the lab has no way to fetch it
    return in_lab.run(lambda: compare(options.calls, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
