"""The operator's job record, and the names of a bundle's members."""

from typing import Literal

from heldout.formats.base import (
    PLAN_VERSIONS,
    Count,
    Digest,
    Format,
    Level,
    Outcome,
    Positive,
    Reason,
    Statement,
    Text,
    Word,
)
from heldout.formats.node import Counts
from heldout.formats.observed import Probe, Runtime
from heldout.formats.plan import MetricName


class Member:
    TERMS = "terms.json"
    PLAN = "plan.json"
    CERTIFICATE = "node-cert.json"
    PROLOG = "prolog.json"
    POLICY = "policy.toml"
    REQUEST = "request.json"
    RELEASE = "release.json"
    DENIAL = "denial.json"
    RUN = "run.json"
    RESULTS = "results.age"
    START_LOG = "model-start.log"
    RECEIPT = "receipt.json"
    SCHEDULER_CONFIG = "scheduler-config.txt"
    RECORD = "record.json"
    CHECKPOINT = "checkpoint"
    PROOF = "proof.json"
    OFFER = "offer.json"
    MODEL_REQUEST = "model-request.json"
    MODEL_RELEASE = "model-release.json"
    MODEL_DENIAL = "model-denial.json"

    STAMPED_CHECKPOINT = "stamped-checkpoint"
    STAMPED_PROOF = "stamped-proof.json"
    STAMPS = tuple(f"stamp-{number}.tsr" for number in range(1, 5))

    # A bundle has these only if its ledger is stamped. No record names them either.
    OF_STAMPS = (STAMPED_CHECKPOINT, STAMPED_PROOF, *STAMPS)
    # These three are made after the record, so it cannot name them.
    UNLISTED = (RECORD, CHECKPOINT, PROOF)
    OF_START = (CERTIFICATE, PROLOG, POLICY)
    FOR_KEY = (*OF_START, REQUEST)
    FROM_NODE = (*FOR_KEY, MODEL_REQUEST, RUN, RESULTS, START_LOG, RECEIPT)
    OF_OFFER = (OFFER, MODEL_REQUEST, MODEL_RELEASE, MODEL_DENIAL)
    ALL = (
        *(TERMS, PLAN, *FROM_NODE, RELEASE, DENIAL, SCHEDULER_CONFIG, *UNLISTED),
        *(OFFER, MODEL_RELEASE, MODEL_DENIAL, *OF_STAMPS),
    )


class Job(Format):
    """What the scheduler said. The state is `UNKNOWN` if it forgot the job before we saw it end."""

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
    """What follows from the other members. The verifier works it out again and compares."""

    outcome: Outcome
    reason: Reason | None
    detail: Text
    level: Level | None
    runtime: Runtime | None
    images: dict[Word, ImageUse]
    probes: list[Probe]
    counts: Counts | None
    wipe: Wipe | None
    metrics: dict[MetricName, float]


class Stop(Format):
    """Why the control plane itself refused or gave up on a run."""

    reason: Reason
    detail: Text = ""


class Record(Statement):
    KIND = "record"
    VERSIONS = PLAN_VERSIONS

    run: Positive
    admitted: bool
    policy: Digest  # the one that the node signed or, if no node did, the gate's copy
    stop: Stop | None
    job: Job | None
    summary: Summary
    members: dict[Word, Digest]

    def subjects(self) -> dict[str, str]:
        return self.members
