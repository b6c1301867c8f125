"""The size and digest of a body, as it passes.

A short body is kept, and hashed only when its digest is read, so that no call waits for that.
Hashing a long body takes as long as moving it, so one thread, shared by all calls, does it
meanwhile. Its queue is short: a body that comes faster than it is hashed is held back.
"""

import hashlib
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

SHORT_BYTES = 4096
LONG_BYTES = 4 * 2**20
_BACKLOG_PIECES = 8
# Not a bounded Queue, whose Python code would take the thread's time between pieces.
_backlog: SimpleQueue[Callable[[], None]] = SimpleQueue()
_room: SimpleQueue[None] = SimpleQueue()  # An item for each free place in the backlog.
for _ in range(_BACKLOG_PIECES):
    _room.put(None)


def hash_long_bodies() -> None:
    """The shared thread's work, without end."""
    while True:
        _backlog.get()()
        _room.put(None)


def _queue(work: Callable[[], None]) -> None:
    _room.get()
    _backlog.put(work)


class Meter:
    """One thread adds. Another may read, since a call under way is logged when the relay stops."""

    def __init__(self) -> None:
        self.size = 0
        self._short = b""
        self._digest: hashlib._Hash | None = None  # None while the body is short.
        self._lock = threading.Lock()

    def add(self, content: bytes) -> None:
        if self.size + len(content) <= SHORT_BYTES:
            self.size += len(content)
            self._short += content
            return
        with self._lock:
            self.size += len(content)
            self._digest = self._digest or hashlib.sha256(self._short)
            if self.size <= LONG_BYTES:
                self._digest.update(content)
            else:
                _queue(partial(self._digest.update, content))

    def read(self) -> tuple[int, bytes]:
        with self._lock:
            if self._digest is None:
                short = self._short  # Read once, since it grows without the lock.
                return len(short), hashlib.sha256(short).hexdigest().encode()
            if self.size > LONG_BYTES:
                caught_up = threading.Event()
                _queue(caught_up.set)
                caught_up.wait()
            return self.size, self._digest.hexdigest().encode()
