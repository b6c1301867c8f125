"""Words the comparison of two runs for a page. `heldout.comparison` finds what differs."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal

from heldout import comparison, statements
from heldout.comparison import Facts, Score
from heldout.formats.base import Format
from heldout.formats.plan import Blob, Plan
from heldout.formats.record import Summary
from heldout.formats.trust import Trust
from heldout.reasons import explain
from heldout.report import ranking
from heldout.scores import in_words, number
from heldout.verdict import cautions, claims
from heldout.verdict.conditions import CONTROL_PROBE
from heldout.verdict.plan_rules import BUILTIN_SETTINGS
from heldout.verdict.programs import whole_digest
from heldout_control.console.diagram import known, reading
from heldout_control.console.listing import Listed
from heldout_control.plane import ControlPlane

# A fact that is a table gets one line for each entry, under the singular of its name.
_SINGULAR = {"env": "variable", "inputs": "input", "metrics": "metric", "claims": "claim"}


@dataclass(frozen=True)
class Line:
    """One row of the page: a fact, its value in each run, and the difference in words."""

    what: str
    first: str | None
    second: str | None
    words: str
    differs: bool


@dataclass(frozen=True)
class Compared:
    """What the page shows of two runs."""

    comparable: bool  # they used one dataset
    agree: bool | None  # within their tolerances; None unless both have scores to compare
    sections: dict[str, list[Line]]  # by heading
    scored_alike: bool  # with the same harness and settings
    same_model: bool

    @property
    def differences(self) -> list[Line]:
        """All that differed beside the results, with the model and the harness first."""
        order = ("The input layer", "The evaluation layer", "Data", "The control layer")
        headings = dict.fromkeys([*order, *list(self.sections)[2:]])
        return [line for heading in headings for line in self.sections[heading] if line.differs]


@dataclass(frozen=True)
class _Side:
    plan: Plan
    flat: comparison.FlatRun
    ending: Facts
    place: Facts
    data: Facts


def compare(plane: ControlPlane, trust: Trust, first: Listed, second: Listed) -> Compared:
    """Set two runs side by side. The caller must already be allowed to see both."""
    a, b = _side(plane, trust, first), _side(plane, trust, second)
    comparable = a.data == b.data
    scores = comparison.scores(first.status.metrics, second.status.metrics, [a.plan, b.plan])
    sections = {
        "Scores": _scores(scores, first, second, comparable),
        "How it ended": _lines(a.ending, b.ending),
        "Where it ran": _lines(a.place, b.place),
        "Data": _lines(a.data, b.data),
    }
    for layer in a.flat.layers | b.flat.layers:
        facts = (run.flat.layers.get(layer, {}) for run in (a, b))
        sections[f"The {layer} layer"] = _lines(*facts)
    scored = comparable and first.status.metrics and second.status.metrics
    alike = ranking.scoring(a.plan) == ranking.scoring(b.plan)
    same = whole_digest(a.plan, a.plan.tested) == whole_digest(b.plan, b.plan.tested)
    return Compared(comparable, comparison.agree(scores) if scored else None, sections, alike, same)


def _side(plane: ControlPlane, trust: Trust, listed: Listed) -> _Side:
    run = plane.runs.get(listed.status.run)
    examined = known.examine(run, reading.held(plane, run), trust)
    # The page also shows runs that were refused, or that do not verify.
    plan = statements.unverified(Plan, plane.plan(run.number))
    ending = _ending(listed, plan, examined)
    if listed.status.outcome and not run.job:
        ending["Wipe"] = "not needed: it did not run"
    elif listed.status.outcome:
        ending |= _observed(plane.runs.record(run).summary)
    data: Facts = (
        {"Public data": plan.dataset} if plan.public else {"Sealed data": listed.ciphertext}
    )
    return _Side(plan, comparison.flatten(plan, examined.e), ending, _place(listed), data)


def _lines(first: Facts, second: Facts) -> list[Line]:
    first, second = _entries(first), _entries(second)
    differing = comparison.differing([first], [second])
    lines = []
    for name in first | second:
        a, b, differs = _text(first.get(name)), _text(second.get(name)), name in differing
        if differs or a is not None:
            what = name[:1].upper() + name[1:]
            lines.append(Line(what, a, b, "Differs" if differs else "Same", differs))
    return lines


def _entries(facts: Facts) -> Facts:
    found: Facts = {}
    for name, value in facts.items():
        if not isinstance(value, dict):
            found[name] = value
            continue
        each = " ".join(_SINGULAR.get(word, word) for word in name.split())
        for key, entry in value.items():
            if key == BUILTIN_SETTINGS and (settings := _settings(entry)):
                found |= {f"harness setting {n}": json.dumps(v) for n, v in settings.items()}
                continue
            found[f"{each} {key}"] = repr(entry) if isinstance(entry, str) else entry
    return found


def _settings(text: str) -> dict[str, object]:
    """The built-in harness's, so that the one which differs can be named."""
    with suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(text), dict):
            return settings
    return {}


def _text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, Blob):
        return value.digest
    if isinstance(value, Format):
        fields = value.model_dump().items()
        return ", ".join(f"{name} {each}" for name, each in fields if each is not None)
    return str(value)


def _scores(scores: list[Score], first: Listed, second: Listed, comparable: bool) -> list[Line]:
    a, b = (in_words(run.status.metrics) for run in (first, second))
    lines = {score.name: _score(score, first, second, comparable) for score in scores}
    return [
        replace(line, first=a.get(name, line.first), second=b.get(name, line.second))
        for name in a | b
        for line in [lines[name]]
    ]


def _score(score: Score, first: Listed, second: Listed, comparable: bool) -> Line:
    a, b = (None if value is None else number(value) for value in (score.first, score.second))
    if not comparable:
        words = "Not comparable"
    elif a is None or b is None:
        words = f"Only run {(first if a else second).status.run} has it"
    elif gap := Decimal(b) - Decimal(a):
        side = "higher" if gap > 0 else "lower"
        words = f"Run {second.status.run} is {side} by {abs(gap).normalize():f}"
    else:
        words = "Same"
    return Line(score.name, a, b, words, a != b)


def _ending(run: Listed, plan: Plan, examined: known.Known) -> Facts:
    status, verdict = run.status, examined.verdict
    facts: Facts = {"Outcome": status.outcome or f"open: {status.state}"}
    if run.unwitnessed:
        facts["Outcome"] = "awaiting witnesses"
    elif status.outcome == "refused":
        facts["Outcome"] = "refused: it did not run"
    if status.reason:
        facts["Reason"] = explain(status.reason, status.detail)
    if examined.faults:
        facts["Evidence"] = f"DOES NOT VERIFY: {examined.faults[0]}"
    if verdict and verdict.verified:
        facts["Cautions"] = cautions.labels(verdict.cautions) or None
    else:
        facts["Cautions"] = "; ".join(run.cautions) or None
    if status.metrics:
        for finding in claims.judge(plan.claims, status.metrics):
            facts[f"Score against claim {finding.name}"] = finding.status
    return facts


def _observed(summary: Summary) -> Facts:
    facts: Facts = {"Wipe": "no receipt"}
    if summary.wipe:
        facts["Wipe"] = "clean" if summary.wipe.clean else "FAILED"
    if probes := [probe for probe in summary.probes if probe.id != CONTROL_PROBE]:
        facts["Probes refused"] = f"{sum(p.result == 'refused' for p in probes)} of {len(probes)}"
    if counts := summary.counts:
        facts["Replies of any status"] = f"{counts.answered} of {counts.sent}"
    return facts


def _place(run: Listed) -> Facts:
    facts: Facts = {
        "Site": f"{run.site} ({run.site_kind})",
        "Level": run.status.level or "no evidence",
    }
    if job := run.status.job:
        facts["Partition"] = job.partition
        facts["Node"] = job.node or "none yet"
        facts["Scheduler configuration"] = job.config
    return facts
