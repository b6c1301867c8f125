"""How much a run's public score can carry."""

import math

from heldout.formats.plan import Plan


def metric_bits(plan: Plan) -> int:
    """The most that the declared metrics can carry: log2 of the values they can take."""
    steps = [
        round((round(m.max, m.decimals) - round(m.min, m.decimals)) * 10**m.decimals) + 1
        for m in plan.metrics.values()
    ]
    return math.ceil(math.log2(math.prod(steps)))
