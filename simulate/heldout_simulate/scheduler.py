"""The simulator's scheduler. Each job starts at once, on a simulated node of its own.

A job is a folder named by its nonce. Its node holds a lock there for as long as it lives.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import tomli_w

from heldout import files
from heldout.errors import InputError
from heldout.formats.record import Job
from heldout_control.gate import SIMULATOR_PARTITION
from heldout_control.scheduler.base import JobRequest, Rejected, Status
from heldout_images import tools
from heldout_node import node_policy
from heldout_simulate import runtime, site


def unsquashfs_paths() -> list[str]:
    """Return the path of unsquashfs, and then the folders that it needs beyond the system's."""
    program = tools.program("unsquashfs", "squashfs-tools").resolve()
    if any(map(program.is_relative_to, runtime.lent_paths())):
        return [str(program)]
    if shutil.which("unsquashfs"):  # such as conda's, whose libraries lie beside it
        root = program.parents[1] / "lib"
    else:
        root = tools.debian(["squashfs-tools"])
    return [str(program), str(program.parent), *[str(root)] * root.is_dir()]


class Simulator:
    """A `Scheduler` that starts each job at once, on a simulated node of its own."""

    poll_seconds = 0.02

    def __init__(self, folder: Path, spool: Path) -> None:
        self._folder, self._spool = folder, spool

    def submit(self, request: JobRequest) -> None:
        for lent in runtime.lent_paths():
            if self._folder.resolve().is_relative_to(lent):
                raise Rejected(f"the model would see the home, which is under {lent}; move it")
        try:
            unsquashfs = unsquashfs_paths() if request.needs_sif else []
        except InputError as error:
            raise Rejected(f"to run a SIF the simulator needs unsquashfs: {error}") from None
        if request.needs_microvm:
            self._allow_microvms()
        job = self._folder / "jobs" / request.nonce
        job.mkdir()
        with (job / "lock").open("w") as lock, open(request.output, "wb") as output:
            fcntl.flock(lock, fcntl.LOCK_EX)
            order = {"id": self._next_id(), "seconds": request.seconds, "spool": str(self._spool)}
            files.write(job / "job.json", json.dumps(order | {"unsquashfs": unsquashfs}).encode())
            # The shell leaves the node behind as an orphan, so that it outlives this process.
            subprocess.run(
                [
                    "/bin/sh",
                    "-c",
                    '"$@" &',
                    "sh",
                    sys.executable,
                    "-m",
                    "heldout_simulate.node",
                    job,
                ],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )

    def _allow_microvms(self) -> None:
        from heldout_images import microvm  # few runs need it

        try:
            chosen = {"microvm_tools": str(microvm.site_tools()), "microvm_emulation": True}
        except InputError as error:
            raise Rejected(f"to run a microVM the simulator needs QEMU: {error}") from None
        files.write(
            self._folder / node_policy.FILE, tomli_w.dumps({"version": 1} | chosen).encode()
        )

    def _next_id(self) -> str:
        with (self._folder / "jobs" / "count").open("ab") as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            os.write(counter.fileno(), b".")
            return str(os.fstat(counter.fileno()).st_size)

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        known = [n for n in nonces if (self._folder / "jobs" / n / "job.json").exists()]
        jobs = {nonce: self.describe("", nonce) for nonce in known}
        return {nonce: Status(job.id, job.state, "") for nonce, job in jobs.items()}

    def describe(self, job_id: str, nonce: str) -> Job:
        job = self._folder / "jobs" / nonce
        with (job / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                state, exit_code = "NODE_FAIL", None
            except BlockingIOError:
                state, exit_code = "RUNNING", None
        if (job / "ended.json").exists():
            state, exit_code = json.loads((job / "ended.json").read_text())
        return Job(
            scheduler="simulator",
            id=json.loads((job / "job.json").read_text())["id"],
            state=state,
            exit_code=exit_code,
            partition=SIMULATOR_PARTITION,
            node=site.NODE,
            exclusive=True,
            sharing="a simulated node of its own, on a shared host",
            config=None,
        )

    def recall(self, job_id: str, nonce: str) -> None:
        """Return nothing: the simulator keeps no accounting records beside its jobs."""

    def configuration(self) -> bytes:
        return b"SIMULATED: Linux namespaces on one host, with no Slurm\n"

    def cancel(self, nonce: str) -> None:
        (self._folder / "jobs" / nonce / "cancel").touch()
