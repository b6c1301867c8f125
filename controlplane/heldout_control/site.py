"""The site file: how this home reaches the place where its jobs run."""

from collections.abc import Callable

from pydantic import Field

from heldout.formats.base import Count, Format, Positive, SiteKind, Version, Word
from heldout.formats.trust import Trust

CurrentTrust = Callable[[], Trust]  # the trust file changes while a service runs


class SlurmSettings(Format):
    partition: Word
    submit_as: str | None = None  # for a courier that runs as root, as in the lab
    options: list[str] = []  # more arguments for sbatch, such as --account
    whole_memory: bool = True  # --mem=0 where a plan names no memory; some sites reject --mem
    poll_seconds: float = Field(default=15, gt=0)  # between two questions to the controller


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
    slurm: SlurmSettings | None = None
