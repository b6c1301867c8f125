"""How the shards of one evaluation belong together, and how their counts give one score.

Only a share of items can be added up exactly, so a shard signs two counts for each metric.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from heldout.encoding import canonical, sha256
from heldout.formats.plan import Metric, Plan
from heldout.formats.shard import Share

Shares = Mapping[str, Share]

_ENDS = ("_low", "_high")
_Z = 1.9599639845400536  # the normal distribution's 97.5% point


def set_digest(plan: Plan) -> str:
    """A digest that shards have in common only if they are parts of one evaluation."""
    assert plan.shard
    shard = plan.shard.model_copy(update={"number": 1, "attempt": 1})
    common = plan.model_copy(update={"nonce": "", "sequence": 1, "shard": shard})
    # Without the defaults, so that a later field leaves the digest as it is.
    return sha256(canonical(common.model_dump(exclude_defaults=True)))


def counted(declared: Collection[str]) -> list[str]:
    """The metrics that a shard counts: all but the ends of their intervals."""
    ends = {name + end for name in declared for end in _ENDS}
    return [name for name in declared if name not in ends]


def plan_faults(plan: Plan) -> Iterator[str]:
    """Each reason why a shard's results could not be combined with the others'."""
    shares = counted(plan.metrics)
    derived = {*shares, *(name + end for name in shares for end in _ENDS)}
    for name, metric in plan.metrics.items():
        if (metric.min, metric.max) != (0, 1) or metric.pattern or name not in derived:
            yield f"{name} cannot be combined across shards: it is no count of items, from 0 to 1"
    if plan.validation.relations:
        yield "validation.relations cannot be checked on a shard, which has only part of the score"


def metrics_of(parts: Iterable[Shares], declared: Mapping[str, Metric]) -> dict[str, float]:
    """The declared metrics over all of these shards' items, with Wilson's 95% intervals."""
    parts, values = list(parts), dict[str, float]()
    for name in counted(declared):
        right, of = sum(p[name].right for p in parts), sum(p[name].of for p in parts)
        values |= zip((name, *(name + end for end in _ENDS)), _wilson(right, of), strict=True)
    return {name: round(values[name], metric.decimals) for name, metric in declared.items()}


def _wilson(right: int, of: int) -> tuple[float, float, float]:
    if not of:
        return 0.0, 0.0, 1.0
    share = right / of
    middle = (right + _Z**2 / 2) / (of + _Z**2)
    half = _Z * math.sqrt(right * (1 - share) + _Z**2 / 4) / (of + _Z**2)
    return share, max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))
