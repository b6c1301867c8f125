"""The centre's site file. Its values reach shell, sudoers and slurm.conf, so each has a pattern."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError, ValidationInfo, field_validator

from heldout import shipped
from heldout.config import config_files
from heldout.errors import InputError
from heldout.formats.base import Format, Word
from heldout.formats.policy import Policy
from heldout_node.node_policy import Command, Tcti
from heldout_node.tpm_tools import DEFAULT_TCTI

_WHAT = "site file"
_LOCATED = (
    16 << 10
)  # characters within which a mistake gets its line, since each line costs a parse
_DEFAULTED = ("apptainer", "partitions", "runner", "memory_percent", "max_seconds", "max_gpus")


def _like(pattern: str, wording: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"should be {wording}")
        return text

    return AfterValidator(check)


_PART = r"/(?!\.\.?(/|$))[\w.+@-]"
_HOSTS = r"\w([\w.-]|\[\d{1,20}(-\d{1,20})?(,\d{1,20}(-\d{1,20})?)*\])*"
GROUP_NAME = r"(?!(?i:all)$)\w[\w.@-]{0,63}"  # to Slurm, ALL is everybody
_PLAIN = "an absolute path of letters, digits and . _ + @ -"
# A model gets the runner's GPU groups, and these lead to root or to the node's secrets.
_POWERFUL = ("root", "adm", "admin", "disk", "docker", "kmem", "lxd", "shadow", "sudo", "wheel")
_NOT_OURS = "outside the folders that uninstalling removes"
Account = Annotated[
    str, _like(r"(?!root$)[a-z_][a-z0-9_.-]{0,31}", "a Unix user's name in lower case, not root")
]
Place = Annotated[str, _like(rf"({_PART}+)+/?", _PLAIN)]
Script = Annotated[
    str,
    _like(
        rf"(?!/usr/local/lib/heldout/)({_PART}+)*/[\w.+@*-]*[\w*]",
        f"the site's own script: {_PLAIN}, with * in its last part at most",
    ),
]
Group = Annotated[str, _like(GROUP_NAME, "a Unix group's name")]
GpuGroup = Annotated[
    Group,
    _like(rf"(?!({'|'.join(_POWERFUL)})$).*", "a group that owns only devices, such as video"),
]
Partition = Annotated[Word, _like(r"(?i)(?!default$).*", "a name other than Slurm's DEFAULT")]


class Slurm(Format):
    nodes: Annotated[str, _like(rf"{_HOSTS}(,{_HOSTS})*", "a host list, such as gpu[01-04],big1")]
    groups: list[Group] = []  # that may use the partition; by default, one for each user
    prologs: list[Script] = []  # the site's own, in the order in which they run
    epilogs: list[Script] = []
    listed: bool = False  # this Slurm takes several Prolog and Epilog lines
    idle_seconds: Annotated[int, Field(ge=600)] = 14 * 86400


class Node(Format):
    runner_id: Annotated[int, Field(ge=100, lt=2**31)]
    first_subordinate_id: Annotated[int, Field(ge=100_000, le=2**32 - 2**17)] = 1_900_000_000
    hide_processes: bool = True
    diskless: bool = False
    overwrite_free_memory: bool = False
    gpu_reset: Command = []
    gpu_groups: list[GpuGroup] = []  # that the runner's account joins, for devices of mode 0660
    microvm_tools: Place | None = None
    microvm_kvm: bool | None = None
    microvm_emulation: bool | None = None
    tpm: bool = False
    tcti: Tcti = DEFAULT_TCTI
    tpm_group: GpuGroup = "tss"  # that owns the TPM's device, and that the runner's account joins

    @field_validator("gpu_reset")
    @classmethod
    def _plain_program(cls, command: list[str]) -> list[str]:
        if command and not re.fullmatch(rf"({_PART}+)+", command[0], re.ASCII):
            raise ValueError(f"should start with {_PLAIN}, and give each argument as an item")
        return command

    @field_validator("runner_id")
    @classmethod
    def _not_shared(cls, number: int) -> int:
        if number in (65534, 65535):
            raise ValueError("should not be the number of `nobody`")
        return number


class Centre(Policy):
    """The policy's keys, the network switches, and two tables that only installation needs."""

    spool: Annotated[Place, _like(r"(?!/(run|etc|usr/local/lib)/heldout(/|$)).*", _NOT_OURS)]
    apptainer: Place
    users: Annotated[list[Account], Field(min_length=1)]
    runner: Account
    partitions: Annotated[list[Partition], Field(min_length=1)]
    node_network: bool | None = None
    allow_lists: bool | None = None
    slurm: Slurm
    node: Node

    @field_validator("runner")
    @classmethod
    def _apart(cls, runner: str, info: ValidationInfo) -> str:
        if runner in info.data.get("users", []):
            raise ValueError("should not be one of `users`, who could then read the data")
        return runner


def load(path: Path) -> Centre:
    template = tomllib.loads((shipped.SLURM_CONF / "policy.toml").read_text())
    fields = {name: template[name] for name in (*_DEFAULTED, "probes")}
    fields |= config_files.read_toml(path, _WHAT)
    try:
        return config_files.validate(Centre, fields, f"the {_WHAT} {path}")
    except InputError as error:
        cause = error.__context__
        assert isinstance(cause, ValidationError)
        head, *problems = str(error).split("\n  ")
        if not problems:  # too many to list
            raise
        starts = _starts(config_files.read_text(path, _WHAT))
        for problem, found in zip(problems, cause.errors(), strict=False):
            keys = found["loc"]
            line = next(starts[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in starts)
            head += f"\n  line {line}: {problem}"
        raise InputError(head) from None


def _starts(text: str) -> dict[tuple[str | int, ...], int]:
    """The line where each key starts: the one after the longest valid beginning without it."""
    starts: dict[tuple[str | int, ...], int] = {(): 1}
    lines, whole = re.split(r"\r\n|\r|\n", text[:_LOCATED])[:1000], 0

    def note(table: dict[str, Any], above: tuple[str, ...]) -> None:
        for key, value in table.items():
            starts.setdefault((*above, key), whole + 1)
            if isinstance(value, dict):
                note(value, (*above, key))

    for count in range(1, len(lines) + 1):
        with suppress(tomllib.TOMLDecodeError):
            note(tomllib.loads("\n".join(lines[:count])), ())
            whole = count
    return starts
