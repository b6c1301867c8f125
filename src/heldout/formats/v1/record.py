"""Version 1 of `heldout.formats.record`."""

from typing import Literal

from heldout.formats.base import Count, Digest, Format, Positive, Statement, Text, Word
from heldout.formats.v1.node import Counts
from heldout.formats.v1.observed import Probe, Runtime
from heldout.formats.v1.plan import MetricName
from heldout.formats.v1.words import Level, Outcome, Reason, Role


class Job(Format):
    scheduler: Literal["slurm", "simulator"]
    id: Word
    state: Text
    exit_code: Text | None
    partition: Text
    account: Text | None = None
    qos: Text | None = None
    reservation: Text | None = None
    node: Text | None
    exclusive: bool
    sharing: Text
    config: Digest | None


class ImageUse(Format):
    digest: Digest
    uid: Count | None


class Wipe(Format):
    receipt: Digest
    clean: bool


class Summary(Format):
    outcome: Outcome
    reason: Reason | None
    detail: Text
    level: Level | None
    runtime: Runtime | None
    images: dict[Role, ImageUse]
    probes: list[Probe]
    counts: Counts | None
    wipe: Wipe | None
    metrics: dict[MetricName, float]


class Stop(Format):
    reason: Reason
    detail: Text = ""


class Record(Statement):
    KIND = "record"

    run: Positive
    admitted: bool
    policy: Digest
    stop: Stop | None
    job: Job | None
    summary: Summary
    members: dict[Word, Digest]

    def subjects(self) -> dict[str, str]:
        return self.members
