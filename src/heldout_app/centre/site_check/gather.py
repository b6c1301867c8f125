"""Runs facts.sh, here or in a job, and asks Slurm about itself."""

import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from heldout import slurm
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.formats.plan import Resources
from heldout_app.centre.site_check.cluster import Cluster, Visit
from heldout_app.centre.site_check.findings import Facts
from heldout_app.progress import Reporter
from heldout_control.scheduler.base import JobRequest, Status
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_control.site import SlurmSettings
from heldout_control.transport.base import Transport

SCRIPT = Path(__file__).with_name("facts.sh")
_UNSHARED = 97  # the job's exit status
_JOB_SECONDS = 120
_LATE_SECONDS = 60  # a network file system may show what the node wrote late


def watch(scheduler: SlurmCommands, nonce: str, seconds: int, report: Reporter) -> Iterator[Status]:
    """Yield a job's status, less and less often, until `seconds` have passed."""
    deadline, pause, last = time.monotonic() + seconds, 0.1, ""
    while (left := deadline - time.monotonic()) > 0:
        if status := scheduler.observe([nonce]).get(nonce):
            report(f"job {status.id} is {status.state} ({status.reason})", None)
            yield status
            if status.state != last:  # one change is soon followed by the next
                pause, last = 0.1, status.state
        time.sleep(min(pause, left))
        pause = min(pause * 1.3, scheduler.poll_seconds)


@dataclass(frozen=True)
class Gatherer:
    """Collects the facts of this host, of Slurm and of a compute node."""

    transport: Transport
    spool: PurePosixPath
    apptainer: str | None

    def _script(self, *first: str) -> str:
        arguments = [str(self.spool), self.apptainer or "", shutil.which("apptainer") or ""]
        return "\n".join(
            ["#!/bin/sh", *first, f"set -- {shlex.join(arguments)}", SCRIPT.read_text()]
        )

    def _ask(self, *command: str, stdin: str = "") -> str:
        done = self.transport.run(command, stdin)
        if done.returncode:
            raise OSError(f"{command[0]} failed: {printable(done.stderr, 300)}")
        return done.stdout

    def here(self) -> Facts:
        """Run facts.sh on this host."""
        # As an argument, so that no program in it can read the rest from standard input.
        return Facts(self._ask("/bin/sh", "-c", self._script()))

    def cluster(self, name: str | None) -> Cluster | str:
        """Read Slurm's configuration and the named or default partition, or say why that fails.

        Raises InputError if Slurm has no such partition.
        """
        if not shutil.which("scontrol"):
            return "there is no scontrol on PATH"
        try:
            config = slurm.stable_config(self._ask("scontrol", "show", "config"))
            partitions = slurm.read_partitions(self._ask("scontrol", "--all", "show", "partition"))
        except (OSError, EvidenceError) as error:
            return str(error)
        name = name or next((p.name for p in partitions.values() if p.default), None)
        if name not in partitions:
            lacks = f"partition {name}" if name else "default partition"
            raise InputError(f"Slurm has no {lacks}. Give --partition {' or '.join(partitions)}.")
        return Cluster(config, partitions[name])

    def on_node(self, cluster: Cluster, facts: Facts) -> bool:
        """Whether this host is a node of the partition."""
        if not cluster.partition.nodes:
            return False
        host = facts.get("host") or ""
        names = {host, host.partition(".")[0], os.environ.get("SLURMD_NODENAME")}
        nodes = self._ask("scontrol", "show", "hostnames", cluster.partition.nodes)
        return not names.isdisjoint(nodes.split())

    def visit(self, settings: SlurmSettings, gpus: int, seconds: int, report: Reporter) -> Visit:
        """Run facts.sh in a job, and wait up to `seconds` for it.

        However this ends, the job is cancelled and its file removed.
        """
        scheduler, nonce = SlurmCommands(self.transport, settings), secrets.token_hex(16)
        request = JobRequest(
            nonce=nonce,
            seconds=_JOB_SECONDS,
            resources=Resources(gpus=gpus),
            output=PurePosixPath("/dev/null"),
            needs_sif=False,
        )
        # As a run would be submitted, but for the comment, which asks the prolog for a run.
        sbatch = [word for word in scheduler.sbatch(request) if not word.startswith("--comment=")]
        file = self.spool / f".heldout-check-{nonce}"
        name = shlex.quote(str(file))
        script = self._script(f"[ -w {name} ] || exit {_UNSHARED}", f"exec >{name}")
        try:
            with ExitStack() as undo:
                self.transport.put(file, b"")
                undo.callback(self.transport.remove, file)
                undo.callback(scheduler.cancel, nonce)  # sbatch can fail, and yet queue the job
                self._ask(*sbatch, stdin=script)
                return self._wait(scheduler, nonce, file, seconds, report)
        except OSError as error:
            return Visit(fault=f"the job could not be run: {error}")

    def _wait(
        self,
        scheduler: SlurmCommands,
        nonce: str,
        file: PurePosixPath,
        seconds: int,
        report: Reporter,
    ) -> Visit:
        state = "not listed"
        for status in watch(scheduler, nonce, seconds, report):
            state = f"{status.state} ({status.reason})"
            if slurm.is_finished(status.state):
                job = scheduler.describe(status.id, nonce)
                if job.exit_code == f"{_UNSHARED}:0":
                    fault = f"job {job.id} could not write in {self.spool}"
                    return Visit(job=job, fault=fault, unshared=True)
                if job.state == "COMPLETED" and (facts := self._written(file)):
                    return Visit(facts, job)
                return Visit(job=job, fault=f"job {job.id} is {state}, and left no facts")
        return Visit(fault=f"after {seconds} s the job was {state}, so it was cancelled")

    def _written(self, file: PurePosixPath) -> Facts | None:
        deadline = time.monotonic() + _LATE_SECONDS
        while time.monotonic() < deadline:
            facts = Facts(self.transport.read(file, 0, 1 << 24).decode(errors="replace"))
            if facts.get("end"):
                return facts
            time.sleep(0.5)
        return None
