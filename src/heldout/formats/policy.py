"""The site policy: the centre's own settings. The prolog signs the digest of this file."""

from typing import Annotated

from pydantic import Field

from heldout.formats.base import Count, Format, KeyId, Positive, Version, Word

Target = Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]{1,253}:[0-9]{1,5}$")]
AbsolutePath = Annotated[str, Field(pattern=r"^/")]


class Probes(Format):
    address: Target
    resolver: Target
    name: Target


class Policy(Format):
    version: Version
    site: Word
    spool: AbsolutePath
    apptainer: AbsolutePath | None = None
    users: list[str]
    runner: str
    partitions: list[Word]
    # Each of these four admits any, if it is empty.
    operators: list[KeyId] = []
    accounts: list[str] = []
    qos: list[str] = []
    reservations: list[str] = []
    memory_percent: Annotated[int, Field(ge=1, le=95)]
    max_seconds: Positive
    max_gpus: Count
    probes: Probes
