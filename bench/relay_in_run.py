"""A whole 1 KiB call in a real run in the lab, beside the same call through socat.

    .venv/bin/python bench/relay_in_run.py [--calls N] [--rounds N]

It needs root. The harness calls the model through the run's relay. In turn with that, it calls a
copy of the model through socat, both of which it starts in its own container.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import beside
import in_lab
import measure
import relay_ends as ends
import relay_ways as ways

from heldout_images import images, tools

MODEL = """#!/usr/bin/env python3
import os, socket, relay_ends
relay_ends.serve("stock", socket.create_server(("127.0.0.1", int(os.environ["HELDOUT_PORT"]))))
"""
HARNESS = """#!/usr/bin/env python3
import json, os, socket, subprocess, sys, relay_ends as ends
calls, rounds = json.load(open("/data/items"))
listener = socket.create_server(("127.0.0.1", 0))
subprocess.Popen([sys.executable, ends.__file__, "stock"], stdin=listener.fileno())
model = f"TCP:127.0.0.1:{listener.getsockname()[1]},nodelay"
for end in "UNIX-LISTEN:/tmp/socat,fork", "TCP-LISTEN:8000,bind=127.0.0.1,fork,nodelay":
    subprocess.Popen(["/app/socat", "-b65536", end, model], env={"LD_LIBRARY_PATH": "/app"})
port = int(os.environ["HELDOUT_MODEL_URL"].rpartition(":")[2])
ways = {
    "socket": (os.environ["HELDOUT_RELAY_SOCKET"], ends.once_listening("/tmp/socat")),
    "URL": (("127.0.0.1", port), ends.once_listening(("127.0.0.1", 8000))),
}
times = {name: ([], []) for name in ways}
for round in range(rounds):
    for name, addresses in ways.items():
        for side in round % 2, 1 - round % 2:
            time = ends.microseconds(ends.stock_call, addresses[side], ends.BLOCK[:1024], calls)
            times[name][side].append(time)
json.dump(times, open("/out/times.json", "w"))
json.dump({"right": 0}, open("/out/metrics.json", "w"))
"""


def socat_files() -> list[Path]:
    """The program, and the one library of its that the base image lacks."""
    root = tools.debian(["socat", "libwrap0"])
    return [root / "usr/bin/socat", *root.glob("usr/lib/*/libwrap.so.0")]


def build(name: str, program: str, *files: Path) -> None:
    Path(name).mkdir()
    Path(name, "run").write_text(program)
    Path(name, "run").chmod(0o755)
    for file in Path(ends.__file__), *files:
        shutil.copy(file, name)
    images.build(Path(name), Path(f"{name}.sif"))


def compare(calls: int, rounds: int) -> bool:
    relayed = 2 * calls * rounds
    build("stock", MODEL)
    build("harness", HARNESS, *socat_files())
    plan = in_lab.PLAN.replace("model.sif", "stock.sif").replace("/predict", "/echo")
    in_lab.prepare(0, None, json.dumps([calls, rounds]), f"{plan}limits.calls = {relayed}\n")
    measure.seconds([measure.HELDOUT, "run", "plan.toml", "--bundle=run.zip"])
    measure.seconds([measure.HELDOUT, "open", "run.zip", "--output=results"])
    digest = ways.digest(ends.BLOCK[:1024])
    ways.check_log(Path("results/logs/calls.log").read_text().splitlines(), relayed, digest, digest)
    met = [
        beside.report(f"A whole 1 KiB call in a run, by the {way}", "socat", samples, "µs", 1.15)
        for way, samples in json.loads(Path("results/out/times.json").read_text()).items()
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=400, help="in one round")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    if min(options.calls, options.rounds) < 1:
        parser.error("give at least 1 round and 1 call")
    socat_files()  # the lab has no way to fetch them
    return in_lab.run(lambda: compare(options.calls, options.rounds))


if __name__ == "__main__":
    sys.exit(main())
