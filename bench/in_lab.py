"""Runs a benchmark inside a lab of its own, and sets up an evaluation there."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import measure

from heldout_images import images
from heldout_simulate.lab import layout

MODEL = """#!/usr/bin/env python3
import http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(SECONDS)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
http.server.HTTPServer(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
"""
PLAN = """name = "bench"
dataset.sealed = "data.sealed"
model = { image = "model.sif", routes = ["POST /predict"] }
harness.image = "harness.sif"
metrics.right = { min = 0, max = 1000000, decimals = 0 }
"""
AS_SUBMITTER = ["sudo", "-n", "-u", layout.JOB_ACCOUNT]
_INSIDE = "HELDOUT_BENCH_IN_LAB"


def run(compare: Callable[[], bool], *options: str) -> int:
    """Start this program again in a lab, and there call `compare` in a folder that nodes see."""
    if _INSIDE in os.environ:
        with tempfile.TemporaryDirectory(dir=layout.SHARED) as folder:
            os.umask(0o022)
            os.chmod(folder, 0o755)
            os.chdir(folder)
            return 0 if compare() else 1
    with tempfile.TemporaryDirectory() as home:
        again = [sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:]]
        env = os.environ | {"HELDOUT_HOME": home, _INSIDE: "1"}
        return subprocess.call([measure.HELDOUT, "lab", *options, "--", *again], env=env)


def prepare(seconds: float, harness: str | None, items: str, plan: str) -> None:
    """Build a model that echoes each call after so many seconds, seal the items, and check."""
    programs = {"model": MODEL.replace("SECONDS", str(seconds)), "harness": harness}
    for name, program in programs.items():
        if program:
            Path(name).mkdir()
            Path(name, "run").write_text(program)
            Path(name, "run").chmod(0o755)
            images.build(Path(name), Path(f"{name}.sif"))
    Path("data").mkdir()
    Path("data/items").write_text(items)
    Path("plan.toml").write_text(plan)
    allow = [f"--allow={name}" for name in ("swap", "core-dumps", "visible-processes")]
    measure.seconds([measure.HELDOUT, "seal", "data", "-o", "data.sealed", *allow])
    measure.seconds([measure.HELDOUT, "check", "plan.toml"])
