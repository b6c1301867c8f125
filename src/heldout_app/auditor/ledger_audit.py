"""What an auditor does with an exported ledger. It needs no home and no network."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from heldout import bundle
from heldout.audit import History
from heldout.audit.auditor import Asked, conflicts, examine
from heldout.audit.reading import Reader
from heldout.crypto import signed_note
from heldout.errors import EvidenceError, InputError
from heldout.formats.export import MAX_LINE_BYTES
from heldout.formats.record import Member
from heldout.formats.trust import Trust
from heldout.verdict import result
from heldout_app.auditor import bundle_checks, workers


def audit(
    path: Path | None,
    trust: Trust,
    *,
    bundles: Iterable[Path] = (),
    checkpoints: Iterable[Path] = (),
    dataset: str | None = None,
    max_releases: int | None = None,
) -> History:
    """Audit an exported ledger, and check the given bundles and checkpoints against it.

    `dataset` is a sealed file's digest. With no export, only a conflict between checkpoints can be
    found, and InputError is raised if there is none.
    """
    held, found = {str(each): _checkpoint_in(each) for each in checkpoints}, {}
    for each in (file for given in bundles for file in bundle_checks.files_of(given)):
        try:
            read = bundle_checks.read_bundle(each)
        except EvidenceError as error:
            found[str(each)] = result.unreadable(str(error))
            continue
        found[str(each)] = result.verify(read.content, read.digests, trust)
        held[str(each)] = read.content.get(Member.CHECKPOINT, b"")
    if path is None:
        if faults := conflicts(held, trust):
            return History(verified=False, checks=faults)
        raise InputError(
            "give an export, from `heldout ledger`. Without one, only two checkpoints of one size "
            "and different roots prove anything, and these are not that."
        )
    asked = Asked(checkpoints=held, bundles=found, dataset=dataset, max_releases=max_releases)
    with bundle.opened(path, "export") as file:
        lines = iter(partial(file.readline, MAX_LINE_BYTES + 1), b"")
        with workers.started(workers.count_for(os.fstat(file.fileno()).st_size)) as running:
            return examine(lines, trust, asked, running)


def _checkpoint_in(path: Path) -> bytes:
    """A signed note, or a bundle's, or an earlier export's."""
    with bundle.opened(path, "checkpoint") as file:
        with suppress(EvidenceError):
            header = Reader([file.readline(MAX_LINE_BYTES + 1)]).header()
            return header.checkpoint.encode(errors="replace")
        file.seek(0)
        data = file.read(signed_note.MAX_NOTE + 1)
    if not data.startswith(b"PK\x03\x04"):
        return data
    try:
        content = bundle_checks.read_bundle(path).content
    except EvidenceError as error:
        raise EvidenceError(f"cannot take a checkpoint from {path}: {error}") from None
    if Member.CHECKPOINT not in content:
        raise EvidenceError(f"{path} holds no checkpoint. Fetch the bundle again.")
    return content[Member.CHECKPOINT]
