"""Puts root's messages in the spool as the job's user, since that user controls the path.

A job's last messages stay on the node until the spool has taken them.
"""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from heldout import files
from heldout_node.settings import JobFolder

_UNDELIVERED = "undelivered"  # in the node's state; the two scripts look there too
_KEEP_SECONDS = 24 * 3600
_HANG_SECONDS = 5  # beyond the time for retries
_PAUSE_SECONDS = 0.5
_FEWEST_ATTEMPTS = 3


class Delivery(NamedTuple):
    """Messages for a run's folder in the spool, and the account that writes them there."""

    account: tuple[int, int, list[int]]  # uid, gid and groups
    run_folder: str
    messages: dict[str, str]  # by name, in hexadecimal


def address(job: JobFolder, messages: dict[str, bytes]) -> Delivery:
    """Join the messages with the account and the run folder that the prolog noted."""
    notes = json.loads(job.notes.read_text())
    return Delivery(notes["as"], notes["mailbox"], {n: data.hex() for n, data in messages.items()})


def keep(job: JobFolder, delivery: Delivery) -> Path:
    """Store a delivery on the node, if there is room, and return its path."""
    path = job.path.parents[1] / _UNDELIVERED / f"{job.id}.{Path(delivery.run_folder).name}"
    with suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        files.write(path, json.dumps(delivery).encode(), 0o600)
    return path


def send_kept(state: Path) -> None:
    """Try the stored deliveries, newest first, for a few seconds only, since a job is waiting."""
    deadline = time.monotonic() + _HANG_SECONDS
    for path in sorted(state.glob(f"{_UNDELIVERED}/[0-9]*"), key=os.path.getmtime, reverse=True):
        if time.monotonic() > deadline:
            return
        if time.time() - path.stat().st_mtime < _KEEP_SECONDS:
            with suppress(ValueError, TypeError):  # a damaged one is dropped
                if not send(Delivery(*json.loads(path.read_text())), 0):
                    continue  # the fault may lie in this run's folder alone
        path.unlink(missing_ok=True)


def send(delivery: Delivery, seconds: float) -> bool:
    """Write a delivery to the spool, retrying for `seconds`. Return whether that settled it.

    A spool that hangs is left behind.
    """
    deadline = time.monotonic() + seconds
    child = os.fork()
    if not child:
        try:
            os._exit(0 if _write_as(delivery, deadline) else 1)
        finally:
            os._exit(1)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline + _HANG_SECONDS:
            os.kill(child, signal.SIGKILL)
            return False
        time.sleep(0.002)
    return ended[1] == 0


def _write_as(delivery: Delivery, deadline: float) -> bool:
    uid, gid, groups = delivery.account
    if uid != os.geteuid():
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    folder, left, attempts = Path(delivery.run_folder), dict(delivery.messages), 0
    while error := _write_each(folder, left):
        attempts += 1
        if attempts >= _FEWEST_ATTEMPTS:
            # The courier removes a run's folder once the run has a record.
            unwanted = os.path.isdir(folder.parent) and isinstance(error, FileNotFoundError)
            if unwanted or time.monotonic() > deadline:
                with suppress(OSError):  # our standard error may lie in the spool too
                    os.write(2, f"heldout: cannot write to the spool: {error}\n".encode())
                return unwanted
        time.sleep(_PAUSE_SECONDS)
    return True


def _write_each(folder: Path, left: dict[str, str]) -> OSError | None:
    """Take what was written out of `left`. Returns the last failure."""
    failure = None
    for name in list(left):
        try:
            files.write(folder / name, bytes.fromhex(left[name]))
            del left[name]
        except OSError as error:
            failure = error
    return failure
