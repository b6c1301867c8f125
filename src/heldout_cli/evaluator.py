"""What an evaluator does on a home: seal, submit, collect and open."""

import os
import secrets
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from heldout import age, bundle, files, planfile, sealing, statements, typed_files
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.base import HIGHEST_LEVEL, Level, Outcome, SiteKind, printable
from heldout.formats.plan import Allowance, Terms
from heldout.formats.record import Member
from heldout.reasons import explain
from heldout.verdict import verifier
from heldout_cli import blobs, plaintext, resolve
from heldout_cli.home import Home
from heldout_cli.progress import Reporter
from heldout_control import gate


@dataclass(frozen=True, kw_only=True)
class Dataset:
    path: Path
    sha256: str
    size: int
    min_level: Level
    max_runs: int | None


@dataclass(frozen=True, kw_only=True)
class RunResult:
    run: int
    outcome: Outcome
    reason: str | None  # a code from docs/reasons.md
    message: str | None
    level: Level | None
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
    evaluator, kind = home.key("evaluator"), home.site.kind
    with files.replacing(output) as file:
        sealed = sealing.seal(path, file, lambda done, size: report("sealing", done / size))
        fields = {
            "name": printable(output.stem, 200) or "dataset",
            "ciphertext": sealed.digest,
            "data": sealed.extent,
            "signers": [evaluator.public.id],
            "min_level": min_level or HIGHEST_LEVEL[kind],
            # Data sealed for a real centre does not go to a lab unless its owner says so.
            "site_kinds": list(
                site_kinds or (["centre"] if kind == "centre" else get_args(SiteKind))
            ),
            "max_runs": max_runs,
            "allow": sorted(set(allow)),
            "broker": home.key("broker").public.id,
            "key_holder": "operator",
            "salt": secrets.token_hex(16),
        }
        terms = typed_files.validate(Terms, fields, "the dataset's terms")
        envelope = statements.sign(evaluator, terms)
        home.desk.register(envelope, age.encrypt(home.broker.recipient, sealed.key.encode()))
        plaintext.remember(home.path, sealed.digest, path, output)
    return Dataset(
        path=output,
        sha256=sealed.digest,
        size=sealed.extent.size,
        min_level=terms.min_level,
        max_runs=max_runs,
    )


def check(home: Home, plan: Path, report: Reporter) -> tuple[resolve.Resolved, int]:
    """All that `submit` would check, with nothing signed. Also gives the releases used so far."""
    resolved = resolve.resolve(home, planfile.read(plan), plan.parent, report)
    used = home.desk.dataset(resolved.plan.ciphertext).releases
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
    return home.desk.admit(resolved.signed(home))


def collect(home: Home, number: int, output: Path, report: Reporter) -> RunResult:
    """Follow a run to its record, and write its bundle. The result is what the bundle proves."""
    home.courier(number).follow(lambda words: report(f"run {number}: {words}", None))
    try:
        home.desk.write_bundle(number, output)
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror}. The run is recorded; "
            f"get its bundle with `heldout wait {number} --bundle FILE`."
        ) from None
    verdict, _ = _verified(home, output)
    assert verdict.outcome
    return RunResult(
        run=number,
        outcome=verdict.outcome,
        reason=verdict.reason,
        message=verdict.message,
        level=verdict.level,
        metrics=verdict.metrics,
        calls=verdict.calls,
        bundle=output,
    )


def open_results(home: Home, path: Path, folder: Path) -> None:
    check_folder_output(folder)
    # Anyone can encrypt to the evaluator, so results count only inside a verified bundle.
    verdict, read = _verified(home, path)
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


def _verified(home: Home, path: Path) -> tuple[verifier.Verdict, bundle.Bundle]:
    read = bundle.read(path)
    verdict = verifier.verify(read.content, read.digests, home.trust)
    if failed := [check for check in verdict.checks if check.status == "failed"]:
        raise EvidenceError(
            f"{path} does not verify against this home's trust.toml "
            f"({failed[0].id}: {failed[0].detail})"
        )
    return verdict, read
