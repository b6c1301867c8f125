"""Finds a dataset's best model by the leaderboard's rules, from the operator's own records."""

from collections.abc import Sequence
from dataclasses import dataclass

from heldout import scores
from heldout.report import ranking
from heldout.verdict.programs import whole_digest
from heldout_control.console.listing import Listed


@dataclass(frozen=True)
class Best:
    run: Listed
    words: str  # its score
    models: int  # that were scored alike
    tied: bool
    left_out: int  # runs with another harness or other settings


def among(runs: Sequence[Listed], metric: str) -> Best | None:
    """`runs` come oldest first. Only the largest group that was scored alike is compared."""
    scored = [run for run in runs if metric in run.status.metrics]
    groups: dict[str, list[Listed]] = {}
    firsts: dict[str, dict[str, Listed]] = {}
    for run in scored:
        assert run.plan
        groups.setdefault(alike := ranking.conditions(run.plan), []).append(run)
        firsts.setdefault(alike, {}).setdefault(whole_digest(run.plan, run.plan.tested), run)
    if not groups:
        return None
    alike, lower = max(firsts, key=lambda key: len(firsts[key])), ranking.lower_is_better(metric)
    spans = [
        (ranking.span(run.status.metrics, metric, lower), run) for run in firsts[alike].values()
    ]
    (_, worst, _), best = max(spans, key=lambda each: each[0][0])
    return Best(
        run=best,
        words=scores.in_words(best.status.metrics)[metric],
        models=len(spans),
        tied=any(run is not best and its[2] >= worst for its, run in spans),
        left_out=len(scored) - len(groups[alike]),
    )
