"""Finds and ends the processes that the runner has started."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psutil

from heldout.errors import ReasonError
from heldout_node import procfs

_ENDING_SECONDS = 60
# Each stops a helper in good order, so that being killed by us does not look like a failure.
before_ending: list[Callable[[], None]] = []


def tree(pid: int) -> list[psutil.Process]:
    """List a process's children, their children, and so on.

    psutil's own `children` fails if any process on the node is unreadable, and leaves some out
    if the clock is set back while it looks.
    """
    children = defaultdict(list)
    for number in psutil.pids():
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(number)
            children[process.ppid()].append(process)
    found, waiting = [], [pid]
    while waiting:
        for child in children.pop(waiting.pop(), ()):
            found.append(child)
            waiting.append(child.pid)
    return found


def descendants(pid: int) -> dict[int, dict[str, list[str]]]:
    """Map the pid of each process in `tree(pid)` to the fields of its `status` file."""
    found = {}
    for process in tree(pid):
        with suppress(*procfs.GONE, PermissionError):
            found[process.pid] = procfs.fields(f"/proc/{process.pid}/status")
    return found


def kill_below(pid: int) -> None:
    """Kill each process in `tree(pid)`, without waiting for it."""
    for process in tree(pid):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


def end_all() -> None:
    """Kill every process that we started, and return once all have gone.

    Orphans are among them, because the runner is a reaper.
    """
    for stop in list(before_ending):
        stop()
    deadline = time.monotonic() + _ENDING_SECONDS
    while time.monotonic() < deadline:
        kill_below(os.getpid())
        time.sleep(0.002)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
    raise ReasonError("runner-error", "a process cannot be ended")
