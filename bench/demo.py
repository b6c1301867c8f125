"""Times the warm demo, and reports the peak memory of each of heldout's processes.

    .venv/bin/python bench/demo.py [--runs N] [simulator | lab]

The lab needs root. The status is 1 if a median misses its target.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile

import measure

DEMO = [measure.HELDOUT, "demo"]
TARGET_SECONDS = {"simulator": 5, "lab": 15}
TARGET_MEGABYTES = 150
# The simulated node forks these, each from the one before, under one command line.
FORKS = ["simulated node", "prolog and epilog", "job", "runner"]
EXPECTED = {
    "simulator": {"command line", *FORKS, "relay"},
    "lab": {"command line", "prolog", "job", "runner", "relay", "epilog"},
}


def name(lineage: list[str]) -> str | None:
    line = lineage[-1]
    program, _, arguments = line.partition(" ")
    if "python" not in os.path.basename(program):
        return None
    if "-m heldout_simulate.node" in arguments:
        return FORKS[min(lineage.count(line), len(FORKS)) - 1]
    if arguments.startswith(" ".join(DEMO)):
        return "command line"
    found = re.search(r"main\(\)\) (prolog|job|runner|epilog) |start\.py (relay|probe) ", arguments)
    return found and (found[1] or found[2])


def bench(site: str, runs: int) -> bool:
    print(f"{site}: median (range), {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    measure.seconds(DEMO)  # makes the home, and in the lab the images
    times = [measure.seconds(DEMO) for _ in range(runs)]
    met = [measure.row("warm demo", times, "s", TARGET_SECONDS[site])]
    top = 1 if site == "lab" else os.getpid()  # the lab has a PID namespace of its own
    samples = [measure.peak_megabytes(DEMO, name, top) for _ in range(runs)]
    seen = set().union(*samples)
    for process in sorted(seen):
        peaks = [sample[process] for sample in samples if process in sample]
        met.append(measure.row(f"peak of {process}", peaks, "MB", TARGET_MEGABYTES))
    if unseen := EXPECTED[site] - seen:
        sys.exit(f"never saw {', '.join(sorted(unseen))}: have their command lines changed?")
    return all(met)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("site", nargs="?", choices=list(TARGET_SECONDS), help="default: both")
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--inside-lab", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside_lab:
        return bench("lab", options.runs)
    with tempfile.TemporaryDirectory() as home:
        os.environ["HELDOUT_HOME"] = home
        met = options.site == "lab" or bench("simulator", options.runs)
        if options.site != "simulator":
            again = [sys.executable, __file__, "--inside-lab", f"--runs={options.runs}"]
            met &= subprocess.call([measure.HELDOUT, "lab", "--", *again]) == 0
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
