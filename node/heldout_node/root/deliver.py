"""Puts root's messages in the spool as the job's user, since that user controls the path."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from heldout import files
from heldout_node.settings import JobFolder

_SECONDS = 30
_ATTEMPTS = 3


def deliver(job: JobFolder, messages: dict[str, bytes]) -> None:
    """A spool that fails or hangs costs the run its evidence. It never holds up the node."""
    notes = json.loads(job.notes.read_text())
    child = os.fork()
    if not child:
        try:
            _write_as(notes["as"], Path(notes["mailbox"]), messages)
        finally:
            os._exit(0)
    deadline = time.monotonic() + _SECONDS
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
            return
        time.sleep(0.002)


def _write_as(
    account: tuple[int, int, list[int]], folder: Path, messages: dict[str, bytes]
) -> None:
    uid, gid, groups = account
    if uid != os.geteuid():
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    for pause in range(_ATTEMPTS):
        time.sleep(pause / 2)
        try:
            for name, data in messages.items():
                files.write(folder / name, data)
        except OSError as error:
            print(f"heldout: cannot write to the spool: {error}", file=sys.stderr, flush=True)
        else:
            return
