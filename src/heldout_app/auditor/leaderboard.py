"""Builds a leaderboard's folder from an export and its bundles, or checks one. It needs no home."""

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from heldout.audit import History
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.formats.trust import Trust
from heldout.report import page, ranking
from heldout.verdict.shard_set import Checked
from heldout.verdict.verifier import first_failed
from heldout_app.auditor import bundle_checks, ledger_audit

INDEX, EXPORT, BUNDLES = "index.html", "ledger.jsonl", "bundles"


@dataclass(frozen=True)
class Leaderboard:
    standings: list[ranking.Standings]
    index: bytes  # it depends on nothing but the evidence, so that anybody gets the same bytes
    export: Path
    bundles: dict[int, Path]


def build(
    export: Path, given: Sequence[Path], trust: Trust, metric: str | None, better: str | None
) -> Leaderboard:
    """Raises EvidenceError unless the audit passes, and each run with a score has its bundle."""
    history = ledger_audit.audit(export, trust, bundles=given)
    # A shard's attempt that does not count is shown as such.
    if failed := first_failed(c for c in history.checks if c.id != "counted-shards"):
        raise EvidenceError(
            f"the ledger fails its audit ({failed.id}: {failed.detail}), so no leaderboard is "
            "made. `heldout audit` shows every check."
        )
    paths = {place.run: Path(place.bundle) for place in history.bundles}
    checked = {run: bundle_checks.checked_alone(path, trust) for run, path in paths.items()}
    _require_all(history, checked)
    datasets = [each for each in history.datasets if each.runs and not each.offer]
    if not datasets:
        raise InputError(f"{export} shows no run on a dataset. Export an evaluator's ledger.")
    found = [ranking.standings(each, checked, metric, better) for each in datasets]
    ranking.check_metric(found, metric)
    options = [f"--{n}={value}" for n, value in (("metric", metric), ("better", better)) if value]
    command = ["heldout", "leaderboard", EXPORT, BUNDLES, *options, "--check", "-o", "."]
    index = page.filled(
        "leaderboard",
        standings=found,
        found=history,
        command=f"{shlex.join(command)} --trust TRUST",
    )
    return Leaderboard(found, index, export, paths)


def _require_all(history: History, checked: dict[int, Checked]) -> None:
    for dataset in (each for each in history.datasets if not each.offer):
        for run in (run for run in dataset.runs if run.outcome == "succeeded"):
            if not (run.run in checked and checked[run.run].verdict.verified):
                raise EvidenceError(
                    f"the bundle of run {run.run} ({printable(run.name or '')}, on "
                    f"{printable(dataset.name)}) is missing, and a leaderboard leaves out no "
                    f"score. Get it with `heldout fetch {run.run}`, or export one dataset with "
                    "`heldout ledger --dataset`."
                )


def write(made: Leaderboard, folder: Path) -> None:
    """Make `folder` whole or not at all. An earlier leaderboard there is replaced."""
    folder = folder.resolve()
    if folder.exists() and not _is_replaceable(folder):
        raise InputError(f"{folder} holds other files than a leaderboard's. Name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".heldout-", dir=folder.parent) as scratch:
        (staged := Path(scratch, "new")).joinpath(BUNDLES).mkdir(parents=True)
        (staged / INDEX).write_bytes(made.index)
        shutil.copyfile(made.export, staged / EXPORT)
        for run, path in made.bundles.items():
            shutil.copyfile(path, staged / BUNDLES / f"run-{run}.zip")
        if folder.exists():
            lost = {p.name for p in folder.glob(f"{BUNDLES}/*")} - _names(staged / BUNDLES)
            if lost:
                raise InputError(
                    f"{folder} holds {printable(min(lost))}, which the new leaderboard would "
                    f"lack. Give {folder / BUNDLES} too, or name a new folder."
                )
            folder.rename(Path(scratch, "old"))
        staged.rename(folder)


def check(made: Leaderboard, folder: Path) -> None:
    """Raises EvidenceError unless the folder's page is the one that its evidence gives."""
    if not (index := folder / INDEX).is_file():
        raise InputError(f"{folder} has no {INDEX} to check. Name the leaderboard's folder.")
    if index.stat().st_size != len(made.index) or index.read_bytes() != made.index:
        raise EvidenceError(
            f"{index} is not the page that this evidence gives. It was edited, or made by another "
            "release or with other trusted keys. Leave out --check, and write your own to a new "
            "folder."
        )


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def _is_replaceable(folder: Path) -> bool:
    if not folder.is_dir() or not _names(folder):
        return folder.is_dir()
    ours = _names(folder) == {INDEX, EXPORT, BUNDLES}
    return ours and (folder / INDEX).read_bytes().startswith(page.START)
