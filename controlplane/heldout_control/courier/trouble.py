"""Tells the site's failures from the control plane's, and spaces out the tries after either."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Clock = Callable[[], float]  # for pauses only: deadlines go by the control plane's time


class SiteTrouble(Exception):
    """The scheduler or the spool failed. Only this can bring a run to a deadline."""


@contextmanager
def at_site() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SiteTrouble(str(error)) from error


class Backoff:
    """A pause that doubles with each failure in a row."""

    def __init__(self, clock: Clock, shortest: float, longest: float) -> None:
        self._clock, self._shortest, self._longest = clock, shortest, longest
        self.clear()

    def clear(self) -> None:
        self._pause, self._until = self._shortest, -math.inf

    def failed(self) -> None:
        self._until = self._clock() + self._pause
        self._pause = min(2 * self._pause, self._longest)

    @property
    def waiting(self) -> bool:
        return self._clock() < self._until
