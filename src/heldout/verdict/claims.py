"""Judges the claims that a plan signed against the metrics that its run gave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from heldout.formats.plan import Claim
from heldout.relations import exact


@dataclass(frozen=True)
class Finding:
    name: str
    metric: str
    claimed: float
    tolerance: float  # absolute, however the plan gave it
    found: float | None
    status: Literal["within", "outside", "missing"]


def judge(claims: Mapping[str, Claim], metrics: Mapping[str, float]) -> list[Finding]:
    return [_judge(name, claim, metrics.get(claim.metric)) for name, claim in claims.items()]


def _judge(name: str, claim: Claim, found: float | None) -> Finding:
    said = (name, claim.metric, claim.value, float(claim.margin))
    if found is None:
        return Finding(*said, None, "missing")
    within = abs(exact(found) - exact(claim.value)) <= claim.margin
    return Finding(*said, found, "within" if within else "outside")
