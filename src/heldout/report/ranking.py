"""Ranks the models of an audited history. Only runs that were scored alike are ranked together."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from heldout import scores
from heldout.audit import AuditedRun, DatasetHistory
from heldout.config import pinned_env
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.verdict import programs, shard_set
from heldout.verdict.plan_rules import BUILTIN_SETTINGS
from heldout.verdict.result import Verdict
from heldout.verdict.shard_set import Checked

_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(mae|r?mse|loss|error|perplexity|wer|cer)(?![a-z])")


@dataclass(frozen=True)
class Scored:
    """One run with a score, or one whole set of shards."""

    runs: list[AuditedRun]
    plan: Plan
    verdict: Verdict
    evaluator: str  # the key that signed the plan
    has_namesake: bool = False  # another model in its ranking has the same label

    @property
    def model(self) -> programs.Program:
        return self.verdict.programs[self.plan.tested.name]

    @property
    def name(self) -> str:
        label, digest = self.model.label, self.model.digest[:12]
        if label is None:
            return f"unnamed model {digest}"
        return f"{label} ({digest})" if self.has_namesake else label


@dataclass(frozen=True)
class Row:
    rank: int
    tied_with: list[str]  # the models whose intervals overlap this one's
    first: Scored
    repeats: list[Scored]


@dataclass(frozen=True)
class Board:
    metric: str
    lower_is_better: bool
    rows: list[Row]  # best first


@dataclass(frozen=True)
class Standings:
    dataset: DatasetHistory
    boards: list[Board]
    others: list[AuditedRun]  # the attempts that gave no whole score


def standings(
    dataset: DatasetHistory, bundles: Mapping[int, Checked], metric: str | None, better: str | None
) -> Standings:
    """`bundles` has each run that succeeded, by its number."""
    groups: dict[str, list[Scored]] = {}
    for scored in sorted(_scored(dataset, bundles), key=lambda each: each.runs[0].position):
        groups.setdefault(conditions(scored.plan), []).append(scored)
    boards = [_board(group, metric, better) for group in groups.values()]
    ranked = {run.run for group in groups.values() for scored in group for run in scored.runs}
    boards.sort(key=lambda board: -len(board.rows))
    return Standings(dataset, boards, [run for run in dataset.runs if run.run not in ranked])


def check_metric(found: Sequence[Standings], metric: str | None) -> None:
    if metric and all(board.metric != metric for each in found for board in each.boards):
        raise InputError(f"no run has the metric {printable(metric)}. Leave out --metric.")


def _scored(dataset: DatasetHistory, bundles: Mapping[int, Checked]) -> Iterator[Scored]:
    runs = {run.run: run for run in dataset.runs}
    wholes = [[run.run] for run in dataset.runs if run.outcome == "succeeded"]
    wholes = [[number] for [number] in wholes if not bundles[number].verdict.shards]
    for numbers in (*wholes, *(each.counted for each in dataset.shard_sets if each.metrics)):
        first = bundles[numbers[0]]
        assert first.plan and first.evaluator
        verdict = first.verdict
        if verdict.shards:
            verdict = shard_set.combine({str(number): bundles[number] for number in numbers})
        yield Scored([runs[n] for n in sorted(numbers)], first.plan, verdict, first.evaluator)


def conditions(plan: Plan) -> str:
    """All that shapes a score, apart from the model and the resources that it needs."""
    # A program that runs alone scores itself, so it is its own harness.
    alone = "" if plan.model else programs.whole_digest(plan, plan.harness)
    return f"{plan.dataset} {alone} {scoring(plan)}"


def scoring(plan: Plan) -> str:
    """The same without the data: the harness and its settings."""
    others = [part for part in plan.containers if part is not plan.tested]
    alike = [part.model_copy(update={"env": _without_model_name(part.env)}) for part in others]
    found = [
        [(part.name, programs.whole_digest(plan, part)) for part in alike],
        plan.harness.network,
        plan.harness.allow,
        plan.sandbox and plan.sandbox.limits,
        sorted(plan.metrics.items()),
        (plan.limits.call_seconds, plan.limits.body_bytes),
        plan.ambient.get("HELDOUT_SEED"),
        sorted(pinned_env.changed(plan.ambient, plan.resources.cpus).items()),
    ]
    return repr(found)


def _without_model_name(env: dict[str, str]) -> dict[str, str]:
    """The built-in harness puts what the server calls its model into each request."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        settings = json.loads(env[BUILTIN_SETTINGS])
        name = settings["request"].pop("model")
        # A placeholder there would show this model a column that the others do not get.
        if isinstance(name, str) and "{" not in name:
            return env | {BUILTIN_SETTINGS: json.dumps(settings)}
    return env


def lower_is_better(metric: str) -> bool:
    """A guess from its name."""
    return bool(_LOWER_IS_BETTER.search(metric.partition("/")[0].lower()))


def span(metrics: Mapping[str, float], metric: str, lower: bool) -> tuple[float, float, float]:
    """A score with its interval's worse and better end, all negated if lower is better."""
    value = metrics[metric]
    low, high = scores.interval(metrics, metric) or (value, value)
    return (-value, -high, -low) if lower else (value, low, high)


def _board(group: list[Scored], metric: str | None, better: str | None) -> Board:
    names = group[0].verdict.metrics
    if metric and metric not in names:
        metric = better = None
    metric = metric or ("accuracy" if "accuracy" in names else scores.overall(names)[0])
    lower = better == "lower" if better else lower_is_better(metric)
    by_model: dict[str, list[Scored]] = {}
    for scored in group:
        by_model.setdefault(scored.model.digest, []).append(scored)
    labels = Counter(runs[0].model.label for runs in by_model.values())
    for runs in by_model.values():
        runs[0] = replace(runs[0], has_namesake=labels[runs[0].model.label] > 1)

    def its_span(scored: Scored) -> tuple[float, float, float]:
        return span(scored.verdict.metrics, metric, lower)

    # A model's first score counts, or running it again and again would lift it.
    ordered = sorted(by_model.values(), key=lambda runs: -its_span(runs[0])[0])
    rows = []
    for first, *repeats in ordered:
        value, worst, best = its_span(first)
        rivals = [(runs[0], its_span(runs[0])) for runs in ordered if runs[0] is not first]
        tied = [rival.name for rival, its in rivals if its[1] <= best and worst <= its[2]]
        rows.append(Row(1 + sum(its[0] > value for _, its in rivals), tied, first, repeats))
    return Board(metric, lower, rows)
