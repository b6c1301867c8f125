"""After one of our jobs: wipes node memory and signs a receipt that says what was found."""

import fcntl
import json
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from heldout import files
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.encoding import canonical, sha256
from heldout_node import tpm_tools
from heldout_node.root import attest, deliver, free_memory, gpu_reset, report, wipe
from heldout_node.settings import JobFolder

SPOOL_SECONDS = 60  # some sites end an epilog after 300 s, and the wipe needs time too
LAST_CHANCE_SECONDS = 300  # where the node's state ends with the job, so nothing can be kept
UNSENT_RUN = "run.json"  # in node memory, until the job has put it in the spool
USED_GPUS = "used-gpus"  # in node memory, with the plan's version, if the run took any
QUOTE_WANTED = "quote-wanted"  # in node memory, if the run's version lets a receipt have one
LATER_VERSION = "later-version"  # in node memory, if the run's plan is not of version 1
_STATEMENT_BYTES = 1 << 20


def epilog(job: JobFolder, config: Path, spool_seconds: float = SPOOL_SECONDS) -> bool:
    """Wipe a job's node memory, send the signed receipt, and return whether the node is clean.

    If it is not, the job's folder stays for another attempt. A receipt that the spool has not taken
    within `spool_seconds` stays on the node.
    """
    if not job.path.exists():
        return True
    lock = open_lock(job)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two epilogs at once would each see the other's leavings
        return not job.path.exists() or _wipe(job, config, spool_seconds)
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # a delivery that hangs still has the descriptor
        os.close(lock)


def open_lock(job: JobFolder) -> int:
    """Open the job's lock file. Only root can, so nobody else can hold up a wipe."""
    return os.open(job.path.parents[1] / "wipe.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _wipe(job: JobFolder, config: Path, spool_seconds: float) -> bool:
    started = time.monotonic()
    # With no notes, the prolog failed before it mounted anything.
    uids = set(json.loads(job.notes.read_text())["uids"]) if job.notes.exists() else set()
    found = {"processes_ended": wipe.end_processes(uids)}
    run, messages = _left_by_runner(job)
    if planned := _read(job.memory / USED_GPUS, 9):
        (job.path / USED_GPUS).touch()  # for a later attempt, when node memory has gone
    quote_wanted = _read(job.memory / QUOTE_WANTED, 1)
    later_version = _read(job.memory / LATER_VERSION, 1)
    found["files_overwritten"] = wipe.overwrite(job.memory)
    # Files that could not be overwritten stay within reach of the next attempt.
    found["unmounted"] = found["files_overwritten"] and wipe.unmount(
        job.memory, f"heldout-{job.id}"
    )
    reset = gpu_reset.run(config) if (job.path / USED_GPUS).exists() else None
    # It comes last, when nothing of the run is left to be freed.
    percent = free_memory.overwrite(config, lambda: _alone(job)) if all(found.values()) else None
    delivery = None
    if job.prolog.exists():
        prolog = sha256(job.prolog.read_bytes())
        facts: dict[str, object] = {"prolog": prolog, "run": run, **found}
        facts["other_jobs"] = job.other_jobs()
        if reset is not None and planned == b"2":
            facts["gpus_reset"] = reset
        if percent is not None and later_version:
            facts["free_memory_overwritten"] = percent
        if quote_wanted:
            facts |= _quoted(job, config, sha256(canonical(facts)))
        version = 2 if facts.keys() & {"gpus_reset", "free_memory_overwritten", "quote"} else 1
        node_key = PrivateKey.from_pem((config / "node.key").read_bytes())
        receipt = dsse.sign(node_key, dsse.statement("receipt", {"prolog": prolog}, facts, version))
        job.prolog.unlink()  # one receipt a job: a later attempt cannot take back a failure
        delivery = deliver.address(job, messages | {"receipt.json": receipt})
        kept = deliver.keep(job, delivery)
    clean = all(found.values()) and reset is not False
    report.wiped(job, clean, time.monotonic() - started)
    if clean:
        shutil.rmtree(job.path)
    if delivery and deliver.send(delivery, spool_seconds):
        with suppress(OSError):
            kept.unlink()
    return clean


def _alone(job: JobFolder) -> bool:
    """Every job's prolog leaves a marker before the job starts. Our prolog noted any without."""
    return not job.other_jobs() and set(os.listdir(job.path.parents[1] / "jobs")) <= {job.id}


def _quoted(job: JobFolder, config: Path, digest: str) -> dict[str, object]:
    """A receipt with no quote fails the run. The node is wiped all the same, and is not drained."""
    try:
        return {"quote": attest.quote(tpm_tools.tcti_of(config), job.path, digest)}
    except (tpm_tools.TpmError, OSError) as error:
        print(f"heldout: the receipt has no quote: {error}", file=sys.stderr)
        return {}


def _left_by_runner(job: JobFolder) -> tuple[str | None, dict[str, bytes]]:
    """The run statement's digest, and the statement itself if the job could not send it."""
    digest = _read(job.run_digest, 65)
    statement = _read(job.memory / UNSENT_RUN, _STATEMENT_BYTES)
    run = digest.decode() if re.fullmatch(rb"[0-9a-f]{64}", digest) else None
    return run, {"run.json": statement} if sha256(statement) == run else {}


def _read(path: Path, limit: int) -> bytes:
    with suppress(OSError), files.open_regular(path) as file:
        return file.read(limit)
    return b""
