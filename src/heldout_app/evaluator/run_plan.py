"""What an evaluator does on a home: submit, collect and open."""

import secrets
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from heldout import bundle, files, sealing, statements
from heldout.config import planfile
from heldout.crypto import age
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import Level, Outcome
from heldout.formats.plan import KeyHolder, Plan
from heldout.formats.record import Member
from heldout.reasons import explain
from heldout.verdict import result
from heldout.verdict.cautions import Caution
from heldout.verdict.chain import Evidence
from heldout.verdict.claims import Finding
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import (
    artifacts,
    dataset_checks,
    named_offer,
    outbox,
    pin_plan,
    plan_version,
    sealed_notes,
    wait_for_witnesses,
    waiting,
)
from heldout_app.home.home import Home
from heldout_app.output_paths import check_folder_output
from heldout_app.progress import Reporter, silent, warn
from heldout_app.provider import broker_keys
from heldout_control import gate

_WHOSE_HOME = "Use the home of the evaluator who ran the plan."
_LOST_FILE = ("image-mismatch", "ciphertext-mismatch")


@dataclass(frozen=True, kw_only=True)
class RunResult:
    run: int
    outcome: Outcome
    reason: str | None  # a code from docs/reference/reasons.md
    message: str | None
    level: Level | None
    key_holder: KeyHolder | None
    public: bool  # no data was held out
    metrics: dict[str, float]
    unconfirmed_metrics: dict[str, float]  # the node's, if the run failed afterwards
    cautions: list[Caution]
    claims: list[Finding]
    calls: dict[str, int] | None  # the relay's counts
    error_replies: dict[str, int] | None  # by status; None if the sealed call log cannot be read
    warnings: list[str]  # the harness's, from its sealed summary
    bundle: Path

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"bundle": str(self.bundle)}


def check(home: Home, plan: Path, report: Reporter) -> pin_plan.Resolved:
    """All that `submit` would check, with nothing signed."""
    resolved = pin_plan.resolve(home, planfile.read(plan), plan.parent, report)
    check_gate(home, resolved, resolved.releases)
    return resolved


def check_gate(home: Home, resolved: pin_plan.Resolved, used: int) -> None:
    try:
        site = plan_version.stated(home)
        gate.check(resolved.plan, resolved.terms, home.trust, site, home.policy, used)
        if offer := resolved.offer:
            evaluator = home.key("evaluator").public.id
            gate.check_offer(resolved.plan, evaluator, offer.registered, offer.trust(home))
    except ReasonError as error:
        raise InputError(
            f"the gate would refuse this plan ({error.code}): {explain(error.code, error.detail)}."
        ) from None


def submit(home: Home, plan: Path, report: Reporter) -> int:
    return submit_typed(home, planfile.read(plan), plan.parent, report)


def submit_typed(home: Home, typed: planfile.PlanFile, folder: Path, report: Reporter) -> int:
    resolved = pin_plan.resolve(home, typed, folder, report)
    if resolved.offer:
        named_offer.adopt_keys(home, resolved.offer)
    artifacts.stage(home, resolved.sources, report)
    number = outbox.admit(home, resolved.plan)
    with suppress(OSError):  # a ledger that later loses this run then shows as rewound
        dataset_checks.follow_or_warn(home)
    return number


def collect(home: Home, number: int, output: Path, report: Reporter) -> RunResult:
    """Follow a run to its record, and fetch its bundle."""
    seconds = wait_for_witnesses.patience()
    waiting.until_recorded(home, number, report)
    return fetch(home, number, output, patient=home.joined, witness_seconds=seconds, report=report)


def fetch(
    home: Home,
    number: int,
    output: Path,
    *,
    patient: bool = False,
    witness_seconds: int = 0,
    report: Reporter = silent,
) -> RunResult:
    """Write a run's bundle, once it verifies. The result is what the bundle proves."""
    draft = output.with_name(f".{secrets.token_hex(8)}.partial")

    def download() -> InputError | None:
        try:
            home.view.write_bundle(number, draft)
        except OSError as error:
            if patient and error.errno is None:  # the network, and not this disk
                raise
            return InputError(
                f"cannot write {output}: {error.strerror or error}. The run is recorded; "
                f"get its bundle with `heldout fetch {number} --bundle FILE`."
            )
        return None

    try:
        if failure := waiting.patiently(download, warn):
            raise failure
        if (
            home.trust.witnesses
            and wait_for_witnesses.awaited(
                home, bundle.read(draft), number, witness_seconds, report
            )
            and (failure := waiting.patiently(download, warn))
        ):
            raise failure
        broker_keys.adopt_from_bundle(home, draft)
        verdict, read = bundle_checks.verified(draft, home.trust, f"the bundle of run {number}")
        submitted = outbox.plan_of(home, number)
        if verdict.run != number or submitted not in (None, read.digests[Member.PLAN]):
            raise EvidenceError(
                f"the control plane gave a bundle that is not of your run {number}. "
                "Ask its operator whether the ledger was restored."
            )
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)
    files.sync_folder(output.parent)
    _learn(home, verdict, read)
    assert verdict.outcome
    notes = sealed_notes.read(home, output, read.digests.get(Member.RESULTS))
    return RunResult(
        run=number,
        outcome=verdict.outcome,
        reason=verdict.reason,
        message=verdict.message,
        level=verdict.level,
        key_holder=verdict.key_holder,
        public=verdict.public,
        metrics=verdict.metrics,
        unconfirmed_metrics=verdict.unconfirmed_metrics,
        cautions=verdict.cautions,
        claims=verdict.claims,
        calls=verdict.calls,
        error_replies=notes.error_replies,
        warnings=notes.warnings,
        bundle=output,
    )


def _learn(home: Home, verdict: result.Verdict, checked: Evidence) -> None:
    if checked.model_release:
        home.broker.hear(checked.model_release.body.terms, checked.model_release.body.number)
    if checked.release:
        home.broker.hear(checked.release.body.terms, checked.release.body.number)
    elif verdict.reason in _LOST_FILE:
        artifacts.forget_sent(home, statements.unverified(Plan, checked.content[Member.PLAN]))
    if verdict.site and verdict.site.key in [
        s.public.id for s in home.trust.sites if s.unconfirmed
    ]:
        warn(
            f"the level rests on the operator's word for the site. {dataset_checks.HOW_TO_CONFIRM}"
        )


def open_results(home: Home, path: Path, folder: Path) -> None:
    home.require_evaluator("To read your model's start-up log, use `heldout logs RUN`.")
    check_folder_output(folder)
    # Anyone can encrypt to the evaluator, so results count only inside a verified bundle.
    verdict, read = bundle_checks.verified(path, home.trust)
    if Member.RESULTS not in read.digests:
        raise InputError(f"run {verdict.run} has no sealed results: {verdict.message}.")
    with bundle.results(path) as sealed:
        try:
            sealing.open_results(
                home.results_identity, sealed, read.digests[Member.RESULTS], folder
            )
        except EvidenceError as error:
            raise InputError(f"cannot open the results: {error}. {_WHOSE_HOME}") from None


def logs(home: Home, number: int) -> tuple[RunResult, dict[str, bytes]]:
    """Fetch and verify a recorded run, and return its logs by container.

    Without sealed results, there is at most the model's log from before the key request.
    """
    with tempfile.TemporaryDirectory(prefix="heldout-logs-") as folder:
        found = fetch(home, number, Path(folder, "run.zip"))
        read = bundle.read(found.bundle)
        plan, started = (
            statements.unverified(Plan, read.content[Member.PLAN]),
            start_log(home, read),
        )
        theirs = plan.recipient != age.recipient_of(home.results_identity)
        if Member.RESULTS not in read.digests or (plan.offered and theirs):
            return found, {start_logs_part(read): started}
        try:
            with bundle.results(found.bundle) as sealed:
                opened = sealing.read_logs(home.results_identity, sealed)
            if plan.offered:  # only a home that is the provider too has both parts
                part = start_logs_part(read)
                opened[part] = started + opened.get(part, b"")
            return found, opened
        except EvidenceError as error:
            raise InputError(f"cannot open the logs: {error}. {_WHOSE_HOME}") from None


def start_logs_part(read: bundle.Bundle) -> str:
    """The container whose log `start_log` gives: the offered one, or else the model."""
    offered = statements.unverified(Plan, read.content[Member.PLAN]).offered_part
    return offered.name if offered else "model"


def start_log(home: Home, read: bundle.Bundle) -> bytes:
    """The model's log from before the data's key was asked for. Only a provider opens their own."""
    log = read.content.get(Member.START_LOG, b"")
    if Member.OFFER not in read.content:
        return log
    try:
        return age.decrypt(home.results_identity, log)
    except (EvidenceError, ValueError):
        return b""
