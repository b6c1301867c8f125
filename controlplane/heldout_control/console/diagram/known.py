"""What may be believed of a run: its events, the statements that verify, and the courier's word."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from heldout.errors import EvidenceError
from heldout.formats.base import SiteKind
from heldout.formats.ledger import EventKind
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict import chain, ledger_proof, result
from heldout.verdict.result import Verdict
from heldout.verdict.verifier import Check
from heldout_control.console.diagram.facts import UNKNOWN, Basis, event, member
from heldout_control.interface import SILENT_SECONDS, Report
from heldout_control.ledger.run_state import Run

LATE_RELEASE = "a key release came after the end, and was not delivered"
_MEMBER_OF_CHECK = {link.check: link.member for link in chain.LINKS}


@dataclass(frozen=True)
class Held:
    """A run's members, unchecked: its bundle's, or until it has one, those in the ledger."""

    content: Mapping[str, bytes]
    digests: Mapping[str, str]
    origin: str  # the ledger's
    places: Mapping[str, int]  # where the ledger first holds each
    site_kind: SiteKind  # of the site that the plane served when it numbered the run


@dataclass(frozen=True)
class Known:
    """All that a page may say of a run. `e` holds only statements that verified."""

    run: Run
    e: chain.Evidence
    verdict: Verdict | None  # once it is recorded
    faults: list[str]
    member_faults: Mapping[str, str]  # by member, why it cannot be relied on
    report: Report | None
    silent: bool
    site_kind: SiteKind
    unwitnessed: bool  # the record lacks cosignatures, and nothing else

    @property
    def ended(self) -> bool:
        return "recorded" in self.run

    @property
    def discredited(self) -> bool:
        """Whether the record fails to verify, for any reason but too few witnesses."""
        return bool(self.verdict and not self.verdict.verified and not self.unwitnessed)

    @property
    def simulated(self) -> bool:
        """Whether the scheduler, the site's kind or the level says that the run is simulated."""
        by_scheduler = bool(self.run.job and self.run.job.scheduler == "simulator")
        return by_scheduler or self.site_kind == "simulator" or self.e.level == "simulated"

    @property
    def released(self) -> bool:
        """Whether the ledger or a signed statement shows that the key was released."""
        return "released" in self.run or bool(self.e.release)

    @property
    def wiping(self) -> bool:
        """Whether the courier reports that the node is being wiped."""
        return bool(self.report and self.report.wiping and "started" in self.run)

    @property
    def seen(self) -> Basis:
        """The basis of what the runner observed."""
        if self.e.model_request and not self.e.request:
            return member(Member.MODEL_REQUEST)
        return member(Member.REQUEST if self.e.request else Member.RUN)

    @property
    def latest(self) -> Basis:
        """The basis of what follows from the run's latest event."""
        return event(next(reversed(self.run.events)))

    @property
    def scheduled(self) -> Basis:
        """The basis of what the scheduler last said."""
        kinds: list[EventKind] = [kind for kind, e in self.run.events.items() if e.job]
        return event(kinds[-1]) if kinds else UNKNOWN


def is_silent(run: Run, report_age: int | None, now: int) -> bool:
    """Whether an open run has gone too long without a courier's report."""
    if "recorded" in run:
        return False
    return (now - run.first.time if report_age is None else report_age) > SILENT_SECONDS


def examine(
    run: Run, held: Held, trust: Trust, report: Report | None = None, silent: bool = False
) -> Known:
    """Check a run's members, each signature once, and return what may be believed of it."""
    if "recorded" in run:
        found, report = _check_recorded(run, held, trust), None
    else:
        found = _check_open(held, trust)
    e, member_faults = found.evidence, found.member_faults
    if e is None:
        e = chain.Evidence(trust, {}, {})
        member_faults = dict.fromkeys(held.digests, found.faults[0]) | member_faults
    unwitnessed = bool(found.evidence and found.verdict and not found.verdict.verified)
    return Known(
        run,
        e,
        found.verdict,
        found.faults,
        member_faults,
        report,
        silent,
        held.site_kind,
        unwitnessed,
    )


@dataclass(frozen=True)
class _Checked:
    evidence: chain.Evidence | None  # None if nothing of it may be believed
    verdict: Verdict | None
    faults: list[str]
    member_faults: dict[str, str]


def _check_open(held: Held, trust: Trust) -> _Checked:
    e = chain.Evidence(trust, held.content, held.digests)
    member_faults = chain.follow_all(e)
    try:
        chain.check_unrevoked(e, held.origin, held.places)
    except EvidenceError as error:
        return _Checked(None, None, [str(error), *member_faults.values()], member_faults)
    return _Checked(e, None, list(member_faults.values()), member_faults)


def _check_recorded(run: Run, held: Held, trust: Trust) -> _Checked:
    # Witnesses are counted last, so that a run which lacks only them still has its evidence drawn.
    without_quorum = trust.for_one_record()
    verdict, e = result.check_run(held.content, held.digests, without_quorum)
    if e and verdict.run != run.number:
        verdict, e = result.unreadable(f"the record is that of run {verdict.run}"), None
    if e is None:
        if trust.witnesses:
            uncounted = Check("witnesses", "not-checked", "it waits for the other checks to pass")
            verdict = _unverified(verdict, uncounted)
        failed = {check.id: check.detail for check in verdict.checks if check.status == "failed"}
        member_faults = {
            _MEMBER_OF_CHECK[id]: failed[id] for id in failed if id in _MEMBER_OF_CHECK
        }
        return _Checked(
            None, verdict, [f"{id}: {fault}" for id, fault in failed.items()], member_faults
        )
    try:
        ledger_proof.check_witnessed(verdict.witnesses, trust)
    except EvidenceError as error:
        verdict = _unverified(verdict, Check("witnesses", "failed", str(error)))
    e = replace(e, trust=trust)
    return _Checked(e, verdict, [], {} if e.plan else _check_refused_plan(e))


def _unverified(verdict: Verdict, changed: Check) -> Verdict:
    """Replace one check, and drop all that a verdict says only when verified, such as scores."""
    checks = [changed if check.id == changed.id else check for check in verdict.checks]
    return Verdict(verified=False, checks=checks, missing_keys=verdict.missing_keys)


def _check_refused_plan(e: chain.Evidence) -> dict[str, str]:
    """The verifier passes over a refused plan, but the page draws one whose signature holds."""
    try:
        next(link for link in chain.LINKS if link.member == Member.PLAN).follow(e)
    except EvidenceError as error:
        return {Member.PLAN: str(error)}
    return {}
