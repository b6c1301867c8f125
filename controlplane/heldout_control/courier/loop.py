"""Goes over the open runs, a step each, and tells the control plane how they stand."""

import math
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import PurePosixPath

from heldout.errors import HeldoutError
from heldout_control import logs
from heldout_control.courier.retry import Backoff, Clock, TimeAwake
from heldout_control.courier.run_context import RunContext, Shared
from heldout_control.courier.run_driver import RunDriver
from heldout_control.courier.scheduler_poll import SchedulerPoll
from heldout_control.courier.staging import Staging
from heldout_control.courier.transfers import Worker
from heldout_control.interface import HEARTBEAT_SECONDS, CourierPlane, Report, Work
from heldout_control.scheduler.base import Scheduler
from heldout_control.site import Site
from heldout_control.transport.base import SpoolBlobs, Transport

_LONGEST_PAUSE = 30
_NEW_RUNS = 20  # taken up in one step, since each costs a request
_PLANE_FAILURES = (OSError, sqlite3.OperationalError)


class Courier:
    """Carries every open run or, with `only`, those that somebody is waiting for.

    These may be kept from their turn by runs that nobody carries. Then they are carried too.
    """

    def __init__(
        self,
        plane: CourierPlane,
        site: Site,
        scheduler: Scheduler,
        transport: Transport,
        spool: PurePosixPath,
        only: Collection[int] = (),
        clock: Clock = time.monotonic,
    ) -> None:
        self._plane, self._only, self._clock = plane, frozenset(only), clock
        self._poll = SchedulerPoll(scheduler, clock)
        self._staging = Staging(plane, SpoolBlobs(transport, spool))
        self._shared = Shared(
            plane, site, transport, spool, self._poll, self._staging, Worker(), TimeAwake(clock)
        )
        self._tick = min(max(scheduler.poll_seconds, 0.1), 2)
        self._drivers: dict[int, RunDriver] = {}
        self._posted: dict[int, Report] = {}
        self._posted_at = -math.inf
        self._backoff, self._plane_fault = self._new_backoff(), ""

    def _new_backoff(self) -> Backoff:
        return Backoff(self._clock, self._tick, min(16 * self._tick, _LONGEST_PAUSE))

    def follow(self, report: Callable[[str], None]) -> None:
        """Take steps until no run is open, and give `report` the state in words after each."""
        last, since = "", 0.0
        while words := self.step():
            report(words)
            if words != last:  # one change is soon followed by the next
                last, since = words, time.monotonic()
            time.sleep(min(0.5, 0.02 + (time.monotonic() - since) / 600))

    def serve(self, stop: threading.Event, until_idle: bool = False) -> None:
        """Take steps until `stop` is set or, with `until_idle`, until no run is open.

        `stop` takes effect between steps, so never between a claim and its submission.
        """
        while not stop.is_set() and (self.step() or not until_idle):
            stop.wait(self._tick)

    def step(self) -> str | None:
        """Do what can be done now. Returns the state in words, or None if no run is open."""
        if self._backoff.waiting:
            return self._plane_fault
        try:
            work = self._work()
            self._take(work)
        except _PLANE_FAILURES as error:
            self._backoff.failed()
            self._plane_fault = f"waiting for the control plane: {error}"
            logs.event("plane-unreachable", cause=str(error))
            return self._plane_fault
        self._backoff.clear()
        if not self._drivers or (self._only and self._only.isdisjoint(self._drivers)):
            return None
        self._shared.awake.tick()
        self._go_round(work.now)
        self._post()
        if len(awaited := self._awaited()) == 1:
            return awaited[0].context.report.doing
        return f"{len(self._drivers)} open runs"

    def _awaited(self) -> list[RunDriver]:
        return [driver for number, driver in self._drivers.items() if number in self._only]

    def _work(self) -> Work:
        """A run that was taken up beside `only` is kept, though it is deserted no more."""
        if not self._only:
            return self._plane.work()
        found = [self._plane.work(n) for n in sorted(self._drivers.keys() | self._only)]
        runs = {run.number: run for work in found for run in work.runs}
        return Work(now=found[-1].now, runs=list(runs.values()))

    def _take(self, work: Work) -> None:
        for number in self._drivers.keys() - {run.number for run in work.runs}:
            driver = self._drivers.pop(number)
            driver.tidy()
            logs.event("recorded", run=number)
            if self._only:
                self._staging.await_drop(driver.context.plan)
        new = [run for run in work.runs if run.number not in self._drivers]
        for index, run in enumerate(new):
            if index < _NEW_RUNS or "submitting" in run:
                self._drivers[run.number] = RunDriver(
                    RunContext(self._shared, run), self._new_backoff()
                )
        for run in work.runs:
            if known := self._drivers.get(run.number):
                known.context.run, known.context.now = run, work.now

    def _go_round(self, now: int) -> None:
        drivers = self._drivers
        hurry = any(driver.about_to_end for driver in self._awaited())
        self._poll.look({e.context.plan.nonce for e in drivers.values() if e.claimed}, hurry, now)
        taken = 0  # of the site's places
        # Jobs that may want a key come before new submissions.
        for number, driver in sorted(drivers.items(), key=lambda e: (not e[1].claimed, e[0])):
            try:
                driver.step(its_turn=taken < self._shared.site.max_jobs)
            except _PLANE_FAILURES as error:
                driver.failed(f"waiting for the control plane: {error}")
            except Exception as error:  # one run's trouble must not stop the others
                if number in self._only:
                    raise
                logs.event("fault", run=number, **logs.fault(error))
                known = isinstance(error, HeldoutError)
                driver.failed(f"trying again: {error if known else 'the courier met a bug'}")
            if driver.takes_room:
                taken += 1

    def _post(self) -> None:
        reports = {n: e.context.report for n, e in self._drivers.items() if not e.recorded}
        changed = {n: report for n, report in reports.items() if self._posted.get(n) != report}
        for number, report in changed.items():
            logs.event("report", run=number, doing=report.doing)
        self._posted = reports
        if self._clock() >= self._posted_at + HEARTBEAT_SECONDS:
            changed, self._posted_at = reports, self._clock()
        if changed:
            with suppress(*_PLANE_FAILURES):  # they all go again soon
                self._plane.report(changed)
