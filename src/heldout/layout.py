"""What each container is given from node memory. The runner mounts it; the broker expects it."""

from dataclasses import dataclass

from heldout.formats.base import Role
from heldout.formats.plan import Part

HOME = "/home/heldout"
RELAY_SOCKET = "/run/heldout/relay.sock"


@dataclass(frozen=True)
class Bind:
    source: str  # within node memory
    target: str
    writable: bool


def binds(role: Role, part: Part) -> list[Bind]:
    folders = [
        ("tmp", "/tmp", True),
        ("var-tmp", "/var/tmp", True),
        ("shm", "/dev/shm", True),
        ("home", HOME, True),
    ]
    if part.inputs:
        folders.append(("inputs", "/inputs", False))
    if role == "harness":
        folders += [("data", "/data", False), ("out", "/out", True), ("run", "/run/heldout", False)]
    return [Bind(f"/{role}/{name}", target, writable) for name, target, writable in folders]
