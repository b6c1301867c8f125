"""After one of our jobs: wipes node memory and signs a receipt that says what was found."""

import fcntl
import json
import os
import re
import shutil
from pathlib import Path

from heldout import dsse, files
from heldout.encoding import sha256
from heldout.keys import PrivateKey
from heldout_node.root import wipe
from heldout_node.root.deliver import deliver
from heldout_node.settings import JobFolder


def epilog(job: JobFolder, config: Path) -> bool:
    """Returns whether the node is clean. If not, the job's folder stays for another attempt."""
    if not job.path.exists():
        return True
    lock = open_lock(job)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two epilogs at once would each see the other's leavings
        return not job.path.exists() or _wipe(job, config)
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # a delivery that hangs still has the descriptor
        os.close(lock)


def open_lock(job: JobFolder) -> int:
    """Only root can open it, so nobody else can hold up a wipe."""
    return os.open(job.path.parents[1] / "wipe.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _wipe(job: JobFolder, config: Path) -> bool:
    # With no notes, the prolog failed before it mounted anything.
    uids = set(json.loads(job.notes.read_text())["uids"]) if job.notes.exists() else set()
    found = {"processes_ended": wipe.end_processes(uids)}
    run = _run_digest(job)
    found["files_overwritten"] = wipe.overwrite(job.memory)
    # Files that could not be overwritten stay within reach of the next attempt.
    found["unmounted"] = found["files_overwritten"] and wipe.unmount(
        job.memory, f"heldout-{job.id}"
    )
    if job.prolog.exists():
        prolog = sha256(job.prolog.read_bytes())
        facts = {"prolog": prolog, "run": run, "other_jobs": job.other_jobs(), **found}
        node_key = PrivateKey.from_pem((config / "node.key").read_bytes())
        receipt = dsse.sign(node_key, dsse.statement("receipt", {"prolog": prolog}, facts))
        job.prolog.unlink()  # one receipt a job: a later attempt cannot take back a failure
        deliver(job, {"receipt.json": receipt})
    if all(found.values()):
        shutil.rmtree(job.path)
    return all(found.values())


def _run_digest(job: JobFolder) -> str | None:
    try:
        with files.open_regular(job.run_digest) as file:
            digest = file.read(65)
    except OSError:
        return None
    return digest.decode() if re.fullmatch(rb"[0-9a-f]{64}", digest) else None
