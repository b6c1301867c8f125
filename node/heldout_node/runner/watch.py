"""The runner's one way to wait: with a deadline, an eye on memory, and an ear for signals."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from heldout.errors import ReasonError
from heldout_node import procfs
from heldout_node.runner.container import descendants

T = TypeVar("T")

_MEMORY_EVERY = 0.25
_NODE_RESERVE = 256 << 20


class Watch:
    def __init__(self, memory: Path) -> None:
        self.memory_limit: int | None = None
        self._memory = memory
        self._signalled = False
        self._next_look = 0.0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

    def until(self, ready: Callable[[], T | None], seconds: float, code: str) -> T:
        """Poll until `ready` gives a value. At the deadline the run fails with `code`."""
        started = time.monotonic()
        while (value := ready()) is None:
            self.check()
            waited = time.monotonic() - started
            if waited > seconds:
                raise ReasonError(code)
            time.sleep(min(0.05, 0.002 + waited / 50))
        return value

    def check(self) -> None:
        if self._signalled:
            raise ReasonError("cancelled")
        if time.monotonic() >= self._next_look:
            if self._over_limit() or procfs.memory_bytes("MemAvailable") < _NODE_RESERVE:
                raise ReasonError("out-of-memory")
            self._next_look = time.monotonic() + _MEMORY_EVERY

    def blame(self, error: ReasonError) -> ReasonError:
        """A signal or a full tmpfs breaks whichever part meets it first; name the cause."""
        if self._signalled:
            return ReasonError("cancelled")
        space = os.statvfs(self._memory)
        if not space.f_bavail or not space.f_favail:
            return ReasonError("node-memory-full", error.detail)
        return error

    def _over_limit(self) -> bool:
        if self.memory_limit is None:
            return False
        space = os.statvfs(self._memory)
        left = self.memory_limit - (space.f_blocks - space.f_bfree) * space.f_frsize
        processes = descendants(os.getpid())
        if sum(_bytes(s, "RssAnon", "RssShmem") for s in processes.values()) <= left:
            return False
        # The quick sum counts a forked server's shared pages once for each worker.
        for pid, status in processes.items():
            used = _bytes(status, "RssAnon", "RssShmem")
            with suppress(OSError):
                shares = procfs.fields(f"/proc/{pid}/smaps_rollup")
                used = _bytes(shares, "Pss_Anon", "Pss_Shmem") or used
            left -= used
        return left < 0


def _bytes(fields: dict[str, list[str]], *names: str) -> int:
    return sum(int(fields.get(name, ["0"])[0]) for name in names) * 1024
