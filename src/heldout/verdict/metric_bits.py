"""How much a run's public score can carry."""

import math

from heldout import shards
from heldout.formats.plan import Plan


def metric_bits(plan: Plan) -> int:
    """The most that the declared metrics can carry: log2 of the values they can take.

    For a shard, this is what the counts of its whole set can carry. None exceeds the call budget.
    """
    if plan.shard:
        pairs = math.comb(plan.limits.calls + 2, 2)
        return math.ceil(math.log2(pairs) * len(shards.counted(plan.metrics)) * plan.shard.total)
    steps = [
        round((round(m.max, m.decimals) - round(m.min, m.decimals)) * 10**m.decimals) + 1
        for m in plan.metrics.values()
    ]
    return math.ceil(math.log2(math.prod(steps)))
