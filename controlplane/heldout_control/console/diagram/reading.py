"""Fetches a run's members from the control plane's stores."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from heldout.encoding import sha256
from heldout.errors import EvidenceError
from heldout_control.console.diagram.known import Held
from heldout_control.ledger.run_state import Run
from heldout_control.plane import ControlPlane


def held(plane: ControlPlane, run: Run) -> Held:
    """Fetch a run's members and their digests, without checking any of them."""
    members: dict[str, bytes | Path] = dict(plane.runs.documents(run))
    if "recorded" in run:
        with suppress(EvidenceError):  # the verifier will say what is wrong with the record
            members = plane.recorder.bundle(run.number)
    content = {name: data for name, data in members.items() if isinstance(data, bytes)}
    digests = {name: sha256(data) for name, data in content.items()}
    for name, path in members.items():
        if isinstance(path, Path):
            with suppress(FileNotFoundError):  # and that this is missing
                stat = path.stat()
                digests[name] = _digest(path, stat.st_size, stat.st_ctime_ns)
    entries = reversed(plane.ledger.entries(run.number))
    places = {name: entry.index for entry in entries for name in entry.event.documents}
    origin = plane.ledger.checkpoint(1).partition(b"\n")[0].decode()
    kind = plane.ledger.db.one("SELECT site_kind FROM runs WHERE run = ?", run.number)
    return Held(content, digests, origin, places, kind)


@lru_cache(maxsize=1024)
def _digest(path: Path, *_version: int) -> str:
    """Sealed results may be gigabytes, so they are read again only if the file has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
