"""The courier's one line to the scheduler, which sets the rate of its calls.

A round starts with one question about all jobs. Every other call belongs to a round that was just
answered, so none goes to a scheduler that is known to be down.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from heldout.formats.record import Job
from heldout_control.courier.retry import Backoff, Clock, SiteUnavailable, at_site
from heldout_control.scheduler.base import Ending, JobRequest, Scheduler, Status

_SUBMISSIONS = 2  # in a round
_HURRY = 5  # times the site's rate


class SchedulerPoll:
    """Asks the scheduler in rounds, and holds its last answer for the drivers of all runs."""

    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self._scheduler, self._clock = scheduler, clock
        poll = scheduler.poll_seconds
        self._backoff = Backoff(clock, 2 * poll, 16 * poll)
        self._asked_at, self._asked_at_plane = -math.inf, 0
        self._configuration: bytes | None = None
        self._submissions = 0
        self.statuses: dict[str, Status] = {}
        self.asked = False  # the scheduler was asked in this step
        self.fresh = False  # and it has answered
        self.trouble: str | None = None

    def look(self, nonces: Collection[str], hurry: bool, now: int) -> None:
        """Start a round, if one is due. `now` is the control plane's time."""
        self.asked = self.fresh = False
        pause = self._scheduler.poll_seconds / (_HURRY if hurry else 1)
        # Our own clock stands still while the machine sleeps. The other counts whole seconds.
        due = self._clock() >= self._asked_at + pause or now > self._asked_at_plane + pause + 1
        if self._backoff.waiting or not due:
            return
        self.asked, self._asked_at, self._asked_at_plane = True, self._clock(), now
        try:
            self.statuses = self._scheduler.observe(nonces)
        except OSError as error:
            self._down(error)
            return
        self._backoff.clear()
        self.fresh, self.trouble, self._configuration, self._submissions = True, None, None, 0

    @property
    def may_submit(self) -> bool:
        """Whether this round was answered, and has room for one more submission."""
        return self.fresh and self._submissions < _SUBMISSIONS

    def submit(self, request: JobRequest) -> None:
        self._submissions += 1
        with self._asking(fatal=OSError):  # the next run must not spend its one try on this
            self._scheduler.submit(request)

    def describe(self, status: Status, nonce: str) -> Job:
        with self._asking():
            return self._scheduler.describe(status.id, nonce)

    def recall(self, job: Job, nonce: str) -> Ending | None:
        """Look up how a job ended that is no longer listed. None if there is no telling."""
        return self._scheduler.recall(job.id, nonce) if self.fresh else None

    def configuration(self) -> bytes:
        """Return the scheduler's configuration, which is read once in a round."""
        with self._asking():
            self._configuration = self._configuration or self._scheduler.configuration()
        return self._configuration

    def cancel(self, nonce: str) -> None:
        with self._asking():
            self._scheduler.cancel(nonce)

    @contextmanager
    def _asking(self, fatal: type[OSError] = TimeoutError) -> Iterator[None]:
        """A fatal error ends the round. Any other may concern one job alone."""
        if not self.fresh:
            raise SiteUnavailable(self.trouble)
        with at_site():
            try:
                yield
            except fatal as error:
                self._down(error)
                raise

    def _down(self, error: OSError) -> None:
        self.fresh, self.trouble = False, str(error)
        self._backoff.failed()
