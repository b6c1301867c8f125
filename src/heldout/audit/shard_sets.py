"""Gathers a dataset's shards into sets, and counts only each shard's first scored attempt."""

from dataclasses import dataclass, field

from heldout import shards
from heldout.audit.history import ShardSet
from heldout.formats.plan import Plan
from heldout.verdict.cautions import Caution
from heldout.verdict.chain import Evidence


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One attempt at one shard."""

    run: int
    plan: Plan
    signer: str  # the plan's
    shares: shards.Shares | None  # None unless the node signed a score
    succeeded: bool

    @classmethod
    def of(cls, e: Evidence) -> "Attempt | None":
        """What a run whose record has verified attempted, or None if it is no shard."""
        if not (e.record and e.plan and e.plan.body.shard):
            return None
        return cls(
            run=e.record.body.run,
            plan=e.plan.body,
            signer=e.plan.signer.id,
            shares=e.run.body.shares if e.run and not e.run.body.reason else None,
            succeeded=e.record.body.summary.outcome == "succeeded",
        )


@dataclass
class _Gathered:
    plan: Plan
    runs: list[int] = field(default_factory=list)
    counted: dict[int, int] = field(default_factory=dict)  # each shard's run
    shares: list[shards.Shares] = field(default_factory=list)
    confirmed: bool = True


class ShardSets:
    """Attempts count in the order of their records, in which their scores became known."""

    def __init__(self) -> None:
        self._sets: dict[tuple[str, str], _Gathered] = {}

    def add(self, attempt: Attempt) -> list[Caution]:
        """Returns a caution if the attempt's score does not count."""
        shard, key = attempt.plan.shard, (shards.set_digest(attempt.plan), attempt.signer)
        assert shard
        found = self._sets.setdefault(key, _Gathered(attempt.plan))
        found.runs.append(attempt.run)
        if attempt.shares is None:
            return []
        if earlier := found.counted.get(shard.number):
            said = f"run {earlier} had already scored shard {shard.number}, and only that counts."
            return [Caution("shard-not-counted", "not counted: scored before", said)]
        # A score that the node signed counts even if the run failed later, or it could be buried.
        found.counted[shard.number] = attempt.run
        found.shares.append(attempt.shares)
        found.confirmed &= attempt.succeeded
        return []

    def close(self) -> list[ShardSet]:
        return [_shown(digest, found) for (digest, _), found in self._sets.items()]


def _shown(digest: str, found: _Gathered) -> ShardSet:
    assert found.plan.shard
    total = found.plan.shard.total
    whole = len(found.counted) == total
    metrics = shards.metrics_of(found.shares, found.plan.metrics) if whole else {}
    return ShardSet(
        set=digest,
        name=found.plan.name,
        total=total,
        runs=sorted(found.runs),
        counted=[found.counted[number] for number in sorted(found.counted)],
        metrics=metrics if found.confirmed else {},
        unconfirmed_metrics={} if found.confirmed else metrics,
    )
