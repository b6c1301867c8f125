"""Gathers a dataset's shards into sets, and counts only each shard's first scored attempt."""

from dataclasses import dataclass, field

from heldout import shards
from heldout.audit.history import ShardSet
from heldout.formats.plan import Plan
from heldout.verdict.cautions import Caution
from heldout.verdict.chain import Evidence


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

    def add(self, e: Evidence) -> list[Caution]:
        """Take a run whose record has verified. Returns a caution if its score does not count."""
        if not (e.record and e.plan and (shard := e.plan.body.shard)):
            return []
        key, record = (shards.set_digest(e.plan.body), e.plan.signer.id), e.record.body
        found = self._sets.setdefault(key, _Gathered(e.plan.body))
        found.runs.append(record.run)
        if not e.run or e.run.body.reason:
            return []
        if earlier := found.counted.get(shard.number):
            said = f"run {earlier} had already scored shard {shard.number}, and only that counts."
            return [Caution("shard-not-counted", "not counted: scored before", said)]
        # A score that the node signed counts even if the run failed later, or it could be buried.
        found.counted[shard.number] = record.run
        found.shares.append(e.run.body.shares)
        found.confirmed &= record.summary.outcome == "succeeded"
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
