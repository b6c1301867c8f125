"""Tells the console roughly how many calls have passed, too coarsely to be a useful way out.

A count is rounded down to a power of ten, and is given only after 1, 2, 4, 8... seconds. So the
model chooses neither when a report leaves nor, beyond a few steps, what it says.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from heldout import spool
from heldout.errors import ReasonError
from heldout.formats.node import Counts, Traffic
from heldout_node.spool_pipe import SpoolPipe


def coarse(count: int) -> int:
    """Round a count down to a power of ten."""
    return int(10 ** (len(str(count)) - 1)) if count else 0


class Ticker:
    """Reports the relay's counts to the spool, at doubling intervals."""

    def __init__(self, pipe: SpoolPipe, counts: Callable[[], Counts | None]) -> None:
        self._pipe, self._counts = pipe, counts
        self._started, self._due = time.monotonic(), 1

    def tick(self) -> None:
        """Send a report if one is due."""
        if time.monotonic() - self._started < self._due:
            return
        self._due *= 2
        if counts := self._counts():
            traffic = Traffic(sent=coarse(counts.sent), answered=coarse(counts.answered))
            with suppress(ReasonError):  # a run must not fail for want of a report
                self._pipe.put(spool.TRAFFIC, traffic.encode())
