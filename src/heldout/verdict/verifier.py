"""Decides whether a bundle is a true record. No option skips a check."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import Level, Outcome, SiteKind, printable
from heldout.formats.plan import KeyHolder
from heldout.formats.record import Member, Record
from heldout.formats.trust import Trust
from heldout.keys import PublicKey
from heldout.reasons import REFUSALS, explain
from heldout.statements import verified
from heldout.verdict import gaps
from heldout.verdict.chain import LINKS, Evidence, Link, need, require
from heldout.verdict.conditions import CONDITIONS, Case
from heldout.verdict.logged import logged_events
from heldout.verdict.summary import summarise


@dataclass(frozen=True)
class Check:
    id: str
    status: Literal["passed", "failed", "not-checked"]
    detail: str


@dataclass(frozen=True)
class Site:
    name: str
    kind: SiteKind
    key: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Unless `verified` is true, only `checks` says anything."""

    verified: bool
    run: int | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    message: str | None = None
    level: Level | None = None
    site: Site | None = None
    key_holder: KeyHolder | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    calls: dict[str, int] | None = None  # the relay's counts
    checks: list[Check]
    not_established: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def unreadable(fault: str) -> Verdict:
    return Verdict(verified=False, checks=[Check("bundle", "failed", printable(fault))])


def verify(content: Mapping[str, bytes], digests: Mapping[str, str], trust: Trust) -> Verdict:
    try:
        require(Member.RECORD in content, "it is missing")
        record = verified(Record, content[Member.RECORD], trust.keys_of("operator")).body
    except EvidenceError as error:
        fault = printable(f"{Member.RECORD}: {error}")
        return Verdict(verified=False, checks=[Check("record", "failed", fault)])
    e = Evidence(trust, content, digests)
    checks = [
        Check("record", "passed", f"a trusted operator signed the record of run {record.run}")
    ]
    checks += [_attempt(name, partial(check, e, record)) for name, check in CHECKS.items()]
    if any(check.status == "failed" for check in checks):
        return Verdict(verified=False, checks=checks)
    summary = summarise(e, record.job, record.stop)
    message = explain(summary.reason, printable(summary.detail)) if summary.reason else None
    return Verdict(
        verified=True,
        run=record.run,
        outcome=summary.outcome,
        reason=summary.reason,
        message=message,
        level=summary.level,
        site=Site(e.site.name, e.site.kind, PublicKey.from_text(e.site.key).id) if e.site else None,
        key_holder=e.terms.body.key_holder if e.terms else None,
        metrics=summary.metrics,
        calls=summary.counts.model_dump() if summary.counts else None,
        checks=checks,
        not_established=list(gaps.not_established(e, record)),
    )


def _attempt(name: str, check: Callable[[], str | None]) -> Check:
    try:
        detail = check()
    except EvidenceError as error:
        return Check(name, "failed", printable(str(error)))
    except ReasonError as error:
        fault = f"the key was released although {explain(error.code, error.detail)}"
        return Check(name, "failed", printable(fault))
    if detail is None:
        return Check(name, "not-checked", "the run ended before this step")
    return Check(name, "passed", printable(detail))


def _members(e: Evidence, record: Record) -> str:
    required = {*record.members, *Member.UNLISTED, Member.TERMS, Member.PLAN}
    for name in sorted(required | set(e.digests)):
        require(name in e.digests, f"{name} is missing")
        require(name in Member.ALL, f"{name} does not belong in a bundle")
        if name not in Member.UNLISTED:
            require(name in record.members, f"{name} is not in the record")
            require(e.digests[name] == record.members[name], f"{name} was changed")
    return f"the record names all {len(record.members)} other members by digest"


def _ledger(e: Evidence, record: Record) -> str:
    checkpoint = need(e.content.get(Member.CHECKPOINT), "the checkpoint")
    events = logged_events(checkpoint, need(e.content.get(Member.PROOF), "the proof"), e.trust)
    expected = {"admitted" if record.admitted else "refused": Member.PLAN}
    if Member.RELEASE in e.digests:
        expected["released"] = Member.RELEASE
    expected["recorded"] = Member.RECORD
    kinds = ", ".join(expected)
    require([event.kind for event in events] == list(expected), f"the proof must show: {kinds}")
    for event, member in zip(events, expected.values(), strict=True):
        ours = (event.run, event.terms) == (record.run, e.digests.get(Member.TERMS))
        require(ours, f"the {event.kind} event is of another run or dataset")
        require(
            event.documents.get(member) == e.digests.get(member), f"the ledger has another {member}"
        )
    require(record.admitted or events[0].stop == record.stop, "the ledger has another refusal")
    return f"{kinds}: in that order, under a trusted ledger's checkpoint"


def _link(link: Link, e: Evidence, record: Record) -> str | None:
    # The gate may have refused the plan for its very signature.
    if link.member == Member.PLAN and not record.admitted:
        return None
    detail = link.follow(e)
    if detail is None and link.member == Member.DENIAL:
        return "the bundle holds no refusal by the broker"
    if detail is None and link.member == Member.START_LOG and e.run and not e.run.body.start_log:
        return "the model logged nothing before the key request"
    return detail


def _condition(condition: Callable[[Case], str], e: Evidence, record: Record) -> str | None:
    if Member.RELEASE not in e.digests:
        return None
    return condition(Case.of(e, record.job, need(e.release, "the key release").body.number))


def _scheduler(e: Evidence, record: Record) -> str | None:
    job, config = record.job, e.digests.get(Member.SCHEDULER_CONFIG)
    require(config == (job.config if job else None), "the configuration's digest differs")
    require(config or not e.release, "the scheduler's configuration is missing")
    if job is None:
        return None
    return f"the operator says that {job.scheduler} reported {job.state} {job.exit_code}"


def _metrics(e: Evidence, _: Record) -> str | None:
    if not (e.run and e.plan) or e.run.body.reason:
        return None
    metrics, declared = e.run.body.metrics, e.plan.body.metrics
    require(metrics.keys() == declared.keys(), "the metrics are not those that the plan declares")
    for name, value in metrics.items():
        m = declared[name]
        within = round(m.min, m.decimals) <= value <= round(m.max, m.decimals)
        require(within and value == round(value, m.decimals), f"{name} is not as declared")
    return "the metrics are declared, and rounded from within their ranges"


def _outcome(e: Evidence, record: Record) -> str:
    if not record.admitted:
        refused = record.stop and record.stop.reason in REFUSALS and not record.job
        require(refused, "the gate refused the run, but the record says otherwise")
    derived, stated = summarise(e, record.job, record.stop), record.summary
    for name in type(derived).model_fields:
        require(getattr(derived, name) == getattr(stated, name), f"the record misstates: {name}")
    return f"the evidence gives what the record says: {derived.outcome}"


CHECKS: dict[str, Callable[[Evidence, Record], str | None]] = {
    "members": _members,
    "ledger": _ledger,
    **{link.check: partial(_link, link) for link in LINKS},
    **{name: partial(_condition, condition) for name, condition in CONDITIONS.items()},
    "scheduler": _scheduler,
    "metrics": _metrics,
    "outcome": _outcome,
}
