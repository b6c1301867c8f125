"""The runtime seam: a sandbox is a value, and a runtime makes a running container of it."""

import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from heldout.formats import observed
from heldout.formats.plan import Blob
from heldout_node.runner.network import Network

if TYPE_CHECKING:
    from heldout_node.runner.container import Container

RUNSCRIPT = "/.singularity.d/runscript"


@dataclass(frozen=True)
class User:
    uid: int
    gid: int


@dataclass(frozen=True)
class Sandbox:
    name: str
    user: User
    folder: Path  # the container's own in node memory
    kind: str  # of the image
    binds: list[tuple[Path, str, bool]]  # source, target, writable
    env: dict[str, str]
    command: list[str]  # in place of the image's own, if not empty
    arguments: list[str]
    limits: dict[str, int]  # by the names that prlimit(1) uses
    gpus: tuple[observed.Gpu, ...] = ()
    kvm: bool = False  # whether /dev/kvm is among its binds
    memory_files: bool = False  # whether it may call memfd_create
    fixed_addresses: bool = False
    code_target: str | None = None  # where a folder image goes, on the site's base image
    shared_image: Path | None = None  # of a container that does not have one in its folder

    @property
    def image(self) -> Path:
        return self.shared_image or self.folder / "image"


class Runtime(Protocol):
    """All that the runner asks of whatever isolates its containers, in the order of a run."""

    def prepare(self, memory: Path, users: Mapping[str, User], *, base: bool) -> observed.Runtime:
        """Get ready, once, in the runner's mount namespace. `base`: an image is only a folder."""

    def load(self, image: Blob, path: Path, user: User) -> None:
        """Make the checked copy at `path` ready to start. Raises ReasonError."""

    def connect(self, path: Path, user: User, network: Network) -> socket.socket:
        """Listen, from within `network`, for a container's calls to the Unix socket at `path`."""

    def start(
        self, sandbox: Sandbox, network: Network, log_bytes: int, *, held: bool
    ) -> "Container":
        """Start a container. With `held`, its program waits for `Container.release`."""

    def observe(
        self, containers: Mapping[str, "Container"], disks: Collection[int] = ()
    ) -> dict[str, list[observed.Process]]:
        """What the kernel says of each container. `disks` are the devices of a sandbox's own."""

    def stop(self) -> None:
        """Return once nothing that was started is left. Raises ReasonError."""

    def collect(self, folder: Path) -> Path:
        """Where the /out of the stopped container with this folder can be read."""
