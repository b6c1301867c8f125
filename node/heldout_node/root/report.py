"""Tells the centre of each run: one line in the system's log, and counts in a text file.

Nothing here may fail or delay a wipe, and nothing here is anything that a run could choose.
"""

import json
import socket
import time
from contextlib import suppress
from pathlib import Path

from heldout import files
from heldout_node.settings import STATE, JobFolder

METRICS = "metrics.prom"  # in the node's state, in Prometheus's text format
SYSLOG = "/dev/log"
_DAEMON_INFO, _DAEMON_ERROR = 30, 27


def wiped(job: JobFolder, clean: bool, seconds: float) -> None:
    """Call this under the wipe's lock, which also guards the counts."""
    state, result = job.path.parents[1], "clean" if clean else "failed"
    if state == STATE:  # and not a simulator's, or a plain account's
        line = f"heldout: job={job.id} wipe={result} wipe_seconds={seconds:.2f}"
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
            message = f"<{_DAEMON_INFO if clean else _DAEMON_ERROR}>{line}".encode()
            log.sendto(message, socket.MSG_DONTWAIT, SYSLOG)
    with suppress(OSError, ValueError):
        _count(state, result, seconds)


def _count(state: Path, result: str, seconds: float) -> None:
    kept = state / "wipes.json"
    counts = json.loads(kept.read_bytes()) if kept.exists() else {"clean": 0, "failed": 0}
    counts[result] += 1
    files.write(kept, json.dumps(counts).encode())
    lines = ["# TYPE heldout_node_wipes_total counter"]
    lines += [f'heldout_node_wipes_total{{result="{name}"}} {n}' for name, n in counts.items()]
    for name, value in (("duration", seconds), ("timestamp", time.time())):
        metric = f"heldout_node_last_wipe_{name}_seconds"
        lines += [f"# TYPE {metric} gauge", f"{metric} {value:.2f}"]
    files.write(state / METRICS, "\n".join([*lines, ""]).encode(), 0o644)
