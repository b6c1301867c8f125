"""The size and digest of a body, as it passes.

Hashing a long body takes as long as moving it, so one thread, shared by all calls, does it
meanwhile. Its queue is short: a body that comes faster than it is hashed is held back.
"""

import hashlib
import queue
import threading
from collections.abc import Callable
from functools import partial

LONG_BYTES = 4 * 2**20
_backlog: queue.Queue[Callable[[], None]] = queue.Queue(maxsize=8)


def hash_long_bodies() -> None:
    """The shared thread's work, without end."""
    while True:
        _backlog.get()()


class Meter:
    def __init__(self) -> None:
        self.size = 0
        self._digest = hashlib.sha256()
        self._lock = threading.Lock()  # A call under way is read when the relay is stopped.

    def add(self, content: bytes) -> None:
        with self._lock:
            self.size += len(content)
            if self.size <= LONG_BYTES:
                self._digest.update(content)
            else:
                _backlog.put(partial(self._digest.update, content))

    def read(self) -> tuple[int, bytes]:
        with self._lock:
            if self.size > LONG_BYTES:
                caught_up = threading.Event()
                _backlog.put(caught_up.set)
                caught_up.wait()
            return self.size, self._digest.hexdigest().encode()
