"""Puts root's messages in the spool as the job's user, since that user controls the path."""

import json
import os
import signal
import sys
from pathlib import Path

from heldout import files
from heldout_node.settings import JobFolder

_SECONDS = 30


def deliver(job: JobFolder, messages: dict[str, bytes]) -> None:
    """A spool that fails costs the run its evidence. It never drains the node."""
    mailbox, uid, gid = json.loads(job.reply_to.read_text())
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        signal.alarm(_SECONDS)
        if uid != os.geteuid():
            os.setgroups([])
            os.setgid(gid)
            os.setuid(uid)
        for name, data in messages.items():
            files.write(Path(mailbox, name), data)
    except OSError as error:
        print(f"heldout: cannot write to the spool: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)
