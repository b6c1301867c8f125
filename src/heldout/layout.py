"""What each container is given from node memory. The runner mounts it; the broker expects it."""

from dataclasses import dataclass

from heldout.formats.base import Role
from heldout.formats.plan import PUBLIC_INPUT, Plan

HOME = "/home/heldout"
RELAY_SOCKET = "/run/heldout/relay.sock"


@dataclass(frozen=True)
class Bind:
    source: str  # within node memory
    target: str
    writable: bool


def binds(role: Role, plan: Plan) -> list[Bind]:
    inputs = plan.parts()[role].inputs
    folders = [
        ("tmp", "/tmp", True),
        ("var-tmp", "/var/tmp", True),
        ("shm", "/dev/shm", True),
        ("home", HOME, True),
    ]
    if inputs:
        folders.append(("inputs", "/inputs", False))
    if role == "harness":
        data = f"inputs/{PUBLIC_INPUT}" if plan.public and PUBLIC_INPUT in inputs else "data"
        folders += [(data, "/data", False), ("out", "/out", True), ("run", "/run/heldout", False)]
    return [Bind(f"/{role}/{name}", target, writable) for name, target, writable in folders]


def has_gpus(role: Role, plan: Plan) -> bool:
    return role == plan.running[0] and plan.resources.gpus > 0
