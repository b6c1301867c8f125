"""A 60 s evaluation in the lab, beside the same images under bare sbatch and apptainer run.

    .venv/bin/python bench/evaluation.py [--calls N] [--rounds N]

It needs root. The work is fixed: calls of 1 KiB, one after another, to a model that takes 100 ms.
heldout's time is the whole of `heldout run`, which ends with a verified bundle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import beside
import measure

from heldout_images import images
from heldout_simulate.lab import layout

MODEL = """#!/usr/bin/env python3
import http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.1)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
http.server.HTTPServer(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
"""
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
PLAN = """name = "bench"
dataset.sealed = "data.sealed"
model = { image = "model.sif", routes = ["POST /predict"] }
harness.image = "harness.sif"
metrics.right = { min = 0, max = 1000000, decimals = 0 }
"""
BARE = f"""#!/bin/sh
run="{layout.APPTAINER} --quiet run --userns"
$run --env HELDOUT_PORT=8000 model.sif &
$run --env HELDOUT_MODEL_URL=http://127.0.0.1:8000 --bind data:/data,out:/out harness.sif
kill $!
"""
AS_SUBMITTER = ["sudo", "-n", "-u", layout.JOB_ACCOUNT]


def prepare(calls: int) -> None:
    for name, program in (("model", MODEL), ("harness", HARNESS)):
        Path(name).mkdir()
        Path(name, "run").write_text(program)
        Path(name, "run").chmod(0o755)
        images.build(Path(name), Path(f"{name}.sif"))
    for name in ("data", "out"):
        Path(name).mkdir()
    Path("out").chmod(0o777)
    Path("data/items").write_text("".join(f"{n:01023}\n" for n in range(calls)))
    Path("plan.toml").write_text(PLAN)
    Path("bare.sh").write_text(BARE)
    allow = [f"--allow={name}" for name in ("swap", "core-dumps", "visible-processes")]
    measure.seconds([measure.HELDOUT, "seal", "data", "-o", "data.sealed", *allow])
    measure.seconds([measure.HELDOUT, "check", "plan.toml"])  # builds the relay's image, once


def attested(calls: int, peaks: list[float]) -> float:
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [*beside.timer(peak.name), measure.HELDOUT, "run", "plan.toml", "--json"]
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
    started = time.perf_counter()
    job = subprocess.check_output([*AS_SUBMITTER, "sbatch", *options, "bare.sh"], text=True)
    while subprocess.check_output(["squeue", "--noheader", f"--job={job.strip()}"]):
        time.sleep(0.05 if Path("out/metrics.json").exists() else 0.25)
    seconds = time.perf_counter() - started
    if json.loads(Path("out/metrics.json").read_text()) != {"right": calls}:
        sys.exit(f"the bare job went wrong: {Path('out/log').read_text()}")
    return seconds


def compare(calls: int, rounds: int) -> bool:
    peaks: list[float] = []
    with tempfile.TemporaryDirectory(dir=layout.SHARED) as folder:
        os.umask(0o022)
        os.chmod(folder, 0o755)
        os.chdir(folder)
        prepare(calls)
        samples = beside.in_turn(lambda: attested(calls, peaks), lambda: bare(calls), rounds)
    work = f"A {calls / 10:g} s evaluation"
    return beside.report(
        work, "sbatch and apptainer", samples, "s", 1.05, memory=(max(peaks), None)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside-lab", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside_lab:
        return 0 if compare(options.calls, options.rounds) else 1
    beside.timer("")  # the lab has no way to fetch it
    with tempfile.TemporaryDirectory() as home:
        again = [sys.executable, __file__, "--inside-lab", *sys.argv[1:]]
        lab = [measure.HELDOUT, "lab", "--", *again]
        return subprocess.call(lab, env=os.environ | {"HELDOUT_HOME": home})


if __name__ == "__main__":
    sys.exit(main())
