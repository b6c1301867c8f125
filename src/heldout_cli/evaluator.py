"""What an evaluator does on a home: seal, submit, collect and open."""

import os
import secrets
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from heldout import age, bundle, files, planfile, sealing, statements, typed_files, verdicts
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import HIGHEST_LEVEL, Level, Outcome, SiteKind, printable
from heldout.formats.node import Release
from heldout.formats.plan import Allowance, KeyHolder, Plan, Terms
from heldout.formats.record import Member
from heldout.reasons import explain
from heldout_cli import auditor, blobs, cosigned, custody, outbox, plaintext, resolve, waiting
from heldout_cli.home import Home
from heldout_cli.progress import Reporter, silent, warn
from heldout_control import gate

_LOST_FILE = ("image-mismatch", "ciphertext-mismatch")


@dataclass(frozen=True, kw_only=True)
class Dataset:
    path: Path
    sha256: str
    size: int
    min_level: Level
    max_runs: int | None
    key_holder: KeyHolder


@dataclass(frozen=True, kw_only=True)
class RunResult:
    run: int
    outcome: Outcome
    reason: str | None  # a code from docs/reasons.md
    message: str | None
    level: Level | None
    key_holder: KeyHolder | None
    metrics: dict[str, float]
    calls: dict[str, int] | None  # the relay's counts
    bundle: Path

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"bundle": str(self.bundle)}


def check_output(path: Path) -> None:
    """Before the work, so that a wrong path costs nothing."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(
            f"cannot write {path}: its folder is missing or read-only. Check the path."
        )


def check_bundle_output(path: Path) -> None:
    """A bundle may replace another, which `heldout wait` can write again, but no other file."""
    check_output(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_bundle(path))):
        raise InputError(f"{path} exists and is not a bundle. Choose another --bundle.")


def check_folder_output(path: Path) -> None:
    if any(parent.is_file() for parent in path.parents):
        raise InputError(f"{path} lies under a file. Name a new folder with -o.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not empty. Name a new folder with -o.")


def _is_bundle(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return Member.RECORD in archive.namelist()
    return False


def seal(
    home: Home,
    path: Path,
    output: Path,
    report: Reporter,
    *,
    max_runs: int | None = None,
    min_level: Level | None = None,
    allow: Sequence[Allowance] = (),
    site_kinds: Sequence[SiteKind] = (),
    key_holder: KeyHolder = "operator",
) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name the file or folder to seal.")
    check_output(output)
    if output.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{output} would overwrite the data, or lie inside it. Choose another -o.")
    if output.exists():
        raise InputError(
            f"{output} exists, and runs may depend on it. Choose another -o, or remove it."
        )
    ours = key_holder == "evaluator"
    if ours and not home.joined:
        raise InputError(
            "in this home you are the operator too. To hold the key apart from the operator, "
            "seal in a home made by `heldout join`."
        )
    custody.follow(home)
    if ours:
        custody.check_confirmed(home)
    evaluator, kind = home.key("evaluator"), (home.trust.site(home.site.name) or home.site).kind
    broker, envelope = home.broker.id if ours else _operators_broker(home), None
    try:
        with files.replacing(output) as file:
            sealed = sealing.seal(path, file, lambda done, size: report("sealing", done / size))
            file.flush()  # a full disk shows before anything is registered
            fields = {
                "name": printable(output.stem, 200) or "dataset",
                "ciphertext": sealed.digest,
                "data": sealed.extent,
                "signers": [evaluator.public.id],
                # Below `centre`, the operator's account could read the data on the node.
                "min_level": min_level or ("centre" if ours else HIGHEST_LEVEL[kind]),
                # Data sealed for a real centre does not go to a lab unless its owner says so.
                "site_kinds": list(
                    site_kinds or (["centre"] if kind == "centre" else get_args(SiteKind))
                ),
                "max_runs": max_runs,
                "allow": sorted(set(allow)),
                "broker": broker,
                "key_holder": key_holder,
                "salt": secrets.token_hex(16),
            }
            terms = typed_files.validate(Terms, fields, "the dataset's terms")
            envelope = statements.sign(evaluator, terms)
            home.broker.hold(envelope, age.encrypt(home.broker.recipient, sealed.key.encode()))
            custody.register(home, envelope, sealed.key)
            plaintext.remember(home.path, sealed.digest, path, output)
    except BaseException:
        if envelope and not output.exists():
            home.broker.destroy(sha256(envelope))
        raise
    if ours and terms.min_level != "centre":
        warn("below level centre the operator can still read the data, on the node.")
    elif ours and HIGHEST_LEVEL[kind] != "centre":
        warn(f"the site {home.site.name} cannot reach level centre, so it will refuse these runs.")
    return Dataset(
        path=output,
        sha256=sealed.digest,
        size=sealed.extent.size,
        min_level=terms.min_level,
        max_runs=max_runs,
        key_holder=key_holder,
    )


def _operators_broker(home: Home) -> str:
    named = home.site_view.broker
    trusted = named in [key.id for key in home.trust.live().keys_of("broker")]
    # Terms that named this home's broker would have it release a key that is the operator's.
    if not trusted or (home.joined and home.broker.answers_for(named)):
        raise EvidenceError(
            f"the control plane's broker, {named}, is not the one that this home trusts. "
            "Ask its operator, by another route, whether it was rotated, before you change "
            "trust.toml."
        )
    return named


def check(home: Home, plan: Path, report: Reporter) -> tuple[resolve.Resolved, int]:
    """All that `submit` would check, with nothing signed. Also gives the releases used so far."""
    resolved = resolve.resolve(home, planfile.read(plan), plan.parent, report)
    used = resolved.releases
    try:
        gate.check(resolved.plan, resolved.terms, home.trust, home.site, home.policy, used)
    except ReasonError as error:
        raise InputError(
            f"the gate would refuse this plan ({error.code}): {explain(error.code, error.detail)}."
        ) from None
    return resolved, used


def submit(home: Home, plan: Path, report: Reporter) -> int:
    return submit_typed(home, planfile.read(plan), plan.parent, report)


def submit_typed(home: Home, typed: planfile.PlanFile, folder: Path, report: Reporter) -> int:
    resolved = resolve.resolve(home, typed, folder, report)
    blobs.stage(home, resolved.sources, report)
    number = outbox.admit(home, resolved.plan)
    with suppress(OSError):  # a ledger that later loses this run then shows as rewound
        custody.follow_or_warn(home)
    return number


def collect(home: Home, number: int, output: Path, report: Reporter) -> RunResult:
    """Follow a run to its record, and fetch its bundle."""
    seconds = cosigned.patience()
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
            home.desk.write_bundle(number, draft)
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
            and cosigned.awaited(home, bundle.read(draft), number, witness_seconds, report)
            and (failure := waiting.patiently(download, warn))
        ):
            raise failure
        verdict, read = auditor.verified(draft, home.trust, f"the bundle of run {number}")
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
    return RunResult(
        run=number,
        outcome=verdict.outcome,
        reason=verdict.reason,
        message=verdict.message,
        level=verdict.level,
        key_holder=verdict.key_holder,
        metrics=verdict.metrics,
        calls=verdict.calls,
        bundle=output,
    )


def _learn(home: Home, verdict: verdicts.Verdict, read: bundle.Bundle) -> None:
    if Member.RELEASE in read.content:
        release = statements.unverified(Release, read.content[Member.RELEASE])
        home.broker.hear(release.terms, release.number)
    elif verdict.reason in _LOST_FILE:
        blobs.forget_sent(home, statements.unverified(Plan, read.content[Member.PLAN]))
    if verdict.site and verdict.site.key in [
        s.public.id for s in home.trust.sites if s.unconfirmed
    ]:
        warn(f"the level rests on the operator's word for the site. {custody.HOW_TO_CONFIRM}")


def open_results(home: Home, path: Path, folder: Path) -> None:
    check_folder_output(folder)
    # Anyone can encrypt to the evaluator, so results count only inside a verified bundle.
    verdict, read = auditor.verified(path, home.trust)
    if Member.RESULTS not in read.digests:
        raise InputError(f"run {verdict.run} has no sealed results: {verdict.message}.")
    with bundle.results(path) as sealed:
        try:
            sealing.open_results(
                home.results_identity, sealed, read.digests[Member.RESULTS], folder
            )
        except EvidenceError as error:
            raise InputError(
                f"cannot open the results: {error}. Use the home of the evaluator who ran the plan."
            ) from None
