"""Pins the evaluator's local files by digest, and copies them to the site's spool."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from heldout import archive, manifest, sif, streams
from heldout.errors import InputError
from heldout.formats.plan import Blob, Plan
from heldout_app.evaluator import known_digests
from heldout_app.evaluator.known_digests import Digests
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_control.interface import Receiver
from heldout_control.storage.file_store import Write, upload
from heldout_control.transport.base import SpoolBlobs
from heldout_images import squashfs

_PAGE = 4096


@dataclass(frozen=True)
class Source:
    """Bytes that can be produced again, and what they were when first read."""

    path: Path
    digest: str
    size: int
    files: int
    produce: Callable[[Write], None]
    manifest: str | None = None
    label: str = ""  # for progress, in place of the file's name
    note: Path | None = None  # where its digests may be remembered

    @property
    def memory(self) -> int:
        """Its size in node memory, where each file is rounded up to whole pages."""
        return self.size + self.files * _PAGE

    def blob(self) -> Blob:
        kind: Literal["sif", "folder"] = "folder" if self.files else "sif"
        return Blob(
            kind=kind, digest=self.digest, size=self.size, files=self.files, manifest=self.manifest
        )


def size(path: Path) -> int:
    """About what a file or folder takes in node memory, found without reading it."""
    if path.is_dir():
        return sum(entry.size for entry in archive.scan_image(path))
    return path.stat().st_size if path.is_file() else 0


def file(path: Path, what: str, report: Reporter, notes: Path | None = None) -> Source:
    """Pin a file. `notes` is a folder in which the digests of large files are remembered."""
    if not path.is_file():
        raise InputError(f"{what} {path} is not a file, or does not exist. Check the path.")
    size, produce = path.stat().st_size, partial(_stream, path)

    def find() -> Digests:
        return Digests(digest=_hash(produce, size, f"hashing {path.name}", report), manifest=None)

    note = notes and known_digests.note_for(notes, path, "file")
    found = known_digests.recall_or_find(note, [archive.Entry("", path, size)], find)
    return Source(path, found.digest, size, 0, produce, note=note)


def kept(path: Path) -> Source:
    """An offer's ciphertext, which is named by its digest, and so need not be hashed again."""
    size = path.stat().st_size
    return Source(path, path.name, size, 0, partial(_stream, path), label="the sealed model")


def scanned(path: Path, what: str) -> list[archive.Entry]:
    """The entries of a folder, or a file as the only one in its folder. Raises InputError."""
    if not path.exists():
        raise InputError(f"{what} {path} does not exist. Check the path.")
    if not (entries := archive.scan_image(path)):
        raise InputError(f"{what} {path} is empty. Check the path.")
    return entries


def packed(
    path: Path, what: str, report: Reporter, version: int, notes: Path | None = None
) -> Source:
    """Pin a folder, or a file as the only one in its folder, for a plan of this version."""
    entries = scanned(path, what)
    size = archive.packed_size(entries)

    def find() -> Digests:
        each: dict[str, str] | None = {} if version > 1 else None
        produce = partial(archive.pack, entries, digests=each)
        digest = _hash(produce, size, f"hashing {path.name}", report)
        listed = None if each is None else manifest.digest_from(entries, each)
        return Digests(digest=digest, manifest=listed)

    note = notes and known_digests.note_for(notes, path, f"packed-{version}")
    found = known_digests.recall_or_find(note, entries, find)
    produce = partial(archive.pack, entries)
    return Source(path, found.digest, size, len(entries), produce, found.manifest, note=note)


def image(
    path: Path,
    what: str,
    report: Reporter,
    version: int,
    notes: Path | None = None,
    *,
    folders: bool,
    needs_run: bool,
) -> Source:
    check_image(path, what, folders=folders, needs_run=needs_run)
    if path.is_dir():
        return packed(path, what, report, version, notes)
    return file(path, what, report, notes)


def check_image(path: Path, what: str, *, folders: bool, needs_run: bool) -> None:
    """Raises InputError unless it is a SIF or, with `folders`, a folder that could be started."""
    if not path.exists():
        raise InputError(f"{what} {path} does not exist. Check the path, or build it.")
    if not path.is_dir():
        if not (path.is_file() and sif.is_sif(path)):
            raise InputError(f"{what} {path} is not a SIF. Make one with `heldout build`.")
        if squashfs.lacks_program(path, "/bin/sh"):
            raise InputError(
                f"{what} {path} has no /bin/sh, which starts every container. Convert its Docker "
                "or OCI image with `heldout build`, which adds one, or build it again with a shell."
            )
        return
    if not folders:
        raise InputError(
            f"{what} {path} is a folder, and this site runs SIFs. "
            f"Run `heldout build {path} -o {path.name}.sif`, and name that file in the plan."
        )
    if needs_run and not ((path / "run").is_file() and os.access(path / "run", os.X_OK)):
        raise InputError(f"{what} {path} has no executable file named run. Add it, or chmod +x it.")


def stage(home: Home, sources: list[Source], report: Reporter) -> None:
    """Copy what the site lacks. The node hashes its own copies, whatever is found here."""
    needed = [
        source
        for source in {source.digest: source for source in sources}.values()
        if not (home.joined and (home.path / "sent" / source.digest).exists())
    ]
    copied = [send(home.view.blobs, source, report) for source in needed]
    if any(copied[1:]):  # during a long copy, `heldout prune` may have taken an earlier file
        for source in needed[:-1]:
            send(home.view.blobs, source, report)


def send(receiver: Receiver, source: Source, report: Reporter) -> bool:
    """Copy what the receiver lacks of a file, and say whether it lacked anything."""
    if isinstance(receiver, SpoolBlobs):
        receiver.require_room(source.digest, source.size)
    return upload(receiver, source.digest, partial(_send, source, report))


def forget_sent(home: Home, plan: Plan) -> None:
    """The site has lost one of this plan's files, so the next submit uploads them."""
    for digest in (plan.ciphertext, *(blob.digest for blob in plan.blobs())):
        (home.path / "sent" / digest).unlink(missing_ok=True)


def _send(source: Source, report: Reporter, write: Write) -> None:
    doing = f"copying {source.label or source.path.name}"
    sent = _hash(source.produce, source.size, doing, report, write)
    if sent != source.digest:
        if source.note:
            source.note.unlink(missing_ok=True)
        raise InputError(f"{source.path} changed while it was being read. Try again.")


def _hash(
    produce: Callable[[Write], None],
    size: int,
    doing: str,
    report: Reporter,
    also: Write = lambda _: None,
) -> str:
    digest, done = hashlib.sha256(), 0

    def write(piece: bytes) -> None:
        nonlocal done
        hash_later(piece)
        also(piece)
        done += len(piece)
        report(doing, done / size)

    with streams.behind(digest.update) as hash_later:
        produce(write)
    return digest.hexdigest()


def _stream(path: Path, write: Write) -> None:
    with path.open("rb") as source:
        while piece := source.read(1 << 20):
            write(piece)
