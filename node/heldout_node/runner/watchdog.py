"""The runner's one way to wait: with a deadline, an eye on memory, and an ear for signals."""

import os
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from heldout.encoding import size_in_words
from heldout.errors import ReasonError
from heldout_node import procfs
from heldout_node.runner import cgroups
from heldout_node.runner.processes import tree
from heldout_node.spool_pipe import NotStored

T = TypeVar("T")

_SPOOL_SECONDS = 120.0  # for the key request, and again for all the messages after it
_SPOOL_PAUSE = 0.5
_MEMORY_EVERY = 0.25
_NODE_RESERVE = 256 << 20


class Watch:
    """Waits on the runner's behalf, and ends the run on a signal or when memory runs out."""

    def __init__(self, memory: Path) -> None:
        self.memory_limit: int | None = None
        self._memory = memory
        self._signalled = False
        self._earlier_kills = cgroups.memory_kills()
        self._next_look = 0.0
        self._spool_seconds_left = _SPOOL_SECONDS
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def until(
        self, ready: Callable[[], T | None], seconds: float, code: str, detail: str = ""
    ) -> T:
        """Poll until `ready` gives a value. At the deadline the run fails with `code`."""
        started = time.monotonic()
        while (value := ready()) is None:
            self.check()
            waited = time.monotonic() - started
            if waited > seconds:
                raise ReasonError(code, detail)
            time.sleep(min(0.05, 0.002 + waited / 50))
        return value

    def stored(self, put: Callable[[], T]) -> T:
        """Repeat `put` while the spool is full or absent, until a signal comes or time is up."""
        while True:
            started = time.monotonic()
            try:
                return put()
            except NotStored:
                if self._signalled or self._spool_seconds_left <= 0:
                    raise
            time.sleep(_SPOOL_PAUSE)
            self._spool_seconds_left -= time.monotonic() - started

    def renew_spool_time(self) -> None:
        """Give `stored` its whole time for retries again."""
        self._spool_seconds_left = _SPOOL_SECONDS

    def check(self) -> None:
        """Raise `ReasonError` if the run was cancelled, or uses too much memory."""
        if self._signalled:
            raise ReasonError("cancelled")
        if time.monotonic() >= self._next_look:
            if fault := self._over_limit() or self._node_full():
                files = f"of which {size_in_words(self._files())} is images, inputs and other files"
                raise ReasonError("out-of-memory", fault.format(files=files))
            self._next_look = time.monotonic() + _MEMORY_EVERY

    def blame(self, error: ReasonError) -> ReasonError:
        """Return the real cause of `error`, which may be a signal or a lack of memory."""
        if self._signalled:
            return ReasonError("cancelled")
        space = os.statvfs(self._memory)
        if not space.f_bavail or not space.f_favail:
            return ReasonError("node-memory-full", error.detail)
        if self.memory_limit and cgroups.memory_kills() > self._earlier_kills:
            limit, files = size_in_words(self.memory_limit), size_in_words(self._files())
            detail = f"the kernel ended a process at the limit of {limit}, of which {files} is "
            return ReasonError("out-of-memory", f"{detail}images, inputs and other files")
        return error

    def _files(self) -> int:
        space = os.statvfs(self._memory)
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def _node_full(self) -> str | None:
        node = psutil.virtual_memory()
        if node.available >= _NODE_RESERVE:
            return None
        used, total = size_in_words(node.total - node.available), size_in_words(node.total)
        return f"{used} of the node's {total} was in use, {{files}}. Use a larger node"

    def _over_limit(self) -> str | None:
        if self.memory_limit is None:
            return None
        if not (exact := exceeds(tree(os.getpid()), self.memory_limit, self._files())):
            return None
        limit = size_in_words(self.memory_limit)
        return f"it used {size_in_words(exact)}, {{files}}. Raise resources.memory from {limit}"


def exceeds(processes: list[psutil.Process], limit: int, files: int = 0) -> int | None:
    """The bytes that these processes and `files` use, if that is above the limit."""
    quick = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            used = process.memory_info()
            quick[process.pid] = _Use(used.rss - used.shared, used.shared)
    if _total(quick.values(), files) <= limit:
        return None
    # That sum counts libraries too, and a forked server's pages once for each worker.
    exact = _total([_exact_use(pid) for pid in quick], files)
    return exact if exact > limit else None


class _Use(NamedTuple):
    own: int
    shared: int


def _exact_use(pid: int) -> _Use:
    """A process's part of anonymous and of shared memory. psutil does not tell these from files."""
    fields: dict[str, list[str]] = {}
    with suppress(OSError):
        fields |= procfs.fields(f"/proc/{pid}/status")
        fields |= procfs.fields(f"/proc/{pid}/smaps_rollup")
    own = fields.get("Pss_Anon") or fields.get("RssAnon") or ["0"]
    shared = fields.get("Pss_Shmem") or fields.get("RssShmem") or ["0"]
    return _Use(int(own[0]) * 1024, int(shared[0]) * 1024)


def _total(uses: Collection[_Use], files: int) -> int:
    # Weights that are mapped from node memory show as both shared memory and files.
    return sum(use.own for use in uses) + max(sum(use.shared for use in uses), files)
