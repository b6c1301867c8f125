"""What may be believed of a run: its events, the statements that verify, and the courier's word."""

from collections.abc import Mapping
from dataclasses import dataclass

from heldout.errors import EvidenceError
from heldout.formats.base import SiteKind
from heldout.formats.ledger import EventKind
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict import chain, result
from heldout.verdict.result import Verdict
from heldout_control.console.diagram.facts import UNKNOWN, Basis, event, member
from heldout_control.interface import SILENT_SECONDS, Report
from heldout_control.ledger.run_state import Run

LAPSED = "a key release came after the end, and was not delivered"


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
    run: Run
    e: chain.Evidence
    verdict: Verdict | None  # once it is recorded
    faults: list[str]
    doubted: Mapping[str, str]  # by member, why it cannot be relied on
    report: Report | None
    silent: bool
    site_kind: SiteKind
    unwitnessed: bool  # the record lacks cosignatures, and nothing else

    @property
    def ended(self) -> bool:
        return "recorded" in self.run

    @property
    def discredited(self) -> bool:
        return bool(self.verdict and not self.verdict.verified and not self.unwitnessed)

    @property
    def simulated(self) -> bool:
        by_scheduler = bool(self.run.job and self.run.job.scheduler == "simulator")
        return by_scheduler or self.site_kind == "simulator" or self.e.level == "simulated"

    @property
    def released(self) -> bool:
        return "released" in self.run or bool(self.e.release)

    @property
    def wiping(self) -> bool:
        return bool(self.report and self.report.wiping and "started" in self.run)

    @property
    def seen(self) -> Basis:
        """Of what the runner observed."""
        return member(Member.REQUEST if self.e.request else Member.RUN)

    @property
    def latest(self) -> Basis:
        return event(next(reversed(self.run.events)))

    @property
    def scheduled(self) -> Basis:
        """Of what the scheduler last said."""
        kinds: list[EventKind] = [kind for kind, e in self.run.events.items() if e.job]
        return event(kinds[-1]) if kinds else UNKNOWN


def is_silent(run: Run, report_age: int | None, now: int) -> bool:
    if "recorded" in run:
        return False
    return (now - run.first.time if report_age is None else report_age) > SILENT_SECONDS


def examine(
    run: Run, held: Held, trust: Trust, report: Report | None = None, silent: bool = False
) -> Known:
    e = chain.Evidence(trust, held.content, held.digests)
    doubted, verdict = chain.follow_all(e), None
    faults, unwitnessed = list(doubted.values()), False
    if "recorded" in run:
        verdict, report = result.verify(held.content, held.digests, trust), None
        failed = [c.id for c in verdict.checks if c.status == "failed"]
        rest = verdict
        if failed == ["witnesses"]:  # this second verdict is never shown: it would give a score
            alone = trust.model_copy(update={"witnesses": 0})
            rest = result.verify(held.content, held.digests, alone)
        if rest.verified and rest.run != run.number:
            verdict = rest = result.unreadable(f"the record is that of run {rest.run}")
        believed = rest.verified
        unwitnessed = believed and not verdict.verified
        faults = (
            []
            if believed
            else [f"{c.id}: {c.detail}" for c in verdict.checks if c.status == "failed"]
        )
    else:
        try:
            chain.check_unrevoked(e, held.origin, held.places)
            believed = True
        except EvidenceError as error:
            faults, believed = [str(error), *faults], False
    if not believed:
        e, doubted = chain.Evidence(trust, {}, {}), dict.fromkeys(held.digests, faults[0]) | doubted
    return Known(run, e, verdict, faults, doubted, report, silent, held.site_kind, unwitnessed)
