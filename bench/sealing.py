"""Seals a 5 GiB folder and one of 100,000 small files, and opens each on the node in a run.

    .venv/bin/python bench/sealing.py [--data large | many] [simulator | lab]

Needs 20 GiB free in $TMPDIR and 6 GiB of memory. The lab needs root. Each step is done twice: once
timed, once with its memory sampled. The status is 1 if a process misses the memory target.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import demo
import measure

TARGET_MEGABYTES = 200
SHAPES = {"large": (5, 1 << 30), "many": (100_000, 1000)}  # files, and bytes in each
ANY_HOST = ["--allow", "swap", "--allow", "core-dumps"]  # the data is no secret

MODEL = """
import os, socket, time
listener = socket.create_server(("127.0.0.1", int(os.environ["HELDOUT_PORT"])))
time.sleep(3600)
"""
# The plan admits one value for each metric, so the run fails unless all the data has arrived.
HARNESS = """
import json, os
sizes = [os.path.getsize(f"{at}/{name}") for at, _, names in os.walk("/data") for name in names]
with open("/out/metrics.json", "w") as out:
    json.dump({"files": len(sizes), "bytes": sum(sizes)}, out)
"""
PLAN = """
name = "sealing"
dataset.sealed = "data.sealed"
model = {{ image = "{model}", routes = ["POST /predict"] }}
harness.image = "{harness}"
metrics.files = {{ min = {files}, max = {files} }}
metrics.bytes = {{ min = {size}, max = {size} }}
"""


def name(lineage: list[str]) -> str | None:
    if re.match(rf"\S+ {re.escape(measure.HELDOUT)} (seal|run) ", lineage[-1]):
        return "command line"
    return demo.name(lineage)


def write_data(folder: Path, files: int, size: int) -> None:
    block = os.urandom(min(size, 1 << 20))  # nothing compresses, so one block will do
    for number in range(files):
        path = folder / f"class-{number % 100:02}" / f"item-{number:06}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines([block] * (size // len(block)))


def image(folder: Path, program: str, site: str) -> Path:
    folder.mkdir()
    (folder / "run").write_text("#!/usr/bin/env python3" + program)
    (folder / "run").chmod(0o755)
    if site == "simulator":
        return folder
    measure.seconds([measure.HELDOUT, "build", str(folder), "-o", f"{folder}.sif"])
    return folder.with_suffix(".sif")


def step(what: str, command: list[str], output: Path, top: int, expected: set[str]) -> bool:
    print(f"  {what:<26}{measure.seconds(command):6.1f} s", flush=True)
    output.unlink()
    peaks = measure.peak_megabytes(command, name, top)
    if unseen := expected - peaks.keys():
        sys.exit(f"never saw {', '.join(sorted(unseen))}: have their command lines changed?")
    met = [measure.row(f"  {n}", [peaks[n]], "MB", TARGET_MEGABYTES) for n in sorted(peaks)]
    return all(met)


def bench(site: str, shape: str, folder: Path) -> bool:
    files, size = SHAPES[shape]
    data, sealed = folder / "data", folder / "data.sealed"
    plan, bundle = folder / "plan.toml", folder / "bundle.zip"
    write_data(data, files, size)
    model, harness = image(folder / "model", MODEL, site), image(folder / "harness", HARNESS, site)
    plan.write_text(PLAN.format(model=model, harness=harness, files=files, size=files * size))
    machine = f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    print(f"{site}: {files:,} files of {size:,} bytes, {machine}", flush=True)
    top = 1 if site == "lab" else os.getpid()  # the lab has a PID namespace of its own
    seal = [measure.HELDOUT, "seal", str(data), "-o", str(sealed), *ANY_HOST]
    run = [measure.HELDOUT, "run", str(plan), "--bundle", str(bundle)]
    met = step("seal", seal, sealed, top, {"command line"})
    return step("whole run", run, bundle, top, demo.EXPECTED[site]) and met


def bench_all(site: str, shapes: list[str]) -> bool:
    met = True
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            met &= bench(site, shape, Path(folder))
    return met


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("site", nargs="?", choices=list(demo.EXPECTED), help="default: both")
    parser.add_argument("--data", action="append", choices=list(SHAPES), help="default: both")
    parser.add_argument("--inside-lab", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    shapes = options.data or list(SHAPES)
    if options.inside_lab:
        return bench_all("lab", shapes)
    met = True
    for site in [options.site] if options.site else ["simulator", "lab"]:
        with tempfile.TemporaryDirectory() as home:
            os.environ["HELDOUT_HOME"] = home
            if site == "simulator":
                measure.seconds([measure.HELDOUT, "init"])
                met &= bench_all(site, shapes)
            else:
                again = [sys.executable, __file__, "--inside-lab", *(f"--data={s}" for s in shapes)]
                met &= subprocess.call([measure.HELDOUT, "lab", "--", *again]) == 0
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
