"""Sets two runs' plans and records side by side, and says in words where they differ."""

from dataclasses import dataclass
from decimal import Decimal

from heldout import statements
from heldout.formats.plan import Plan
from heldout.formats.record import Summary
from heldout.reasons import explain
from heldout_control.console.listing import Listed
from heldout_control.console.plot import number
from heldout_control.plane import ControlPlane

Facts = dict[str, str]


@dataclass(frozen=True)
class Line:
    what: str
    first: str | None
    second: str | None
    words: str

    @property
    def differs(self) -> bool:
        return self.first != self.second


def comparable(plane: ControlPlane, first: Listed, second: Listed) -> bool:
    a, b = (_data(run, _plan(plane, run)) for run in (first, second))
    return a == b


def _plan(plane: ControlPlane, run: Listed) -> Plan:
    return statements.unverified(Plan, plane.plan(run.status.run))


def _data(run: Listed, plan: Plan) -> Facts:
    return {"Public data": plan.dataset} if plan.public else {"Sealed data": run.ciphertext}


def compare(plane: ControlPlane, first: Listed, second: Listed) -> dict[str, list[Line]]:
    """By heading. The caller has been let see both runs."""
    runs = first, second
    return {
        "Scores": _scores(first, second, comparable(plane, *runs)),
        "How it ended": _lines(*(_ending(plane, run) for run in runs)),
        "Where it ran": _lines(*map(_place, runs)),
        "What the plan asked for": _lines(*(_asked(run, _plan(plane, run)) for run in runs)),
    }


def _lines(first: Facts, second: Facts) -> list[Line]:
    pairs = ((what, first.get(what), second.get(what)) for what in first | second)
    return [Line(what, a, b, "Same" if a == b else "Differs") for what, a, b in pairs]


def _scores(first: Listed, second: Listed, alike: bool) -> list[Line]:
    lines = []
    for name in first.status.metrics | second.status.metrics:
        a, b = (
            number(m[name]) if name in (m := r.status.metrics) else None for r in (first, second)
        )
        if not alike:
            words = "Not comparable"
        elif a is None or b is None:
            words = f"Only run {(first if a else second).status.run} has it"
        elif gap := Decimal(b) - Decimal(a):
            side = "higher" if gap > 0 else "lower"
            words = f"Run {second.status.run} is {side} by {abs(gap).normalize():f}"
        else:
            words = "Same"
        lines.append(Line(name, a, b, words))
    return lines


def _ending(plane: ControlPlane, run: Listed) -> Facts:
    status = run.status
    facts = {"Outcome": status.outcome or f"open: {status.state}"}
    facts |= {"Reason": explain(status.reason, status.detail)} if status.reason else {}
    facts |= {"Cautions": "; ".join(run.cautions)} if run.cautions else {}
    if status.outcome:
        facts |= _observed(plane.runs.record(plane.runs.get(status.run)).summary)
    return facts


def _observed(summary: Summary) -> Facts:
    facts = {"Wipe": "no receipt"}
    if summary.wipe:
        facts["Wipe"] = "clean" if summary.wipe.clean else "FAILED"
    if probes := summary.probes:
        facts["Probes refused"] = f"{sum(p.result == 'refused' for p in probes)} of {len(probes)}"
    if counts := summary.counts:
        facts["Calls answered"] = f"{counts.answered} of {counts.sent}"
    if runtime := summary.runtime:
        facts["Runtime"] = f"{runtime.name} {runtime.version}"
    return facts


def _place(run: Listed) -> Facts:
    facts = {"Site": f"{run.site} ({run.site_kind})", "Level": run.status.level or "no evidence"}
    if job := run.status.job:
        facts |= {"Partition": job.partition, "Node": job.node or "none yet"}
        facts |= {"Scheduler configuration": job.config} if job.config else {}
    return facts


def _asked(run: Listed, plan: Plan) -> Facts:
    facts = _data(run, plan)
    for role, part in plan.parts().items():
        title = role.capitalize()
        facts[f"{title} image"] = part.image.digest
        facts |= {f"{title} command": repr(part.command)} if part.command else {}
        facts |= {f"{title} variable {name}": repr(value) for name, value in part.env.items()}
        facts |= {f"{title} input {name}": blob.digest for name, blob in part.inputs.items()}
    if model := plan.model:
        facts["Model routes"] = ", ".join(model.routes)
        ready = "".join(f", ready at {path}" for path in model.ready or ())
        facts["Model start-up"] = f"port {model.port}, within {model.startup_seconds} s{ready}"
    facts["Harness network"] = ", ".join(plan.harness.allow) or plan.harness.network
    facts |= {f"Variable {name}": repr(value) for name, value in plan.ambient.items()}
    settings = {"Limits": plan.limits, "Resources": plan.resources}
    for what, table in (settings | {f"Metric {n}": m for n, m in plan.metrics.items()}).items():
        facts[what] = ", ".join(f"{name} {value}" for name, value in table if value is not None)
    return facts
