"""What the steps of one run share: the means to act, the run as last read, and the time."""

import math
from dataclasses import dataclass
from pathlib import PurePosixPath

from heldout import spool, statements
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.formats.record import Stop
from heldout_control.courier.retry import TimeAwake
from heldout_control.courier.run_folder import Mailbox
from heldout_control.courier.scheduler_poll import Watch
from heldout_control.courier.staging import Staging
from heldout_control.courier.transfers import Lane
from heldout_control.interface import CourierPlane, Report
from heldout_control.ledger.run_state import Run
from heldout_control.site import Site
from heldout_control.transport.base import Transport

_OVERHEAD_SECONDS = 900  # for the probes, the key, and sealing the results
_SLOWEST_COPY = 20 << 20  # bytes a second


def job_seconds(plan: Plan) -> int:
    """The job's time limit. The runner keeps the plan's own limits, so this is only a backstop."""
    copied = plan.data.size + sum(blob.size for blob in plan.blobs())
    return plan.seconds + _OVERHEAD_SECONDS + math.ceil(copied / _SLOWEST_COPY)


@dataclass(frozen=True)
class Means:
    """Common to all runs."""

    plane: CourierPlane
    site: Site
    transport: Transport
    spool: PurePosixPath
    watch: Watch
    staging: Staging
    homeward: Lane
    awake: TimeAwake


class Case:
    def __init__(self, means: Means, run: Run) -> None:
        self.means, self.run = means, run
        self.now = 0  # by the control plane's clock
        self.envelope = means.plane.plan(run.number)
        self.plan = statements.unverified(Plan, self.envelope)
        self.mailbox = Mailbox(means.transport, spool.mailbox(means.spool, self.plan.nonce))
        self.report = Report(doing="waiting its turn")
        self._since: dict[str, tuple[int, float]] = {}

    def say(self, doing: str, pending_reason: str | None = None) -> None:
        self.report = Report(doing=printable(doing), pending_reason=pending_reason)

    def stop(self, reason: str, detail: str = "") -> None:
        stop = Stop(reason=reason, detail=printable(detail))
        self.means.plane.note(self.run.number, "stopping", stop=stop)

    def waited(self, cause: str, seconds: int) -> bool:
        """Whether this courier has watched for so long, since it first asked about this cause.

        The control plane's clock and the courier's time awake must both say so.
        """
        awake = self.means.awake.seconds
        then, awake_then = self._since.setdefault(cause, (self.now, awake))
        return self.now >= then + seconds and awake >= awake_then + seconds

    def stop_waiting(self, cause: str) -> None:
        self._since.pop(cause, None)

    @property
    def past_queue_deadline(self) -> bool:
        return self.now > self.run.first.time + self.means.site.queue_seconds
