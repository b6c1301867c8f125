"""Removes the uploads, unfinished transfers and run folders that nothing needs any more.

Only names that heldout makes are looked at. Results, the ledger and keys are never removed.
"""

import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from heldout import bundle, statements
from heldout.crypto import age
from heldout.errors import EvidenceError
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_app.home.home import Home
from heldout_app.locking import locked
from heldout_app.operator import uploads
from heldout_app.operator.prune_needs import CouriersNeeds, OpenRuns, OperatorsNeeds, files_of
from heldout_control.transport.base import Entry, Local, Transport

_DIGEST = re.compile(r"[0-9a-f]{64}")
_NONCE = re.compile(r"[0-9a-f]{32}")
_PARTIAL = re.compile(r"([0-9a-f]{64})?\.[0-9a-f]{16}\.partial")

# Why something goes.
UNFINISHED = "an unfinished transfer"
UNUSED = "no run or replay needs it"
REVOKED = "a revoked dataset's ciphertext"
SECOND_COPY = "the control plane holds a copy"
ORPHANED = "no open run has this folder"
# Why something stays.
OPEN = "an open run needs it"
RECENT = "it was used recently"
REPLAY = "a dataset or a replay needs it"
ONLY_COPY = "it may be the only copy"
FOREIGN = "another control plane may have queued a job that needs it"
_REMOVABLE = (UNFINISHED, UNUSED, REVOKED, SECOND_COPY, ORPHANED)


@dataclass(frozen=True)
class Item:
    path: str
    bytes: int
    why: str


@dataclass
class Pruned:
    removed: list[Item] = field(default_factory=list)
    kept: list[Item] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Pruner:
    """Decides on each thing just before it removes it, on a fresh look at the control plane."""

    def __init__(self, home: Home, keep_seconds: float, *, dry_run: bool) -> None:
        self._home, self._keep_seconds, self._dry_run = home, keep_seconds, dry_run
        self._open = OpenRuns(home.courier_plane)
        self._open.refresh()
        self._ledger = None if home.joined else OperatorsNeeds(home)
        self._needs = self._ledger or CouriersNeeds(home.courier_plane)
        self._notes = home.path if home.joined else home.folder("blobs")
        self._foreign: set[str] = set()  # files of plans in the spool that are not ours
        self._result = Pruned()

    def run(self) -> Pruned:
        """The spool goes first, while the home's copies still show which of its files are spare."""
        site, spool = self._home.link.transport, self._home.link.spool
        spool_seen = False
        with self._reporting(spool):
            # If the run folders cannot be read, nobody knows which files their jobs need.
            self._prune_run_folders(site, spool / "runs")
            spool_seen = self._prune_files(site, spool / "blobs", in_spool=True)
        if self._ledger:
            for name in ("blobs", "results"):
                folder = PurePosixPath(self._home.folder(name).resolve())
                with self._reporting(folder):
                    self._prune_files(Local(), folder, in_spool=False, whole=name == "blobs")
            if not self._dry_run:
                with self._reporting(spool):
                    self._drop_notes(set(site.sizes(spool / "blobs")) if spool_seen else None)
        return self._result

    @contextmanager
    def _reporting(self, path: PurePosixPath) -> Iterator[None]:
        """One place that fails must not keep the others full."""
        try:
            yield
        except NotADirectoryError as error:
            where = error.filename or path
            self._result.problems.append(f"{where} is a link or a file, and was left alone.")
        except OSError as error:
            self._result.problems.append(f"cannot prune {path}: {error.strerror or error}.")

    def _prune_run_folders(self, site: Transport, runs: PurePosixPath) -> None:
        found = site.entries(runs)
        self._open.refresh()  # after the listing, so that it covers every folder in it
        for nonce, entry in sorted(found.items()):
            if _NONCE.fullmatch(nonce) and stat.S_ISDIR(entry.mode):
                with self._reporting(runs / nonce):
                    inside = site.entries(runs / nonce)
                    why = self._judge_run_folder(site, runs / nonce, entry, inside)
                    self._settle(site, runs / nonce, sum(e.size for e in inside.values()), why)

    def _judge_run_folder(
        self, site: Transport, path: PurePosixPath, entry: Entry, inside: dict[str, Entry]
    ) -> str:
        if path.name in self._open.nonces:
            return OPEN
        seconds = min(e.age for e in (entry, *inside.values()))
        recorded = self._needs.recorded_members(path.name)
        if recorded is None and seconds < self._home.site.queue_seconds + self._keep_seconds:
            with suppress(OSError, EvidenceError):
                envelope = site.read(path / Member.PLAN, 0, bundle.MAX_MEMBER_BYTES)
                self._foreign |= files_of(statements.unverified(Plan, envelope))
                return FOREIGN
        if seconds < self._keep_seconds:
            return RECENT
        # Such as a late receipt, or all the evidence of a run that a restored ledger has lost.
        unrecorded = (inside.keys() & set(Member.FROM_NODE)) - (recorded or set())
        return ONLY_COPY if unrecorded else ORPHANED

    def _prune_files(
        self, site: Transport, folder: PurePosixPath, *, in_spool: bool, whole: bool = True
    ) -> bool:
        """Returns whether the folder held anything. Without `whole`, only partial files go."""
        found = site.entries(folder)
        for name, entry in sorted(found.items()):
            ours = _PARTIAL.fullmatch(name) or (whole and _DIGEST.fullmatch(name))
            if not (ours and stat.S_ISREG(entry.mode)):
                continue
            # Under this lock no sender can be told that the file is there.
            with self._reporting(folder / name), locked(self._notes):
                if (why := self._judge_file(site, folder / name, entry, in_spool)) in _REMOVABLE:
                    self._open.refresh()
                    if self._ledger:
                        self._ledger.refresh()
                    why = self._judge_file(site, folder / name, entry, in_spool)
                self._settle(site, folder / name, entry.size, why)
        return bool(found)

    def _judge_file(
        self, site: Transport, path: PurePosixPath, entry: Entry, in_spool: bool
    ) -> str:
        name, ledger = path.name, self._ledger
        digest = name.partition(".")[0]
        if digest in self._open.files:
            return OPEN
        if in_spool and digest in self._foreign:
            return FOREIGN
        revoked = ledger and digest in ledger.revoked and digest not in ledger.kept
        # Terms can name any digest as their ciphertext, such as that of somebody else's image.
        if revoked and site.read(path, 0, len(age.MAGIC)) == age.MAGIC:
            return REVOKED  # its key is destroyed, so no plan can use it
        if min(entry.age, self._since_wanted(digest)) < self._keep_seconds:
            return RECENT
        if name != digest:
            return UNFINISHED
        if ledger and digest in (ledger.kept_in_spool if in_spool else ledger.kept):
            return REPLAY
        if not in_spool:
            return UNUSED
        if self._needs.at_plane(digest, entry.size):
            return SECOND_COPY
        if ledger and digest in ledger.kept:
            return REPLAY
        # `heldout send` tells the control plane nothing, and its home will not send a file twice.
        return UNUSED if ledger and ledger.was_uploaded(digest) else ONLY_COPY

    def _since_wanted(self, digest: str) -> float:
        try:
            return time.time() - (self._notes / f"{digest}{uploads.WANTED}").stat().st_mtime
        except FileNotFoundError:
            return float("inf")

    def _settle(self, site: Transport, path: PurePosixPath, size: int, why: str) -> None:
        if why in _REMOVABLE and not self._dry_run:
            site.discard(path.parent, path.name)
        listed = self._result.removed if why in _REMOVABLE else self._result.kept
        listed.append(Item(str(path), size, why))

    def _drop_notes(self, in_spool: set[str] | None) -> None:
        """A file's note stays while the spool may hold a copy, to show that it was an upload."""
        with locked(self._notes):
            for note in self._notes.glob("*.*"):
                if _is_spent(note, in_spool, self._keep_seconds):
                    note.unlink(missing_ok=True)


def _is_spent(note: Path, in_spool: set[str] | None, keep_seconds: float) -> bool:
    digest = note.name.partition(".")[0]
    if note.with_name(digest).exists():
        return False
    if note.suffix == uploads.WANTED and in_spool is not None and digest not in in_spool:
        return time.time() - note.stat().st_mtime >= keep_seconds
    return note.suffix == uploads.OWNER
