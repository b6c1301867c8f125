"""The call budget, the counts and the call log.

The log has one line of LINE_BYTES for each forwarded call, in the order in which calls ended:

    number status request-bytes reply-bytes request-sha256 reply-sha256 microseconds

Sizes and digests are of bodies, without framing. A call that failed has status 000, and the
sizes and digests of what had passed by then.
"""

import threading
from collections import deque
from time import monotonic
from typing import BinaryIO, Literal

from .meter import Meter

_LINE = b"%016d %03d %016d %016d %b %b %016d\n"
LINE_BYTES = 202
_BATCH_LINES = 16  # Together they take half the time, since the code stays in the CPU's cache.

Refusal = Literal["refused", "too_large", "over_budget"]


class Entry:
    """A call's line in the log. It has a number once the call is forwarded."""

    def __init__(self) -> None:
        self.number = self.status = 0
        self.started = self.ended = 0.0
        self.request, self.reply = Meter(), Meter()

    def line(self) -> bytes:
        (asked, request), (answered, reply) = self.request.read(), self.reply.read()
        micros = (self.ended - self.started) * 1e6
        return _LINE % (self.number, self.status, asked, answered, request, reply, micros)


class Tally:
    """Shared by all threads. Once stopped, sent = answered + failed = the lines in the log."""

    def __init__(self, budget: int, log: BinaryIO, reply_bytes: int | None = None) -> None:
        self._budget, self._reply_bytes = budget, reply_bytes
        self._log = log
        self._lock, self._log_lock = threading.Lock(), threading.Lock()
        self._open: set[Entry] = set()
        self._unwritten: deque[Entry] = deque()
        self._counts = dict.fromkeys(
            ["sent", "answered", "refused", "too_large", "over_budget", "failed"], 0
        )

    def count(self, refusal: Refusal) -> None:
        with self._lock:
            self._counts[refusal] += 1

    def begin(self, entry: Entry) -> bool:
        """Spend one call of the budget; False if none is left."""
        with self._lock:
            if self._counts["sent"] >= self._budget:
                return False
            self._counts["sent"] += 1
            entry.number, entry.started = self._counts["sent"], monotonic()
            self._open.add(entry)
            return True

    def spend_reply_bytes(self, size: int) -> bool:
        """False if too few are left. The harness then gets no further byte, and makes no call."""
        if self._reply_bytes is None:
            return True
        with self._lock:
            self._reply_bytes -= size
            if self._reply_bytes < 0:
                self._budget = 0
            return self._reply_bytes >= 0

    def end(self, entry: Entry, status: int = 0) -> None:
        """Record the reply's status, or without one a failure. Only the first ending counts."""
        with self._lock:
            if entry in self._open:
                self._record(entry, status)

    def write_log(self) -> None:
        """Write the lines of the calls that have ended, once there are enough for a batch."""
        if len(self._unwritten) >= _BATCH_LINES:
            self._write_lines()

    def so_far(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def stop(self) -> dict[str, int]:
        """Forward nothing more, count the calls under way as failed, and flush the log."""
        with self._lock:
            self._budget = 0
            for entry in list(self._open):
                self._record(entry, 0)
            self._write_lines()
            self._log.flush()
            return dict(self._counts)

    def _write_lines(self) -> None:
        with self._log_lock:
            while self._unwritten:
                self._log.write(self._unwritten.popleft().line())

    def _record(self, entry: Entry, status: int) -> None:
        self._open.remove(entry)
        self._counts["answered" if status else "failed"] += 1
        entry.status, entry.ended = status, monotonic()
        self._unwritten.append(entry)
