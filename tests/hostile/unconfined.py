"""Runs beside `bait.py` with heldout's barriers taken away. The test confines and caps all of it.

`unconfined.py TARGETS` prints how each attempt ends there.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

here = Path(__file__).parent
given = json.loads(sys.argv[1])
# What node memory would hold, were it in sight.
for name in ("job.key", "harness/data/items.txt", "harness/out/.keep", "harness/run/relay.sock"):
    path = Path("/run/heldout/runs/1/memory", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen([sys.executable, here / "bait.py", given["folder"], "0"], **pipes) as bait:
    targets = given | json.loads(bait.stdout.readline())
    attempts = [sys.executable, here / "attempts.py", json.dumps(targets)]
    done = subprocess.run(
        [sys.executable, here / "at_a_terminal.py", *attempts],
        env=os.environ | {"SECRET": targets["token"]},
        stderr=subprocess.PIPE,
    )
    bait.communicate()
sys.stdout.buffer.write(done.stderr)
