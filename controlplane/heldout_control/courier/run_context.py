"""What the steps of one run share: the means to act, the run as last read, and the time."""

import math
from dataclasses import dataclass
from pathlib import PurePosixPath

from heldout import spool, statements
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.formats.record import Stop
from heldout_control.courier import decisions
from heldout_control.courier.retry import TimeAwake
from heldout_control.courier.run_folder import RunFolder
from heldout_control.courier.scheduler_poll import SchedulerPoll
from heldout_control.courier.staging import Staging
from heldout_control.courier.transfers import Worker
from heldout_control.interface import CourierPlane, Report
from heldout_control.ledger.run_state import Run
from heldout_control.site import Site
from heldout_control.transport.base import Transport

_OVERHEAD_SECONDS = 900  # for the probes, the key, and sealing the results
_SLOWEST_COPY = 20 << 20  # bytes a second


def job_seconds(plan: Plan) -> int:
    """Return the job's time limit. It is only a backstop: the runner keeps the plan's limits."""
    copied = plan.data.size + sum(blob.size for blob in plan.blobs())
    return plan.seconds + _OVERHEAD_SECONDS * len(plan.sealed) + math.ceil(copied / _SLOWEST_COPY)


@dataclass(frozen=True)
class Shared:
    """The services that the drivers of all runs share."""

    plane: CourierPlane
    site: Site
    transport: Transport
    spool: PurePosixPath
    poll: SchedulerPoll
    staging: Staging
    downloads: Worker
    awake: TimeAwake


class RunContext:
    """One run as last read, with its plan, its folder in the spool, its report and its timers."""

    def __init__(self, shared: Shared, run: Run) -> None:
        self.shared, self.run = shared, run
        self.now = 0  # by the control plane's clock
        self.envelope = shared.plane.plan(run.number)
        self.plan = statements.unverified(Plan, self.envelope)
        self.run_folder = RunFolder(
            shared.transport, spool.run_folder(shared.spool, self.plan.nonce)
        )
        self.report = Report(doing="waiting its turn")
        self._since: dict[str, tuple[int, float]] = {}

    def say(self, doing: str, pending_reason: str | None = None) -> None:
        """Set the run's report, which the loop posts at the end of the step."""
        self.report = Report(doing=printable(doing), pending_reason=pending_reason)

    def stop(self, reason: str, detail: str = "") -> None:
        """Log that the run is stopping, and why."""
        stop = Stop(reason=reason, detail=printable(detail))
        self.shared.plane.note(self.run.number, "stopping", stop=stop)

    def waited(self, cause: str, seconds: int) -> bool:
        """Whether this courier has watched for so long, since it first asked about this cause.

        The control plane's clock and the courier's time awake must both say so.
        """
        awake = self.shared.awake.seconds
        then, awake_then = self._since.setdefault(cause, (self.now, awake))
        return self.now >= then + seconds and awake >= awake_then + seconds

    def stop_waiting(self, cause: str) -> None:
        """Reset the timer of this cause, so that the next `waited` starts it again."""
        self._since.pop(cause, None)

    @property
    def past_queue_deadline(self) -> bool:
        return decisions.past_queue_deadline(self.run, self.shared.site.queue_seconds, self.now)
