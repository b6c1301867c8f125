"""Couriers on a simulated site, with hooks in their way and time that a test can move."""

import copy
import time
from pathlib import Path

from heldout import spool
from heldout.formats.record import Member
from heldout_control.courier import Courier
from heldout_control.courier.run_driver import GRACE_SECONDS
from heldout_control.plane import ControlPlane
from heldout_control.transport.base import Local
from heldout_simulate.scheduler import Simulator
from office import changed, keys_given
from rig import until


class Crash(BaseException):
    """The courier's process ends here."""


def raising(error):
    def fail(*arguments, **named):
        raise error.with_traceback(None)

    return fail


class Trip(Simulator):
    """One admitted run, and the simulator with a hook on each side of its submission.

    `ahead` moves the control plane's clock. Each step is a minute later by the courier's own.
    """

    def __init__(self, office, plan=None, signer=None):
        self.office, self.home, self.plane = office, office.home, copy.copy(office.plane)
        super().__init__(self.home.path / "simulator", Path(self.home.link.spool))
        office.stage()
        self.plan = office.fresh(plan)
        self.number = office.admit(self.plan, signer)
        self.run_folder = Path(spool.run_folder(self.home.link.spool, self.plan.nonce))
        self.job = self.home.path / "simulator/jobs" / self.plan.nonce
        self.before = self.after = lambda: None
        self.transport, self.submissions, self.ahead, self.ticks = Local(), 0, 0, 0
        self.plane.work = lambda only=None: changed(
            ControlPlane.work(self.plane, only), now=int(time.time()) + self.ahead
        )
        self._keys = keys_given(self.home, self.plan.terms)
        self.current = None

    def submit(self, request):
        self.before()
        self.submissions += 1
        super().submit(request)
        self.after()

    def set_site(self, **settings):
        self.plane.site = changed(self.plane.site, **settings)
        self.current = None

    def courier(self, every_run=False):
        """A new one, which takes over."""
        parts = (self.plane, self.plane.site, self, self.transport, self.home.link.spool)
        self.current = Courier(*parts, [] if every_run else [self.number], lambda: self.ticks)
        return self.current

    def step(self, seconds=60):
        self.ticks += seconds
        return (self.current or self.courier()).step()

    @property
    def run(self):
        return self.plane.runs.get(self.number)

    @property
    def record(self):
        return self.plane.runs.record(self.run)

    def reach(self, event):
        until(lambda: event in self.run or not self.step(), 30)
        assert event in self.run

    def says(self, words):
        until(lambda: words in self.step(), 30)

    def outlast_grace(self):
        return self.watch(GRACE_SECONDS + 1)

    def watch(self, seconds):
        """The courier stays at work while this much time passes, on both clocks."""
        words = self.step()
        for left in range(seconds, 0, -60):
            self.ahead += min(left, 60)
            words = self.step()
        return words

    def sleep(self, seconds):
        """The courier's machine sleeps, and its monotonic clock stands still. Then it steps."""
        self.ahead += seconds
        return self.step(0)

    def clear_up(self):
        """End every open run, since each counts towards the site's `max_jobs`."""
        for run in self.office.plane.runs.open():
            self.home.view.cancel(run.number)
        self.home.link.courier(self.office.plane).follow(lambda words: None)

    def await_request(self):
        self.reach("started")
        until((self.run_folder / Member.REQUEST).exists)

    def await_end(self):
        until((self.job / "ended.json").exists, 30)

    def finish(self):
        """Outcome, reason, and how many keys the run was given."""
        self.reach("recorded")
        self.step()
        ledger, broker = keys_given(self.home, self.plan.terms)
        assert ledger - self._keys[0] == broker - self._keys[1]
        return *self.office.ending(self.number), ledger - self._keys[0]
