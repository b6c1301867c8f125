"""Whether the runner was started by the job that it is asked to sign for."""

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from heldout import statements
from heldout.errors import InputError
from heldout.formats.node import Prolog
from heldout_node import procfs
from heldout_node.settings import JobFolder


def check(job: JobFolder) -> int:
    """Return the process id of the job's batch script. Raises InputError for another caller."""
    try:
        prolog = statements.unverified(Prolog, job.prolog.read_bytes())  # root's own file
    except FileNotFoundError:
        raise InputError(f"the prolog has not prepared job {job.id} on this node") from None
    except PermissionError:  # only the runner's account can enter the job's folder
        prolog = None
    if not prolog or os.environ.get("SUDO_UID") != str(prolog.job_uid):
        raise InputError(f"job {job.id} belongs to another account")
    if not (script := _batch_script(job.id)):
        raise InputError(
            f"the runner was not started by job {job.id}. If it was, put the runner's account in "
            "the group that /proc is mounted with (gid=)"
        )
    return script


def _batch_script(job_id: str) -> int | None:
    """Our ancestor whose parent is the job's batch step."""
    with suppress(OSError, psutil.Error):
        for child, parent in pairwise([psutil.Process(), *psutil.Process().parents()]):
            if _is_batch_step(parent.pid, job_id):
                return child.pid
    return None


def _is_batch_step(pid: int, job_id: str) -> bool:
    """Anyone can choose a command line, but only root's own daemon has this one with uid 0."""
    title = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0 ")
    # Not psutil's `uids`, which believes a process that names itself "Uid:\t0\t0\t0".
    uids = procfs.fields(f"/proc/{pid}/status")["Uid"]
    return title == f"slurmstepd: [{job_id}.batch]".encode() and set(uids) == {"0"}
