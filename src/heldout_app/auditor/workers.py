"""Processes that do an audit's jobs, one on each core.

`multiprocessing` would either fork, which is unsafe among threads and missing on Windows, or run
the calling script again in each worker. These workers are fresh interpreters that import only this
module. Jobs and results are pickled, and pass only between a worker and its parent.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from heldout.audit.backlog import Alone, Workers
from heldout.errors import HeldoutError

_MOST = 8  # the one reader of an export cannot keep more busy
_BYTES_EACH = 4 << 20  # a smaller share of an export takes less time than starting a worker
_READY = b"heldout worker\n"  # a site's Python may print a banner before the results begin
# Ctrl-C is the parent's to handle. The parent's path makes a worker load the same code.
_PROGRAM = f"""
import gc, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.set_threshold(50_000)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve()
"""


def count_for(size: int) -> int:
    """How many workers suit an export of `size` bytes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, size // _BYTES_EACH, _MOST))


@contextmanager
def started(count: int) -> Iterator[Workers]:
    """Up to `count` workers, which end with the block. A single one is this process itself."""
    with ExitStack() as stack:
        running = []
        if count > 1 and sys.executable and not getattr(sys, "frozen", False):
            with suppress(OSError):  # such as a login node's limit on processes
                for _ in range(count):
                    running.append(worker := _Worker())
                    stack.callback(worker.stop)
        yield _Pool(running) if running else Alone()


class _Worker:
    """It holds one job at a time, so neither side can wait for the other on a full pipe."""

    def __init__(self) -> None:
        # Without -P, a file in the working folder could stand in for one of Python's modules.
        command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        self._jobs, self._results = self._process.stdin, self._process.stdout
        self._ready = False

    def send(self, job: Callable[[], Any]) -> None:
        self._job = job
        try:
            pickle.dump(job, self._jobs)
            self._jobs.flush()
        except OSError:
            raise self._lost() from None

    def receive(self) -> Any:
        try:
            self._ready = self._ready or any(line.endswith(_READY) for line in self._results)
            done, result = pickle.load(self._results)
        except Exception:  # a pipe that is cut off can make unpickling fail in many ways
            raise self._lost() from None
        # A job that raised is done again here, so that it ends as it would with no workers.
        return result if done else self._job()

    def stop(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()

    def _lost(self) -> HeldoutError:
        self.stop()
        return HeldoutError(
            f"a worker process of the audit stopped, with status {self._process.wait()}, so "
            "nothing was verified. Check that the machine has free memory, and try again."
        )


class _Pool:
    """The workers take turns."""

    def __init__(self, workers: list[_Worker]) -> None:
        self.count = len(workers)
        self._idle, self._busy = deque(workers), deque[_Worker]()

    def send(self, job: Callable[[], Any]) -> None:
        self._busy.append(worker := self._idle.popleft())
        worker.send(job)

    def receive(self) -> Any:
        self._idle.append(worker := self._busy.popleft())
        return worker.receive()


def serve() -> None:
    """Do the jobs on standard input, until the parent is gone."""
    with (
        suppress(EOFError, pickle.UnpicklingError, OSError),
        open(sys.stdout.fileno(), "wb", closefd=False) as results,  # buffered, even under -u
    ):
        sys.stdout.flush()
        results.write(_READY)
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                result = True, job()
            except Exception:
                result = False, None
            pickle.dump(result, results)
            results.flush()
