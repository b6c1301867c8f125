"""Slurm, through pyslurm. Its configuration and its accounts are still read with the commands.

Each call is a process of its own, `pyslurm_call.py`: libslurm exits on some errors, has no way to
act as another account, and cannot be interrupted.
"""

import json
import math
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from heldout import slurm, spool
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout.formats.record import Job
from heldout_control.scheduler.base import JobRequest, Status
from heldout_control.scheduler.slurm_cli import NAME, SlurmCommands, cpus_and_memory, ours, refusal
from heldout_control.site import SlurmSettings
from heldout_control.transport.base import Transport

_OR_COMMANDS = 'or set driver = "commands" in site.toml.'


class _Failed(OSError):
    """pyslurm ran, and reported this error."""


class Pyslurm(SlurmCommands):
    """A `Scheduler` that uses pyslurm. Making one raises InputError unless pyslurm fits Slurm."""

    def __init__(self, transport: Transport, settings: SlurmSettings) -> None:
        super().__init__(transport, settings)
        self._python = settings.pyslurm_python or sys.executable
        self._program = Path(__file__).with_name("pyslurm_call.py").read_text()
        try:
            built_for = _release(self._call("version"))
            installed = _release(self._ask("scontrol", "--version"))
        except OSError as error:
            raise InputError(
                f"cannot use pyslurm with {self._python}: {error}. Install the pyslurm for this "
                f"Slurm's release, or name a Python that has it in pyslurm_python, {_OR_COMMANDS}"
            ) from None
        if built_for != installed:
            raise InputError(
                f"this pyslurm is for Slurm {built_for}, and this host has Slurm {installed}. "
                f"Install the pyslurm for that release, {_OR_COMMANDS}"
            )

    def submit(self, request: JobRequest) -> None:
        wanted, settings = request.resources, self._settings
        cpus, mebibytes = cpus_and_memory(wanted, settings)
        chosen = dict(option.removeprefix("--").split("=", 1) for option in settings.options)
        description = {
            "name": NAME + request.nonce,
            "comment": spool.COMMENT_PREFIX + request.nonce,
            "partitions": settings.partition,
            "account": chosen.get("account"),
            "qos": chosen.get("qos"),
            "reservations": chosen.get("reservation"),
            "resource_sharing": "no",
            "nodes": 1,
            "is_requeueable": False,
            "environment": {"LC_ALL": "C"},  # an empty one would export all of ours
            "working_directory": "/",
            "time_limit": math.ceil(request.seconds / 60),
            "standard_output": str(request.output).replace("%", "%%"),
            "cpus_per_task": cpus,
            "memory_per_node": mebibytes or None,
            "memory_per_cpu": settings.mebibytes_per_cpu or None,
            "gres_per_node": {"gpu": wanted.gpus} if wanted.gpus else None,
        }
        whole_memory = 0 in (mebibytes, settings.mebibytes_per_cpu)
        try:
            self._call("submit", description, self._script(request), whole_memory)
        except _Failed as error:
            raise refusal(str(error)) from None

    def observe(self, nonces: Collection[str]) -> dict[str, Status]:
        return ours(self._call("listing"), nonces)

    def describe(self, job_id: str, nonce: str) -> Job:
        facts = self._call("describe", int(job_id))
        if facts.pop("name") != NAME + nonce:
            raise OSError(f"job {job_id} is no longer this run's")
        if not slurm.is_finished(facts["state"]):
            facts["exit_code"] = None
        sharing = facts.pop("sharing")
        return Job(
            scheduler="slurm",
            exclusive=sharing == "NO",
            sharing=f"OverSubscribe={sharing}",
            config=None,
            **facts,
        )

    def cancel(self, nonce: str) -> None:
        self._call("cancel", NAME + nonce)

    def _call(self, *call: object) -> Any:
        result = self._transport.run([self._python, "-I", "-c", self._program], json.dumps(call))
        try:
            reply = json.loads(result.stdout)
        except ValueError:
            last = result.stderr.strip().rpartition("\n")[2]
            raise OSError(f"pyslurm failed: {printable(last, 300)}") from None
        if "error" in reply:
            raise _Failed(f"pyslurm failed: {printable(reply['error'], 300)}")
        return reply["result"]


def _release(version: str) -> str:
    """pyslurm writes 24.5 where Slurm writes 24.05."""
    if not (found := re.search(r"([0-9]+)\.([0-9]+)", version)):
        raise OSError(f"there is no release in {version!r}")
    return f"{found[1]}.{int(found[2]):02}"
