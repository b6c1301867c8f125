"""Verifies bundles for `heldout compare` and sweeps, and says whether their runs agree."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import comparison, statements
from heldout.comparison import FlatRun, Score
from heldout.errors import EvidenceError, InputError
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict.cautions import Caution
from heldout.verdict.claims import Finding
from heldout.verdict.result import Verdict
from heldout_app.auditor import bundle_checks


@dataclass(frozen=True)
class Run:
    """A bundle that has verified, with the facts that are compared."""

    path: Path
    verdict: Verdict
    plan: Plan  # if the gate refused it, only the operator vouches for it, and it has no score
    flat: FlatRun
    trust: str  # the file under which it verified
    results: str | None  # the digest of its sealed results

    @property
    def trusted(self) -> str:
        """The run's level and trust file, in words."""
        return f"at level {self.verdict.level or 'none'} under {self.trust}"


@dataclass(frozen=True)
class Comparison:
    """The result of `heldout compare`. Its fields are the keys of --json."""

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
    """Verify a bundle under the first trust file that accepts it, or raise EvidenceError.

    The files are never merged, since one party's keys could then vouch for another's.
    """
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
        flat, results = comparison.flatten(plan, checked), checked.digests.get(Member.RESULTS)
        return Run(path, verdict, plan, flat, name, results)
    said = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
    raise EvidenceError(f"{path} verifies under none of the trust files:{said}")


def check_one_dataset(runs: Sequence[Run]) -> None:
    """Raise InputError unless all of the runs used the same dataset."""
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
    """Verify two bundles of one dataset, and compare their scores and their layers."""
    runs = [opened(first, trusts), opened(second, trusts)]
    check_one_dataset(runs)
    a, b = (run.verdict for run in runs)
    plans = [run.plan for run in runs if run.verdict.name]
    scores = comparison.scores(a.metrics, b.metrics, plans)
    return Comparison(
        agree=comparison.agree(scores),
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
    """Name, by layer, the facts that differ between two groups of runs."""
    return comparison.differing_by_layer([run.flat for run in first], [run.flat for run in second])
