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


class Scheduler(Protocol):
    """Every method raises OSError if the scheduler cannot be reached."""

    poll_seconds: float

    def submit(self, request: JobRequest) -> None: ...

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        """In one call, whatever their number. Jobs that it does not know are absent."""

    def describe(self, job_id: str, nonce: str) -> Job: ...

    def configuration(self) -> bytes: ...

    def cancel(self, nonce: str) -> None: ...
