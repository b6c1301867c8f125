"""The scheduler seam. Jobs are found by nonce, since a scheduler reuses its ids."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Protocol

from heldout.formats.plan import Resources
from heldout.formats.record import Job


class Rejected(Exception):
    """The scheduler answered a submission with an error. The job may exist all the same."""


@dataclass(frozen=True)
class JobRequest:
    """What a run asks of the scheduler. `seconds` is the time limit, and `output` the job's log."""

    nonce: str
    seconds: int
    resources: Resources
    output: PurePosixPath
    needs_sif: bool
    needs_microvm: bool = False


@dataclass(frozen=True)
class Status:
    """A job as the scheduler lists it. `reason` says why it is pending."""

    id: str
    state: str
    reason: str


@dataclass(frozen=True)
class Ending:
    """A finished job's last state and exit code."""

    state: str
    exit_code: str | None


class Scheduler(Protocol):
    """What the courier needs of a batch scheduler.

    Every method but `recall` raises OSError if the scheduler cannot be reached.
    """

    poll_seconds: float

    def submit(self, request: JobRequest) -> None:
        """Queue the job on an exclusive node. Raises Rejected if the scheduler refuses it."""

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        """Return the status of each job that is listed, by nonce, in one call to the scheduler."""

    def describe(self, job_id: str, nonce: str) -> Job:
        """Return a job's details. Raises OSError if the id now belongs to another job."""

    def recall(self, job_id: str, nonce: str) -> Ending | None:
        """Look up how a job ended that `observe` no longer lists. None if there is no telling."""

    def configuration(self) -> bytes:
        """Return the scheduler's configuration, as it goes into the bundle."""

    def cancel(self, nonce: str) -> None:
        """Ask the scheduler to end the run's job, if there is one."""
