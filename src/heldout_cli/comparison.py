"""Whether two verified runs agree, and in which layers they differed."""

from dataclasses import asdict, dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from heldout.errors import InputError
from heldout.formats.plan import Plan
from heldout.formats.trust import Trust
from heldout.verdict import chain
from heldout.verdicts import Verdict
from heldout_cli import auditor


@dataclass(frozen=True)
class Score:
    name: str
    first: float | None
    second: float | None
    tolerance: float
    agrees: bool


@dataclass(frozen=True)
class Comparison:
    agree: bool
    runs: list[int | None]
    outcomes: list[str | None]
    metrics: list[Score]
    differences: dict[str, list[str]]  # by layer

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare(first: Path, second: Path, trust: Trust) -> Comparison:
    (a, in_a), (b, in_b) = _opened(first, trust), _opened(second, trust)
    if a.digests["dataset"] != b.digests["dataset"]:
        raise InputError(
            "the runs are not comparable, since they used different sealed datasets: "
            f"{a.dataset} (sha256 {a.digests['dataset']}) and "
            f"{b.dataset} (sha256 {b.digests['dataset']})."
        )
    plans = [e.plan.body for e in (in_a, in_b) if e.plan]
    scores = [_score(name, a, b, plans) for name in a.metrics | b.metrics]
    before, after = _layers(a, in_a), _layers(b, in_b)
    differences = {
        layer: [name for name in facts | after[layer] if facts.get(name) != after[layer].get(name)]
        for layer, facts in before.items()
    }
    return Comparison(
        agree=bool(scores) and all(score.agrees for score in scores),
        runs=[a.run, b.run],
        outcomes=[a.outcome, b.outcome],
        metrics=scores,
        differences=differences,
    )


def _opened(path: Path, trust: Trust) -> tuple[Verdict, chain.Evidence]:
    verdict, read = auditor.verified(path, trust)
    evidence = chain.Evidence(trust, read.content, read.digests)
    chain.follow_all(evidence)
    return verdict, evidence


def _score(name: str, a: Verdict, b: Verdict, plans: list[Plan]) -> Score:
    # The stricter of the two, so that a later plan cannot widen what an earlier one signed.
    tolerance = min(plan.metrics[name].tolerance for plan in plans if name in plan.metrics)
    first, second = a.metrics.get(name), b.metrics.get(name)
    if first is None or second is None:
        return Score(name, first, second, tolerance, agrees=False)
    gap = abs(Decimal(repr(first)) - Decimal(repr(second)))  # in binary, 0.4 - 0.3 exceeds 0.1
    return Score(name, first, second, tolerance, agrees=gap <= Decimal(repr(tolerance)))


def _layers(verdict: Verdict, e: chain.Evidence) -> dict[str, dict[str, object]]:
    environment: dict[str, object] = {
        "site": verdict.site and verdict.site.name,
        "node": e.certificate and e.certificate.body.node,
        "kernel": e.prolog and e.prolog.body.kernel,
        "CPU": e.observed and e.observed.cpu,
        "runtime": e.observed and e.observed.runtime,
        "relay image": verdict.digests.get("relay"),
    }
    if e.plan is None:
        return {"environment": environment, "input": {}, "control": {}, "evaluation": {}}
    plan = e.plan.body
    model, harness = (
        {f"{role} {name}": value for name, value in plan.parts()[role].model_dump().items()}
        for role in ("model", "harness")
    )
    return {
        "environment": environment,
        "input": model,
        "control": {**plan.ambient, "limits": plan.limits, "resources": plan.resources},
        "evaluation": {**harness, "declared metrics": plan.metrics},
    }
