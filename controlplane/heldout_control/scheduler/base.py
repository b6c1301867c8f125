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
    nonce: str
    seconds: int
    resources: Resources
    output: PurePosixPath
    needs_sif: bool


@dataclass(frozen=True)
class Status:
    id: str
    state: str
    reason: str


@dataclass(frozen=True)
class Ending:
    state: str
    exit_code: str | None


class Scheduler(Protocol):
    """Every method but `recall` raises OSError if the scheduler cannot be reached."""

    poll_seconds: float

    def submit(self, request: JobRequest) -> None: ...

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        """In one call, whatever their number. Jobs that it does not know are absent."""

    def describe(self, job_id: str, nonce: str) -> Job: ...

    def recall(self, job_id: str, nonce: str) -> Ending | None:
        """How a job ended that `observe` no longer knows. None if there is no telling."""

    def configuration(self) -> bytes: ...

    def cancel(self, nonce: str) -> None: ...
