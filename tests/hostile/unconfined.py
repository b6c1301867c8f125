"""Runs beside `bait.py` with heldout's barriers taken away. The test confines and caps all of it.

`unconfined.py TARGETS` prints which attempts work there.
"""

import json
import os
import pty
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
    _, terminal = pty.openpty()
    done = subprocess.run(
        ["setsid", "--ctty", "--wait", sys.executable, here / "attempts.py", json.dumps(targets)],
        env=os.environ | {"SECRET": targets["token"]},
        stdin=terminal,
        stderr=subprocess.PIPE,
        pass_fds=[os.open(given["folder"], os.O_RDONLY)],
    )
    bait.communicate()
sys.stdout.buffer.write(done.stderr)
