"""What a reader must know beside a run's score, or beside its lack of one.

A caution never changes a verdict's status. Every report that shows the run shows its cautions.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from heldout.config import pinned_env
from heldout.formats.base import printable
from heldout.formats.observed import MicroVm
from heldout.formats.plan import Plan
from heldout.formats.record import Summary
from heldout.verdict import clocks, gpus, microvm
from heldout.verdict.chain import Evidence
from heldout.verdict.ledger_proof import Log
from heldout.verdict.plan_rules import BUILTIN_SETTINGS

_FEW_DECIMALS = 2  # with fewer, rounding can move a share by five points or more
ONE_SHARD = "one-shard"
_QUOTED = 400  # characters of a plan's own text in one caution


@dataclass(frozen=True, slots=True)
class Caution:
    """`id` is stable, `label` fits in a table's cell, and `detail` says it in full."""

    id: str
    label: str
    detail: str


LATE_RELEASE = Caution(
    "late-release",
    "release logged after the record",
    "the broker released the key, and the operator logged that only after the record. That the "
    "job never got the key, and so has no score, is the operator's word.",
)
_ACCOUNTS_WORD = Caution(
    "level-operator",
    "on the submitting account's word",
    "at level `operator` the centre vouches for nothing. The submitting account holds the site's "
    "key, could read the data, and could have signed any result.",
)


def of(e: Evidence, summary: Summary, log: Log, stamped: int | None = None) -> list[Caution]:
    """The cautions for a run whose record has passed every check, and was stamped at that time."""
    found = [_ACCOUNTS_WORD] if summary.level == "operator" else []
    if summary.outcome != "succeeded":
        found += _lost_score(e, summary)
    if e.plan and e.release:
        found += of_plan(e.plan.body)
        if fault := e.observed and next(gpus.faults(e.plan.body, e.observed), None):
            found.append(Caution("gpus-missing", "ran without its GPUs", f"{fault}."))
        if e.observed and e.observed.microvm:
            found += _of_the_guest(e.plan.body, e.observed.microvm)
    if said := clocks.disagreement(e, log, stamped):
        found.append(Caution("times-disagree", "signed times disagree", said))
    elif said := clocks.long_wait(e, log):
        found.append(Caution("long-wait", "started long after its admission", said))
    return found


def of_plan(plan: Plan) -> list[Caution]:
    """The cautions that follow from a plan alone."""
    return [*_programs(plan), *_scoring(plan)]


def labels(found: Iterable[Caution]) -> str:
    """The cautions' labels on one line, each once."""
    return "; ".join(dict.fromkeys(caution.label for caution in found))


def unconfirmed_metrics(e: Evidence, summary: Summary) -> dict[str, float]:
    """The score that the node signed for a run that failed afterwards."""
    if summary.outcome == "succeeded" or e.run is None or e.run.body.reason:
        return {}
    return e.run.body.metrics


def _of_the_guest(plan: Plan, seen: MicroVm) -> Iterator[Caution]:
    name = plan.tested.name
    if seen.restored:
        yield Caution(
            "own-kernel",
            f"{name}'s kernel is the snapshot's",
            "the guest went on with the kernel in its snapshot's memory. Only the image's digest "
            "pins that kernel, which may differ from the one that the plan names.",
        )
    elif seen.kernel != seen.site_kernel:
        who = "provider" if plan.tested.sealed else "evaluator"
        yield Caution(
            "own-kernel",
            f"{name}'s kernel is not the site's",
            f"the {who} chose the {name}'s kernel, which differs from the site's own. A kernel "
            "can change all that its image does, so check its digest as you would the image's.",
        )
    if microvm.is_fork(plan) and not seen.restored:
        yield Caution(
            "cold-boot",
            "snapshot booted cold",
            "QEMU could not restore the snapshot's memory, so its disk was booted. The daemons "
            "and kernel modules that the set-up had started were missing.",
        )


def _lost_score(e: Evidence, summary: Summary) -> Iterator[Caution]:
    """Several parties can make a run fail once they know that its score is bad."""
    if metrics := unconfirmed_metrics(e, summary):
        score = ", ".join(f"{printable(name)} = {value:.15g}" for name, value in metrics.items())
        yield Caution(
            "unconfirmed-score",
            f"unconfirmed score signed by the node: {score}",
            f"the node signed the score {score}, which is unconfirmed because the run failed "
            "afterwards. The operator could have caused that failure after seeing the score, by "
            "leaving out evidence, stopping the run or misreporting the job.",
        )
    elif e.run is None and _may_have_scored(e):
        yield Caution(
            "run-statement-missing",
            "a score may be withheld",
            "the job may have signed a score, but the record lacks its run statement. The "
            "operator could have caused this failure, by leaving the statement out.",
        )
    elif e.plan and summary.reason in ("metrics-out-of-range", "validation-failed"):
        plan = e.plan.body
        ranges = [f"{name} from {m.min:.15g} to {m.max:.15g}" for name, m in plan.metrics.items()]
        checks = [*ranges, *plan.validation.relations, *plan.validation.files]
        yield Caution(
            "score-rejected",
            "the plan's checks rejected the result",
            "the plan's own checks rejected the result, so this failure may stand for a score "
            f"that the evaluator did not want. They cover: {_quoted('; '.join(checks))}.",
        )
    elif e.release:
        yield Caution(
            "no-score",
            "key released, but no score",
            "the key was released, and the run gave no score. The harness, the model or the "
            "operator could have caused the failure, to end a run that was going badly.",
        )


def _may_have_scored(e: Evidence) -> bool:
    if e.receipt:  # it names the run statement, if the job signed one
        return e.receipt.body.run is not None
    # A denial proves nothing here: an operator who runs the broker can sign one afterwards.
    job = e.record.body.job if e.record else None
    return bool(e.prolog or e.denial or (job and job.node))


def _programs(plan: Plan) -> Iterator[Caution]:
    """An image's digest does not say what was started in it."""
    for role, part in plan.parts().items():
        if part.command:
            yield Caution(
                f"{role}-command",
                f"{role}'s command replaced",
                f"the plan replaced the {role}'s command, so its image's own program may not "
                f"have run. The command was: {_quoted(' '.join(part.command))}",
            )
        if part.workdir:
            yield Caution(
                f"{role}-workdir",
                f"{role}'s working folder changed",
                f"the plan changed the {role}'s working folder, which can change the code and "
                f"files that its image loads. The plan set it to: {_quoted(part.workdir)}",
            )
        if env := {name: value for name, value in part.env.items() if name != BUILTIN_SETTINGS}:
            yield Caution(
                f"{role}-env",
                f"{role}'s environment changed",
                f"the plan changed the {role}'s environment, which can change what its image "
                f"does. It set: {_variables(env)}",
            )
    if changed := pinned_env.changed(plan.ambient, plan.resources.cpus):
        yield Caution(
            "ambient",
            "pinned environment changed",
            f"the plan changed pinned variables of the environment. It set: {_variables(changed)}",
        )


def _scoring(plan: Plan) -> Iterator[Caution]:
    if shard := plan.shard:
        yield Caution(
            ONE_SHARD,
            f"only shard {shard.number} of {shard.total}",
            f"this is attempt {shard.attempt} at shard {shard.number} of {shard.total}, so its "
            "score covers only part of the items. Verify the folder of all shards for the whole.",
        )
    if coarse := [name for name, m in plan.metrics.items() if m.decimals < _FEW_DECIMALS]:
        listed = ", ".join(f"{name} to {plan.metrics[name].decimals} decimals" for name in coarse)
        yield Caution("coarse-rounding", "coarsely rounded", f"the plan rounded {_quoted(listed)}.")
    if read := [f"{name} by {m.pattern}" for name, m in plan.metrics.items() if m.pattern]:
        yield Caution(
            "metric-from-output",
            "score read from printed output",
            "the plan chose which printed number is the score, and anything that the harness "
            f"prints could have supplied it. It read: {_quoted('; '.join(read))}",
        )
    if plan.harness.network == "node" or plan.harness.allow:
        yield Caution(
            "harness-network",
            "harness had a network",
            "the harness had a network, so its answers or its code may have come from elsewhere.",
        )
    for service in plan.services:
        who = "its provider" if service.sealed else "whoever chose it"
        yield Caution(
            "offered-service" if service.sealed else "service",
            f"{'a provider supplied' if service.sealed else 'the harness had'} the {service.name}",
            f"the harness could call the {service.name}, a second model that may have seen the "
            f"labels and graded the answers. If so, {who} could set the score.",
        )
    if plan.sandbox:
        yield Caution(
            "sandbox",
            "the harness ran commands in a sandbox",
            "the harness ran commands in a sandbox, whose image and limits the evaluator chose. "
            "A missing program or a tight limit there would lower the score.",
        )
    if plan.model is None and not plan.public:
        yield Caution(
            "no-model",
            "scored itself",
            "the plan has no model, so the program under test read the held-out data and scored "
            "itself.",
        )


def _variables(env: Mapping[str, str]) -> str:
    return _quoted(", ".join(f"{name}={value}" for name, value in env.items()))


def _quoted(text: str) -> str:
    """Text from a plan, safe to print. A cut is marked, so that padding cannot hide the rest."""
    if len(text) <= _QUOTED:
        return printable(text)
    return f"{printable(text[:_QUOTED])} [cut here; `heldout show` prints the rest]"
