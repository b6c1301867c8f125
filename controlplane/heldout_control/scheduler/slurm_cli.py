"""Slurm, through its own commands."""

import math
import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from heldout import slurm, spool
from heldout.errors import EvidenceError
from heldout.formats.base import printable
from heldout.formats.plan import Resources
from heldout.formats.record import Job
from heldout_control.scheduler.base import Ending, JobRequest, Rejected, Status
from heldout_control.site import SlurmSettings
from heldout_control.transport.base import Transport

NAME = "heldout-"
_NO_ANSWER = re.compile("timed out|Unable to contact|Zero Bytes|Connection re")


def refusal(words: str) -> Exception:
    """Return the error for a submission that got no job id.

    It is an OSError if the controller did not answer, since a busy one may still queue the job.
    """
    return OSError(printable(words, 300)) if _NO_ANSWER.search(words) else Rejected(words)


def cpus_and_memory(wanted: Resources, settings: SlurmSettings) -> tuple[int | None, int | None]:
    """Return the CPUs and the node's mebibytes to ask for. 0 is all memory, and None is unsaid.

    Slurm takes no --mem beside --mem-per-cpu, so there the job asks for CPUs enough for its memory.
    """
    mebibytes = math.ceil(wanted.memory / 2**20) if wanted.memory else None
    if (per_cpu := settings.mebibytes_per_cpu) is None:
        # --exclusive gives every core, but only the site's default of memory.
        return wanted.cpus, mebibytes or (0 if settings.whole_memory else None)
    if mebibytes and per_cpu:
        return max(wanted.cpus or 1, math.ceil(mebibytes / per_cpu)), None
    return wanted.cpus, None


def ours(listing: Iterable[Sequence[str]], nonces: Collection[str]) -> dict[str, Status]:
    """Pick the jobs with these nonces from rows of id, state, name and reason."""
    found: dict[str, Status] = {}
    for fields in listing:
        match fields:
            case [job, state, name, reason] if job.isdigit() and name.startswith(NAME):
                nonce = name.removeprefix(NAME)
                # The name is public once the job is queued, so ours is the first to bear it.
                if nonce in nonces and (nonce not in found or int(job) < int(found[nonce].id)):
                    found[nonce] = Status(job, printable(state), printable(reason))
    return found


class SlurmCommands:
    """A `Scheduler` that runs sbatch, squeue, scontrol, sacct and scancel through a transport."""

    def __init__(self, transport: Transport, settings: SlurmSettings) -> None:
        self._transport, self._settings = transport, settings
        self.poll_seconds = settings.poll_seconds
        self._cluster = [f"--clusters={settings.cluster}"] if settings.cluster else []

    def submit(self, request: JobRequest) -> None:
        result = self._transport.run(self.sbatch(request), self._script(request))
        if result.returncode or not slurm.read_job_id(result.stdout):
            raise refusal(result.stderr.strip() or "sbatch printed no job id")

    def _script(self, request: JobRequest) -> str:
        return f"#!/bin/sh\nexec {shlex.join([self._settings.job_script, request.nonce])}\n"

    def sbatch(self, request: JobRequest) -> list[str]:
        """Return the command line that submits this job. The script goes to its stdin."""
        wanted = request.resources
        cpus, mebibytes = cpus_and_memory(wanted, self._settings)
        return [
            "sbatch",
            *self._settings.options,
            *self._cluster,
            *(
                "--parsable",
                "--exclusive",
                "--nodes=1",
                "--no-requeue",
                "--export=NIL",
                "--chdir=/",
            ),
            f"--partition={self._settings.partition}",
            f"--job-name={NAME}{request.nonce}",
            f"--comment={spool.COMMENT_PREFIX}{request.nonce}",
            f"--time={math.ceil(request.seconds / 60)}",
            f"--output={str(request.output).replace('%', '%%')}",
            *([f"--cpus-per-task={cpus}"] if cpus else []),
            *([f"--mem={mebibytes}M"] if mebibytes else []),
            *(["--mem=0"] if mebibytes == 0 else []),
            *([f"--gres=gpu:{wanted.gpus}"] if wanted.gpus else []),
        ]

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        listing = self._ask(
            "squeue", "--me", "--all", "--noheader", "--states=all", "--format=%i|%T|%j|%r"
        )
        return ours((line.split("|", 3) for line in listing.splitlines()), nonces)

    def describe(self, job_id: str, nonce: str) -> Job:
        try:
            facts = slurm.read_job(self._ask("scontrol", "show", "job", job_id))
        except EvidenceError as error:
            raise OSError(f"cannot read Slurm's report of job {job_id}: {error}") from None
        if facts.name != NAME + nonce:
            raise OSError(f"job {job_id} is no longer this run's")
        return Job(
            scheduler="slurm",
            id=facts.id,
            state=facts.state,
            exit_code=facts.exit_code if slurm.is_finished(facts.state) else None,
            partition=facts.partition,
            account=facts.account,
            qos=facts.qos,
            reservation=facts.reservation,
            node=facts.node,
            exclusive=facts.exclusive,
            sharing=facts.sharing,
            config=None,
        )

    def recall(self, job_id: str, nonce: str) -> Ending | None:
        try:
            listing = self._ask(
                *("sacct", "--allocations", "--duplicates", "--noheader", "--parsable2"),
                *(f"--jobs={job_id}", "--format=JobIDRaw,State,ExitCode,JobName"),
            )
        except OSError:
            return None  # many sites keep no accounts
        for line in listing.splitlines():
            match line.split("|", 3):
                # Ids are used again, so only the name tells our job from an older one.
                case [job, state, code, name] if (job, name) == (job_id, NAME + nonce):
                    ended = slurm.is_finished(state)
                    return Ending(state.split()[0], printable(code)) if ended else None
        return None

    def configuration(self) -> bytes:
        try:
            return slurm.stable_config(self._ask("scontrol", "show", "config")).encode()
        except EvidenceError as error:
            raise OSError(f"cannot read Slurm's configuration: {error}") from None

    def cancel(self, nonce: str) -> None:
        self._ask("scancel", "--me", f"--name={NAME}{nonce}")

    def _ask(self, program: str, *arguments: str) -> str:
        result = self._transport.run([program, *self._cluster, *arguments])
        if result.returncode:
            raise OSError(f"{program} failed: {printable(result.stderr, 300)}")
        return result.stdout
