"""Fresh sandboxes in a real run in the lab, beside a bare `apptainer exec`.

    .venv/bin/python bench/sandboxes.py [--count N]

It needs root. A harness takes one sandbox after another, and times each from asking for it to the
end of its first command. The runner's memory is sampled meanwhile.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import beside
import in_lab
import measure
import psutil

from heldout.shipped import CONTAINERS
from heldout_simulate.lab import layout

USES = """
import time
seconds = []
for _ in range(int(open("/data/items").read())):
    started = time.perf_counter()
    with Sandbox() as sandbox:
        assert sandbox.run(["true"]).status == 0
        seconds.append(time.perf_counter() - started)
    time.sleep(0.15)  # the last one is removed meanwhile
json.dump(seconds, open("/out/seconds.json", "w"))
json.dump({"right": len(seconds)}, open("/out/metrics.json", "w"))
"""
PLAN = in_lab.PLAN + 'sandbox = { image = "model.sif", at_once = 2 }\nlimits.seconds = 7200\n'


def bare() -> float:
    command = [layout.APPTAINER, "--quiet", "exec", "--userns", "model.sif", "true"]
    return measure.seconds([*map(str, command)])


def runner_megabytes() -> float | None:
    """The size of the process that serves the sandboxes, once it does."""
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            if "runner" in (process.info["cmdline"] or ()) and process.num_threads() > 2:
                return float(process.memory_info().rss / 1e6)
    return None


def compare(count: int) -> bool:
    client = (CONTAINERS / "heldout_sandbox.py").read_text()
    in_lab.prepare(0, f"#!/usr/bin/env python3\n{client}{USES}", str(count), PLAN)
    theirs, sizes = [], []
    command = [measure.HELDOUT, "run", "plan.toml", "--bundle=run.zip"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            if size := runner_megabytes():  # meanwhile, so that any other load hits both sides
                sizes.append(size)
                theirs.append(bare())
            time.sleep(3)
    if run.returncode:
        sys.exit("the run went wrong")
    measure.seconds([measure.HELDOUT, "open", "run.zip", "-o", "opened"])
    ours = json.loads(Path("opened/out/seconds.json").read_text())[1:]  # the first was there before
    samples = [1000 * each for each in ours], [1000 * each for each in theirs]
    quick = beside.report("A fresh sandbox's first command", "apptainer exec", samples, "ms", 1.25)
    tenth = max(1, len(sizes) // 10)
    ends = sizes[-tenth:], sizes[tenth : 2 * tenth]
    work = f"The runner's memory at the end of {count} sandboxes"
    return beside.report(work, "in their second tenth", ends, "MB", 1.05) and quick


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    return in_lab.run(lambda: compare(options.count))


if __name__ == "__main__":
    sys.exit(main())
