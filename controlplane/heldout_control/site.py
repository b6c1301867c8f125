"""The site file: how this home reaches the place where its jobs run."""

import math
import re
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from heldout.crypto.keys import PrivateKey
from heldout.formats.base import PLAN_VERSIONS, Count, Format, Positive, SiteKind, Version, Word
from heldout.formats.trust import Trust

CurrentTrust = Callable[[], Trust]  # the trust file changes while a service runs
CurrentKey = Callable[[], PrivateKey]  # and so may a signing key
SSH_HOST = r"^([A-Za-z0-9_][A-Za-z0-9_.@-]{0,200}@)?[A-Za-z0-9_][A-Za-z0-9_.:-]{0,253}$"
# The first release refuses a site that has these keys. Only the gate needs them.
GATE_KEYS = frozenset({"plan_versions", "node_network", "allow_lists"})
_PER_CPU = re.compile(r"--mem-per-cpu[= ]([0-9]{1,15})([KMGTkmgt]?)[Bb]?(?!\S)")
_KIBIBYTES = {"K": 1, "": 2**10, "M": 2**10, "G": 2**20, "T": 2**30}
_PYSLURM_OPTION = re.compile(r"--(account|qos|reservation)=\S+|--mem-per-cpu=[0-9]{1,15}[KMGT]?")


class SlurmSettings(Format):
    partition: Word
    cluster: Word | None = None  # for --clusters, if not the login node's own
    driver: Literal["commands", "pyslurm"] = "commands"
    pyslurm_python: str | None = None  # a Python that has pyslurm, if not ours
    ssh: str | None = Field(default=None, pattern=SSH_HOST)  # the login node, if not this host
    submit_as: str | None = None  # for a courier that runs as root, as in the lab
    job_script: str = "/usr/local/lib/heldout/bin/job"  # on the compute nodes
    options: list[str] = []  # more arguments for sbatch, such as --account
    whole_memory: bool = True  # --mem=0 where a plan names no memory; some sites reject --mem
    poll_seconds: float = Field(default=15, gt=0)  # between two questions to the controller

    @property
    def mebibytes_per_cpu(self) -> int | None:
        """What --mem-per-cpu in `options` asks for, if it is there. With 0, Slurm gives all."""
        if not (given := _PER_CPU.findall(" ".join(self.options))):
            return None
        number, unit = given[-1]
        return math.ceil(int(number) * _KIBIBYTES[unit.upper()] / 2**10)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(re.match(r"-M|--clusters?(=|$)", option) for option in self.options):
            raise ValueError(
                "name the cluster in `cluster`, not in options: every command needs it"
            )
        if self.driver == "pyslurm":
            if self.ssh or self.cluster:
                raise ValueError(
                    "pyslurm reaches only the Slurm of the host that it runs on. Remove ssh and "
                    'cluster and run the courier there, or set driver = "commands"'
                )
            if odd := [option for option in self.options if not _PYSLURM_OPTION.fullmatch(option)]:
                raise ValueError(
                    f"pyslurm cannot pass on {odd[0]}, only --account=, --qos=, --reservation= "
                    'and --mem-per-cpu=. Remove it, or set driver = "commands"'
                )
        return self


class Site(Format):
    """Relative paths start at the home."""

    version: Version
    name: Word
    kind: SiteKind
    spool: str
    policy: str
    node_memory: Positive | None = None  # bytes; this host's if not given
    queue_seconds: Positive = 14 * 86400
    receipt_seconds: Count = 90  # a network file system may show a new file late
    submit_seconds: Positive = 120  # for a claimed run's job to show, while the scheduler answers
    max_jobs: Positive = 16  # of ours in the scheduler at once
    plan_versions: list[Positive] | None = Field(default=None, min_length=1, max_length=100)
    # Copies of the centre's switches, so that no job is queued that its node would refuse.
    node_network: bool | None = None
    allow_lists: bool | None = None
    slurm: SlurmSettings | None = None

    @property
    def nodes_read(self) -> list[int]:
        """The versions of a plan that the nodes read. The simulator's are this release itself."""
        return self.plan_versions or ([1] if self.slurm else list(PLAN_VERSIONS))

    def for_first_release(self) -> dict[str, Any]:
        """Return the site as JSON, without what a client of the first release would refuse."""
        fields = self.model_dump(mode="json", exclude=set(GATE_KEYS))
        if self.slurm and self.slurm.driver == "pyslurm":
            options = [option for option in self.slurm.options if not _PER_CPU.match(option)]
            fields["slurm"]["options"] = options
        return fields

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.slurm and self.slurm.ssh:
            if not self.spool.startswith("/"):
                raise ValueError("with ssh, spool must be an absolute path at the centre")
            if self.slurm.submit_as:
                raise ValueError("with ssh, name the account as USER@HOST, not in submit_as")
        return self
