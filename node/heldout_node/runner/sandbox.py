"""The runtime seam: a sandbox is a value, and a runtime turns it into a command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from heldout.formats import observed
from heldout.formats.base import Role
from heldout.formats.plan import Blob


@dataclass(frozen=True)
class User:
    uid: int
    gid: int


@dataclass(frozen=True)
class Sandbox:
    role: Role
    user: User
    folder: Path  # the role's own in node memory; the image is `folder / "image"`
    kind: str  # of the image
    binds: list[tuple[Path, str, bool]]  # source, target, writable
    env: dict[str, str]
    command: list[str]  # in place of the image's own, if not empty
    arguments: list[str]
    limits: dict[str, int]  # by the names that prlimit(1) uses
    node_network: bool
    gpus: bool
    fixed_addresses: bool = False


class Runtime(Protocol):
    def prepare(self, memory: Path, users: dict[Role, User]) -> observed.Runtime:
        """Called once, in the runner's own mount namespace."""

    def load(self, image: Blob, path: Path, user: User) -> None:
        """Make the checked copy at `path` ready to start. Raises ReasonError."""

    def command(self, sandbox: Sandbox, init: list[str]) -> tuple[list[str], dict[str, str]]:
        """The command and environment that run `init`, followed by the program, as PID 1."""
