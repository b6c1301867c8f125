"""Whether two verified runs agree, and in which layers they differed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import statements
from heldout.errors import EvidenceError, InputError
from heldout.formats.plan import Part, Plan
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.relations import exact
from heldout.verdict import chain
from heldout.verdict.cautions import Caution
from heldout.verdict.claims import Finding
from heldout.verdict.result import Verdict
from heldout_app.auditor import bundle_checks

Layers = dict[str, dict[str, object]]


@dataclass(frozen=True)
class Run:
    path: Path
    verdict: Verdict
    plan: Plan  # if the gate refused it, only the operator vouches for it, and it has no score
    layers: Layers
    trust: str  # the file under which it verified

    @property
    def trusted(self) -> str:
        return f"at level {self.verdict.level or 'none'} under {self.trust}"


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
    one_run: bool  # given twice, so nothing was reproduced
    public: bool
    runs: list[int | None]
    outcomes: list[str | None]
    metrics: list[Score]
    claims: list[list[Finding]]  # each run's own, which do not decide `agree`
    cautions: list[list[Caution]]  # likewise
    differences: dict[str, list[str]]  # by layer
    trusted: list[str]  # each run's level and trust file

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def opened(path: Path, trusts: Mapping[str, Trust]) -> Run:
    """It must verify whole under one file: merged, one party's keys could vouch for another's."""
    faults = {}
    for name, trust in trusts.items():
        try:
            verdict, checked = bundle_checks.verified(path, trust)
        except EvidenceError as error:
            if len(trusts) == 1:
                raise
            faults[name] = error
            continue
        plan = statements.unverified(Plan, checked.content[Member.PLAN])
        return Run(path, verdict, plan, _layers(verdict, checked, plan), name)
    said = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
    raise EvidenceError(f"{path} verifies under none of the trust files:{said}")


def check_one_dataset(runs: Sequence[Run]) -> None:
    for run in runs:
        if _dataset(run) != _dataset(runs[0]):
            both = " and ".join(
                f"{r.verdict.dataset} in {r.path} ({_dataset(r)})" for r in (runs[0], run)
            )
            raise InputError(
                f"the runs are not comparable, since they used different datasets: {both}."
            )


def _dataset(run: Run) -> str:
    if run.verdict.public:
        return f"public, sha256 {run.plan.dataset}"
    return f"sha256 {run.verdict.digests['dataset']}"


def compare(first: Path, second: Path, trusts: Mapping[str, Trust]) -> Comparison:
    runs = [opened(first, trusts), opened(second, trusts)]
    check_one_dataset(runs)
    a, b = (run.verdict for run in runs)
    plans = [run.plan for run in runs if run.verdict.name]
    scores = [_score(name, a, b, plans) for name in a.metrics | b.metrics]
    return Comparison(
        agree=bool(scores) and all(score.agrees for score in scores),
        one_run=runs[0].plan == runs[1].plan,
        public=a.public,
        runs=[a.run, b.run],
        outcomes=[a.outcome, b.outcome],
        metrics=scores,
        claims=[a.claims, b.claims],
        cautions=[a.cautions, b.cautions],
        differences=differences(runs[:1], runs[1:]),
        trusted=[run.trusted for run in runs],
    )


def differences(first: Sequence[Run], second: Sequence[Run]) -> dict[str, list[str]]:
    """By layer, the facts that have a value on one side which the other side never had."""

    def differs(layer: str, name: str) -> bool:
        a, b = ([run.layers[layer].get(name) for run in side] for side in (first, second))
        return any(value not in a or value not in b for value in a + b)

    found = {}
    for layer in first[0].layers:
        names = dict.fromkeys(name for run in (*first, *second) for name in run.layers[layer])
        found[layer] = [name for name in names if differs(layer, name)]
    return found


def _score(name: str, a: Verdict, b: Verdict, plans: list[Plan]) -> Score:
    # The stricter of the two, so that a later plan cannot widen what an earlier one signed.
    tolerance = min(plan.metrics[name].tolerance for plan in plans if name in plan.metrics)
    first, second = a.metrics.get(name), b.metrics.get(name)
    if first is None or second is None:
        return Score(name, first, second, tolerance, agrees=False)
    gap = abs(exact(first) - exact(second))  # in binary, 0.4 - 0.3 exceeds 0.1
    return Score(name, first, second, tolerance, agrees=gap <= exact(tolerance))


def _layers(verdict: Verdict, e: chain.Evidence, plan: Plan) -> Layers:
    environment: dict[str, object] = {
        "site": verdict.site and verdict.site.name,
        "node": e.certificate and e.certificate.body.node,
        "kernel": e.prolog and e.prolog.body.kernel,
        "CPU": e.observed and e.observed.cpu,
        "runtime": e.observed and e.observed.runtime,
        "relay image": verdict.digests.get("relay"),
    }
    return {
        "environment": environment,
        "input": _facts("model", plan.model),
        "control": {
            **plan.ambient,
            "address randomisation": plan.address_randomisation,
            "limits": plan.limits,
            "resources": plan.resources,
        },
        "evaluation": {
            **_facts("harness", plan.harness),
            "declared metrics": plan.metrics,
            "validation": plan.validation,
            "claims": plan.claims,
        },
    }


def _facts(role: str, part: Part | None) -> dict[str, object]:
    return {f"{role} {name}": value for name, value in part or ()}
