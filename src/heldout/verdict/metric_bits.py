"""How much a run's public score can carry."""

import math

from heldout.formats.plan import Plan


def metric_bits(plan: Plan) -> int:
    """The most that the declared metrics can carry: log2 of the values they can take.

    For a shard, this is the sum over its whole set.
    """
    steps = [
        round((round(m.max, m.decimals) - round(m.min, m.decimals)) * 10**m.decimals) + 1
        for m in plan.metrics.values()
    ]
    return math.ceil(math.log2(math.prod(steps))) * (plan.shard.total if plan.shard else 1)
