"""Decides whether a bundle is a true record. No option skips a check."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from heldout import relations, shards
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import printable
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, Exchange, exchange_of
from heldout.formats.ledger import EventKind
from heldout.formats.record import Member, Record
from heldout.reasons import REFUSALS, explain
from heldout.verdict import ledger_proof, properties, stamped
from heldout.verdict.chain import (
    LINKS,
    Evidence,
    Link,
    Unsupported,
    about,
    check_unrevoked,
    check_version,
    need,
    require,
)
from heldout.verdict.conditions import CONDITIONS, Case, check_all
from heldout.verdict.missing_keys import MissingKey
from heldout.verdict.requirements import Demands
from heldout.verdict.summary import summarise

_LINK_CHECKS = frozenset(link.check for link in LINKS)
# A verdict lists these only for a run of an offered model.
OFFER_CHECKS = {*(link.check for link in LINKS if link.member in Member.OF_OFFER), "offer-terms"}
STAMP_CHECK = "time-stamp"  # and this only if there is a stamp, or the trust file requires one
_OPENING = _LINK_CHECKS | {"ledger"}


@dataclass(frozen=True)
class Check:
    id: str
    status: Literal["passed", "failed", "not-checked"]
    detail: str


def first_failed(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if check.status == "failed"), None)


@dataclass
class Findings(Evidence):
    log: ledger_proof.Log | None = None  # an audit gives it; a bundle proves its own
    audited: Exchange = DATA_KEY  # whose events that audit shows
    stamps: list[stamped.Stamp] = field(default_factory=list)
    case: Case | None = None  # of the data's key, made once for all the conditions
    failed: list[str] = field(default_factory=list)  # the checks that have, so far
    missing_keys: list[str] = field(default_factory=list)  # those of them that lacked a key

    @property
    def unopened(self) -> list[str]:
        """The failed checks that later ones rest on."""
        return [name for name in self.failed if name in _OPENING]


def examine(e: Findings, demands: Demands) -> list[Check]:
    """The bundle is a true record, and meets the demands, if none of these has failed."""
    first = _attempt(e, "record", partial(_record, e))
    if e.record is None:
        return [first]
    own = [
        _attempt(e, name, partial(check, e, e.record.body))
        for name, check in CHECKS.items()
        if _applies(name, e)
    ]
    asked = [_attempt(e, name, partial(check, e)) for name, check in demands.checks().items()]
    return [first, *own, *asked]


def _applies(check: str, e: Findings) -> bool:
    if check == "properties":
        return bool(_required(e))
    if check == STAMP_CHECK:
        return e.trust.require_time_stamp or not e.digests.keys().isdisjoint(Member.OF_STAMPS)
    return check not in OFFER_CHECKS or _concerns_an_offer(e)


def _record(e: Findings) -> str:
    try:
        require(Member.RECORD in e.content, "it is missing")
        operators = e.trust.keys_of("operator")
        e.record = e.signed_by("operator", Record, e.content[Member.RECORD], operators)
    except EvidenceError as error:
        raise about(Member.RECORD, error) from None
    return f"a trusted operator signed the record of run {e.record.body.run}"


def _attempt(e: Findings, name: str, check: Callable[[], str | None]) -> Check:
    try:
        detail = check()
    except Unsupported as error:
        if not e.unopened:
            return _failure(e, name, str(error))
        detail = None  # the bundle has failed already, and is not blamed again for that
    except MissingKey as error:
        e.missing_keys.append(name)
        return _failure(e, name, str(error))
    except EvidenceError as error:
        return _failure(e, name, str(error))
    except ReasonError as error:
        return _failure(
            e, name, f"the key was released although {explain(error.code, error.detail)}"
        )
    if detail is not None:
        return Check(name, "passed", printable(detail))
    if e.unopened:
        return Check(name, "not-checked", f"it cannot be checked until `{e.unopened[-1]}` passes")
    return Check(name, "not-checked", "the run ended before this step")


def _failure(e: Findings, name: str, fault: str) -> Check:
    e.failed.append(name)
    return Check(name, "failed", printable(fault))


def _require_links(e: Findings) -> None:
    """For a check that reads every statement, and would misjudge a run that lacks some."""
    if not _LINK_CHECKS.isdisjoint(e.failed):
        raise Unsupported("it rests on a statement that did not verify")


def _members(e: Findings, record: Record) -> str:
    required = {*record.members, *(() if e.log else Member.UNLISTED), Member.TERMS, Member.PLAN}
    for name in sorted(required | set(e.digests)):
        require(name in e.digests, f"{name} is missing")
        require(name in Member.ALL, f"{name} does not belong in a bundle")
        if name not in Member.UNLISTED + Member.OF_STAMPS:
            require(name in record.members, f"{name} is not in the record")
            require(e.digests[name] == record.members[name], f"{name} was changed")
    return f"the record names all {len(record.members)} other members by digest"


def _ledger(e: Findings, record: Record) -> str:
    exchanges = [e.audited] if e.log else [DATA_KEY, MODEL_KEY]
    e.log = e.log or ledger_proof.proven(
        need(e.content.get(Member.CHECKPOINT), "the checkpoint"),
        need(e.content.get(Member.PROOF), "the proof"),
        e.trust,
    )
    for exchange in exchanges:
        _filed(e, e.log, record, exchange)
    shown = [entry.event.kind for entry in e.log.entries]
    releases = [kind for kind in shown if kind.endswith("released")]
    require(releases != ["released", "model-released"], "the model's key went out second")
    return f"{', '.join(shown)}: in that order, under a trusted ledger's checkpoint"


def _filed(e: Findings, log: ledger_proof.Log, record: Record, exchange: Exchange) -> None:
    """Check the events that the ledger files under the dataset, or under the offer."""
    events = [entry.event for entry in log.entries if exchange_of(entry.event) is exchange]
    expected: dict[EventKind, str] = {}
    if exchange is DATA_KEY or Member.OFFER in e.digests:
        expected[exchange.event("admitted" if record.admitted else "refused")] = Member.PLAN
        if exchange.release in e.digests:
            expected[exchange.event("released")] = exchange.release
        expected[exchange.event("recorded")] = Member.RECORD
    kinds = ", ".join(expected) or "no event of an offer"
    require([event.kind for event in events] == list(expected), f"the proof must show: {kinds}")
    for event, member in zip(events, expected.values(), strict=True):
        ours = (event.run, event.terms) == (record.run, e.digests.get(exchange.terms))
        require(ours, f"the {event.kind} event is of another run or dataset")
        require(
            event.documents.get(member) == e.digests.get(member), f"the ledger has another {member}"
        )
        require(
            event.kind != "refused" or event.stop == record.stop, "the ledger has another refusal"
        )


def _witnesses(e: Findings, _: Record) -> str:
    return ledger_proof.check_witnessed(need(e.log, "the checkpoint").witnesses, e.trust)


def _time_stamp(e: Findings, record: Record) -> str:
    e.stamps = stamped.stamps(e, need(e.log, "the ledger's proof"))
    cure = "fetch it again once one has" if record.version > 1 else "a run of version 1 has none"
    required = e.trust.require_time_stamp
    require(e.stamps or not required, f"no authority in the trust file has stamped it; {cure}")
    return str(e.stamps[0]) if e.stamps else "no authority in the trust file has stamped it"


def _tag(e: Findings, _: Record) -> str:
    for entry in need(e.log, "the ledger's proof").entries:
        sealed = e.guard(exchange_of(entry.event)).body.ciphertext
        require(entry.event.ciphertext == sealed, "it is filed under other data")
    return "the ledger files the run under its dataset, where an audit will find it"


def _revocation(e: Findings, _: Record) -> str:
    _require_links(e)
    log = need(e.log, "the ledger's proof")
    index = {entry.event.kind: entry.index for entry in log.entries}
    # Each signature is no later than the first event that binds it, through digests.
    places = dict.fromkeys(e.signers, log.tree.size)
    for exchange in (DATA_KEY, MODEL_KEY):
        bound: dict[EventKind, Iterable[str]] = {
            "admitted": (Member.TERMS, Member.PLAN, Member.OFFER),
            "released": (*exchange.for_key, exchange.release),
            "recorded": e.signers,
        }
        for kind, members in bound.items():
            place = index.get(exchange.event(kind), log.tree.size)
            places |= {name: min(places[name], place) for name in members if name in places}
    # An audit shows one party's events, so it cannot place the other's answer, and leaves it be.
    if e.offer and not {"admitted", "model-admitted"} <= index.keys():
        other = MODEL_KEY if e.audited is DATA_KEY else DATA_KEY
        places[other.release] = min(index.values())
    check_unrevoked(e, log.tree.origin, places)
    return "no key had been revoked when its signature was logged"


def _link(link: Link, e: Findings, record: Record) -> str | None:
    # The gate may have refused the plan for its very signature.
    if link.member == Member.PLAN and not record.admitted:
        return None
    detail = link.follow(e)
    if detail is None and link.member == Member.OFFER:
        raise EvidenceError(f"{Member.OFFER} is missing")
    if detail is None and link.member in (Member.DENIAL, Member.MODEL_DENIAL):
        return "the bundle holds no refusal by the broker"
    if detail is None and link.member == Member.START_LOG and e.run and not e.run.body.start_log:
        return "the model logged nothing before the key request"
    return detail


def _condition(condition: Callable[[Case], str], e: Findings, record: Record) -> str | None:
    if Member.RELEASE not in e.digests:
        return None
    release = need(e.release, "the key release").body
    e.case = e.case or Case.of(e, record.job, release.number, release.time)
    return condition(e.case)


def _gpus(e: Findings, record: Record) -> str | None:
    """The first release's brokers did not ask. Such a run is a true record, with a caution."""
    try:
        return _condition(CONDITIONS["gpus"], e, record)
    except ReasonError as error:
        if need(e.plan, "the plan").body.version > 1:
            raise
        return f"version 1 did not require them, and {error.detail}"


def _offer_terms(e: Findings, record: Record) -> str | None:
    """All that the provider's broker had to check."""
    if Member.MODEL_RELEASE not in e.digests:
        # A job asks for the data's key only once it has opened the model.
        asked = {Member.REQUEST, Member.RELEASE} & e.digests.keys()
        require(not asked, "the job asked for the data's key, and the model's release is missing")
        return None
    release = need(e.model_release, "the release of the model's key").body
    case = Case.of(e, record.job, release.number, release.time, MODEL_KEY)
    check_all(case)
    return f"release {release.number} of {case.terms.max_runs or 'any number'}, within the offer"


def _required(e: Findings) -> list[str]:
    """The properties that the terms or the offer require."""
    guards = (guard.body for guard in (e.terms, e.offer) if guard)
    return list(dict.fromkeys(name for terms in guards for name in terms.required))


def _properties(e: Findings, _: Record) -> str | None:
    """What each broker had to find, judged by this trust file and not by the broker's."""
    _require_links(e)
    released = [exchange for exchange in e.exchanges if e.released(exchange)]
    try:
        for exchange in released:
            properties.check_required(e, exchange)
    except ReasonError as error:
        raise EvidenceError(f"the terms require {error.detail}") from None
    return (
        f"each key went to a node with what its terms require: {', '.join(_required(e))}"
        if released
        else None
    )


def _concerns_an_offer(e: Findings) -> bool:
    return bool(e.plan and e.plan.body.offer) or any(name in e.digests for name in Member.OF_OFFER)


def _scheduler(e: Findings, record: Record) -> str | None:
    job, config = record.job, e.digests.get(Member.SCHEDULER_CONFIG)
    require(config == (job.config if job else None), "the configuration's digest differs")
    require(
        config or not (e.release or e.model_release), "the scheduler's configuration is missing"
    )
    if job is None:
        return None
    return f"the operator says that {job.scheduler} reported {job.state} {job.exit_code}"


def _metrics(e: Findings, _: Record) -> str | None:
    if not (e.run and e.plan) or e.run.body.reason:
        return None
    metrics, declared = e.run.body.metrics, e.plan.body.metrics
    require(metrics.keys() == declared.keys(), "the metrics are not those that the plan declares")
    for name, value in metrics.items():
        m = declared[name]
        within = round(m.min, m.decimals) <= value <= round(m.max, m.decimals)
        require(within and value == round(value, m.decimals), f"{name} is not as declared")
    for relation in e.plan.body.validation.relations:
        require(relations.holds(relation, metrics), f"the metrics break the relation {relation}")
    shares, plan = e.run.body.shares, e.plan.body
    require(
        shares.keys() == set(shards.counted(declared) if plan.shard else ()),
        "the counts of items are not those that the plan calls for",
    )
    if plan.shard:
        most = max((share.of for share in shares.values()), default=0)
        require(most <= plan.limits.calls, "it counts more items than limits.calls allows")
        combinable = next(shards.plan_faults(plan), None) is None
        agree = combinable and metrics == shards.metrics_of([shares], declared)
        require(agree, "the metrics do not follow from the shard's counts")
    if items := e.run.body.items:
        require(set(items.metrics) <= declared.keys(), "its items give a metric that it lacks")
        withheld = plan.offered and plan.offered.results == "metrics"
        require(not withheld, "it signs a root over items, and the offer allows only metrics")
    return "the metrics are declared, and rounded from within their ranges"


def _outcome(e: Findings, record: Record) -> str:
    if not record.admitted:
        refused = record.stop and record.stop.reason in REFUSALS and not record.job
        require(refused, "the gate refused the run, but the record says otherwise")
    _require_links(e)
    if e.plan:
        check_version(e, record)
    require(not e.prolog or e.prolog.body.policy == record.policy, "the record misstates: policy")
    derived, stated = summarise(e, record.job, record.stop), record.summary
    for name in type(derived).model_fields:
        require(getattr(derived, name) == getattr(stated, name), f"the record misstates: {name}")
    return f"the evidence gives what the record says: {derived.outcome}"


CHECKS: dict[str, Callable[[Findings, Record], str | None]] = {
    "members": _members,
    "ledger": _ledger,
    "witnesses": _witnesses,
    STAMP_CHECK: _time_stamp,
    **{link.check: partial(_link, link) for link in LINKS},
    "dataset-tag": _tag,
    "revocation": _revocation,
    **{name: partial(_condition, condition) for name, condition in CONDITIONS.items()},
    "gpus": _gpus,
    "offer-terms": _offer_terms,
    "properties": _properties,
    "scheduler": _scheduler,
    "metrics": _metrics,
    "outcome": _outcome,
}
