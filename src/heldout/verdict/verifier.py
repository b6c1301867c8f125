"""Decides whether a bundle is a true record. No option skips a check."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

from heldout import merkle, note
from heldout.encoding import read_json
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import Level, Outcome, SiteKind, printable
from heldout.formats.ledger import Proof
from heldout.formats.plan import KeyHolder
from heldout.formats.record import Member, Record
from heldout.formats.trust import Trust
from heldout.keys import PublicKey
from heldout.reasons import REFUSALS, explain
from heldout.statements import verified
from heldout.verdict import gaps
from heldout.verdict.chain import LINKS, Evidence, Link, need, require
from heldout.verdict.conditions import CONDITIONS, Case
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
    checks = [Check("record", "passed", f"a trusted operator signed the record of run {record.run}")]
    checks += [_attempt(name, partial(check, e, record)) for name, check in CHECKS.items()]
    if any(check.status == "failed" for check in checks):
        return Verdict(verified=False, checks=checks)
    summary = summarise(e, record.job, record.stop)
    return Verdict(
        verified=True,
        run=record.run,
        outcome=summary.outcome,
        reason=summary.reason,
        message=explain(summary.reason, summary.detail) if summary.reason else None,
        level=summary.level,
        site=Site(e.site.name, e.site.kind, PublicKey.from_text(e.site.key).id) if e.site else None,
        key_holder=e.terms.body.key_holder if e.terms else None,
        metrics=summary.metrics,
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
    return Check(name, "passed", detail)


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
    signed = need(e.content.get(Member.CHECKPOINT), "the checkpoint")
    origin = signed.partition(b"\n")[0].decode(errors="replace")
    keys = [k.key for k in e.trust.keys if (k.role, k.name) == ("ledger", origin)]
    require(keys, f"the checkpoint is of ledger {origin[:80]!r}, which is not trusted")
    checkpoint = note.open_checkpoint(signed, origin, PublicKey.from_text(keys[0]))
    data = need(e.content.get(Member.PROOF), "the proof")
    proof = Proof.parse(read_json(data))
    require(proof.encode() == data, f"{Member.PROOF} is not canonical JSON")
    expected = [("admitted" if record.admitted else "refused", Member.PLAN)]
    expected += [("released", Member.RELEASE)] * (Member.RELEASE in e.digests)
    expected += [("recorded", Member.RECORD)]
    kinds = [kind for kind, _ in expected]
    require([p.event.kind for p in proof.entries] == kinds, f"the proof must show {kinds}")
    previous = -1
    for entry, (kind, member) in zip(proof.entries, expected, strict=True):
        event, path = entry.event, [bytes.fromhex(node) for node in entry.path]
        leaf = merkle.leaf_hash(entry.leaf())
        included = merkle.verify_inclusion(leaf, entry.index, checkpoint.size, path, checkpoint.root)
        require(included, f"the {kind} event is not under the checkpoint")
        require(entry.index > previous, f"the {kind} event is out of order")
        require(
            (event.run, event.terms) == (record.run, e.digests.get(Member.TERMS)),
            f"the {kind} event is of another run or dataset",
        )
        require(event.documents.get(member) == e.digests.get(member), f"{member} is not the logged one")
        previous = entry.index
    return f"{', '.join(kinds)}: in order, under a signed checkpoint of {checkpoint.size} entries"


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
    return job and f"the operator says that {job.scheduler} reported {job.state} {job.exit_code}"


def _metrics(e: Evidence, _: Record) -> str | None:
    if not (e.run and e.plan) or e.run.body.reason:
        return None
    metrics, declared = e.run.body.metrics, e.plan.body.metrics
    require(metrics.keys() == declared.keys(), "the metrics are not those that the plan declares")
    for name, value in metrics.items():
        m = declared[name]
        within = round(m.min, m.decimals) <= value <= round(m.max, m.decimals)
        require(within and value == round(value, m.decimals), f"{name} is not as declared")
    return "the metrics are declared, within range and rounded"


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
