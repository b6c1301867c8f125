"""Tells the site's failures from the control plane's, spaces out tries, and times the waiting."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Clock = Callable[[], float]  # monotonic

_LONGEST_GAP = 60  # between two steps; in a longer one the courier was away


class SiteUnavailable(Exception):
    """The scheduler or the spool failed. Only this can bring a run to a deadline."""


@contextmanager
def at_site() -> Iterator[None]:
    """Turn an OSError in the block into SiteUnavailable."""
    try:
        yield
    except OSError as error:
        raise SiteUnavailable(str(error)) from error


class TimeAwake:
    """Counts the seconds that a courier has been at work, without sleep and clock steps."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._last = clock, clock()
        self.seconds = 0.0

    def tick(self) -> None:
        """Add the time since the last tick, but no more than one step can take."""
        last, self._last = self._last, self._clock()
        self.seconds += min(self._last - last, _LONGEST_GAP)


class Backoff:
    """A pause that doubles with each failure in a row."""

    def __init__(self, clock: Clock, shortest: float, longest: float) -> None:
        self._clock, self._shortest, self._longest = clock, shortest, longest
        self.clear()

    def clear(self) -> None:
        """End the pause, and make the next one the shortest."""
        self._pause, self._until = self._shortest, -math.inf

    def failed(self) -> None:
        """Start a pause, and double the next one."""
        self._until = self._clock() + self._pause
        self._pause = min(2 * self._pause, self._longest)

    @property
    def waiting(self) -> bool:
        """Whether a pause is under way."""
        return self._clock() < self._until
