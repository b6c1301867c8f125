"""What the runtimes share whose containers are processes on the node's own kernel."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path

from heldout.formats import observed
from heldout_node.runner.container import Container, init_command
from heldout_node.runner.network import Network
from heldout_node.runner.observe import Observer
from heldout_node.runner.processes import end_all
from heldout_node.runner.sandbox import Sandbox, User


class ProcessRuntime(ABC):
    """The part of a `Runtime` that does not depend on the program that makes the namespaces."""

    _memory: Path  # set by `prepare`

    @abstractmethod
    def command(self, sandbox: Sandbox, init: list[str]) -> tuple[list[str], dict[str, str]]:
        """The command and environment that run `init`, followed by the program, as PID 1."""

    def connect(self, path: Path, user: User, network: Network) -> socket.socket:
        listener = network.call(lambda: socket.socket(socket.AF_UNIX))
        folder = os.open(path.parent, os.O_PATH)
        listener.bind(f"/proc/self/fd/{folder}/{path.name}")  # the whole path may not fit
        os.chown(path.name, user.uid, user.gid, dir_fd=folder)
        os.close(folder)
        listener.listen(4096)
        return listener

    def start(self, sandbox: Sandbox, network: Network, log_bytes: int, *, held: bool) -> Container:
        command, env = self.command(sandbox, init_command(held=held))
        return Container(command, env, sandbox, network, log_bytes, held=held)

    def observe(
        self, containers: Mapping[str, Container], disks: Collection[int] = ()
    ) -> dict[str, list[observed.Process]]:
        observer = Observer(self._memory, disks)
        return {name: observer.container(c.process.pid) for name, c in containers.items()}

    def stop(self) -> None:
        end_all()

    def collect(self, folder: Path) -> Path:
        return folder / "out"
