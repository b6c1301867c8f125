"""The call budget, the counts and the call log.

The log has one line of LINE_BYTES for each forwarded call, in the order in which calls ended:

    number status request-bytes reply-bytes request-sha256 reply-sha256 microseconds

Sizes and digests are of bodies, without framing. A call that failed has status 000, and the
sizes and digests of what had passed by then.
"""

import hashlib
import threading
from time import monotonic
from typing import BinaryIO, Literal

_LINE = "%016d %03d %016d %016d %s %s %016d\n"
LINE_BYTES = 202

Refusal = Literal["refused", "too_large", "over_budget"]


class Meter:
    """The size and digest of a body, as it passes."""

    def __init__(self) -> None:
        self.size = 0
        self.digest = hashlib.sha256()

    def add(self, content: bytes) -> None:
        self.size += len(content)
        self.digest.update(content)


class Entry:
    """A forwarded call."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.started = monotonic()
        self.request, self.reply = Meter(), Meter()

    def line(self, status: int) -> bytes:
        sizes = self.request.size, self.reply.size
        digests = self.request.digest.hexdigest(), self.reply.digest.hexdigest()
        microseconds = (monotonic() - self.started) * 1e6
        return (_LINE % (self.number, status, *sizes, *digests, microseconds)).encode()


class Tally:
    """Shared by all threads. Once stopped, sent = answered + failed = the lines in the log."""

    def __init__(self, budget: int, log: BinaryIO) -> None:
        self._budget = budget
        self._log = log
        self._lock = threading.Lock()
        self._open: set[Entry] = set()
        self._counts = dict.fromkeys(
            ["sent", "answered", "refused", "too_large", "over_budget", "failed"], 0
        )

    def count(self, refusal: Refusal) -> None:
        with self._lock:
            self._counts[refusal] += 1

    def begin(self) -> Entry | None:
        """Spend one call of the budget; None if none is left."""
        with self._lock:
            if self._counts["sent"] >= self._budget:
                return None
            self._counts["sent"] += 1
            entry = Entry(self._counts["sent"])
            self._open.add(entry)
            return entry

    def end(self, entry: Entry, status: int = 0) -> None:
        """Record the reply's status, or without one a failure. Only the first ending counts."""
        with self._lock:
            if entry in self._open:
                self._record(entry, status)

    def so_far(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def stop(self) -> dict[str, int]:
        """Forward nothing more, count the calls under way as failed, and flush the log."""
        with self._lock:
            self._budget = 0
            for entry in list(self._open):
                self._record(entry, 0)
            self._log.flush()
            return dict(self._counts)

    def _record(self, entry: Entry, status: int) -> None:
        self._open.remove(entry)
        self._counts["answered" if status else "failed"] += 1
        self._log.write(entry.line(status))
