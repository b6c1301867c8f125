"""Shows the shards of one evaluation as one run. These are the operator's records, unverified."""

from dataclasses import dataclass

from heldout import shards, statements
from heldout.formats.base import LEVELS, Outcome
from heldout.formats.node import RunStatement
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import RunStatus
from heldout_control.plane import ControlPlane


@dataclass(frozen=True)
class ShardSet:
    """`status` is the whole set's, under the number of its first run."""

    status: RunStatus
    total: int
    attempts: list[tuple[int, RunStatus]]  # each with its shard's number
    counted: list[int]  # the first run of each shard that succeeded


def of_run(plane: ControlPlane, view: EvaluatorView, number: int) -> ShardSet | None:
    """The set that a run belongs to, or None if it is no shard."""
    attempts = [(shard, view.status(run)) for run, shard in plane.runs.same_set(number).items()]
    if not attempts:
        return None
    plan = statements.unverified(Plan, plane.plan(number))
    assert plan.shard
    scored = {shard: run for shard, run in reversed(attempts) if run.outcome == "succeeded"}
    under_way = [run for shard, run in attempts if not run.outcome and shard not in scored]
    metrics: dict[str, float] = {}
    outcome: Outcome | None = None if under_way else "failed"
    if len(scored) == plan.shard.total:
        signed = (plane.runs.get(run.run).documents[Member.RUN] for run in scored.values())
        said = (statements.unverified(RunStatement, plane.ledger.document(d)) for d in signed)
        outcome, metrics = "succeeded", shards.metrics_of((s.shares for s in said), plan.metrics)
    first = min((run for _, run in attempts), key=lambda run: run.run)
    levels = [run.level for run in scored.values() if run.level]
    whole = {
        "name": plan.name,
        "state": under_way[0].state if under_way else "recorded",
        "outcome": outcome,
        "reason": None,
        "level": min(levels, key=LEVELS.index, default=None),
        "metrics": metrics,
    }
    counted = [run.run for run in scored.values()]
    return ShardSet(first.model_copy(update=whole), plan.shard.total, attempts, counted)
