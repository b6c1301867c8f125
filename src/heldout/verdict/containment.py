"""Compares what the kernel said of a container's processes with what the plan allows."""

import re
from collections.abc import Iterator

from heldout import layout
from heldout.formats.base import ROLES, Level, Role
from heldout.formats.observed import NAMESPACES, Mount, Observed, Process
from heldout.formats.plan import Plan

_DEVICES = re.compile(r"/dev/(null|zero|full|random|urandom|tty)")
_GPU_DEVICES = re.compile(r"/dev/nvidia[\w/-]*")
_GPU_LIBRARIES = "/.singularity.d/libs"
# A target, then its source: the driver's own files, and no folder or socket under their names.
_GPU_FILES = re.compile(
    r"/\.singularity\.d/libs/[^/]+\n.*/[^/]+\.so[.\d]*|/usr/bin/(nvidia-[\w-]+)\n.*/\1"
)
_ROOT_TYPES = ("overlay", "squashfs", "fuse.squashfuse", "fuse.squashfuse_ll", "tmpfs")
# File systems that the runtime makes for one container.
_PRIVATE = {
    "/proc": "proc",
    "/dev": "tmpfs",
    "/dev/shm": "tmpfs",
    "/dev/pts": "devpts",
    "/dev/mqueue": "mqueue",
    "/etc/passwd": "tmpfs",
    "/etc/group": "tmpfs",
    "/etc/hosts": "tmpfs",
    "/etc/hostname": "tmpfs",
    "/etc/resolv.conf": "tmpfs",
}


def shared_user(observed: Observed) -> bool:
    """Whether any two of runner, model, relay and harness ran under one uid."""
    uids = [{u for p in views for u in p.uids} for views in observed.processes.values()]
    uids.append({observed.runner_uid})
    return sum(map(len, uids)) != len(set[int]().union(*uids))


def faults(role: Role, plan: Plan, observed: Observed, level: Level) -> Iterator[str]:
    processes = observed.processes.get(role)
    if not (processes and all(process.uids for process in processes)):
        yield "was not observed"
    for process in processes or ():
        if level == "centre" and (shared_user(observed) or 0 in process.uids):
            yield "does not run as a user of its own"
        yield from _namespace_faults(role, process, plan, observed)
        if not (plan.address_randomisation or role == "relay" or process.fixed_addresses):
            yield "has its addresses randomised"
        yield from _privilege_faults(process)
        yield from _mount_faults(role, process.mounts, plan, observed)


def _namespace_faults(role: Role, process: Process, plan: Plan, seen: Observed) -> Iterator[str]:
    others = [p for other in ROLES if other != role for p in seen.processes.get(other, ())]
    for kind in NAMESPACES:
        own, node = process.namespaces.get(kind), seen.runner_namespaces.get(kind)
        if own is None or node is None:
            yield f"was not observed in a {kind} namespace"
        elif kind != "net":
            if own == node or any(own == p.namespaces.get(kind) for p in others):
                yield f"has no {kind.upper()} namespace of its own"
        elif role == "harness" and plan.harness.network == "node":
            if own != node:
                yield "is not in the node's network namespace"
        else:
            inspected = [r for r, network in seen.networks.items() if network.namespace == own]
            if own == node or inspected != ["harness" if role == "harness" else "model"]:
                yield "is not in its loopback-only network namespace"


def _privilege_faults(process: Process) -> Iterator[str]:
    found = {
        "holds capabilities": process.capabilities,
        "can gain privileges": not process.no_new_privileges,
        "has no seccomp filter": not process.seccomp_filters,
        "has a terminal": process.terminal,
        "can dump core": process.core_dumps,
        "holds a descriptor from the host": process.host_descriptors,
    }
    return (fault for fault, present in found.items() if present)


def _mount_faults(role: Role, mounts: list[Mount], plan: Plan, seen: Observed) -> Iterator[str]:
    expected = [(b.source, b.target, b.writable) for b in layout.binds(role, plan)]
    given = {(m.source, m.target, m.writable) for m in mounts if m.origin == "node-memory"}
    for source, target, writable in expected:
        if (source, target, writable) not in given:
            yield f"lacks its {target} from node memory"
    if not any(mount.target == "/" for mount in mounts):
        yield "has a root that was not observed"
    gpus = layout.has_gpus(role, plan)
    for mount in mounts:
        if mount.target == "/" and mount.writable:
            yield "has a writable root"
        if mount.origin == "node-memory":
            # The simulator mounts an unpacked SIF piece by piece.
            piece = seen.runtime.name == "namespaces" and mount.source.startswith(f"/{role}/image/")
            image = (piece or mount.source == f"/{role}/image") and not mount.writable
            allowed = image or (mount.source, mount.target, mount.writable) in expected
        else:
            allowed = _allowed(mount, gpus, simulated=seen.runtime.name == "namespaces")
        if not allowed:
            yield f"has a mount that the plan lacks: {mount.origin} {mount.type} at {mount.target}"


def _allowed(mount: Mount, gpus: bool, simulated: bool) -> bool:
    if gpus and (mount.origin, mount.target) == ("private", _GPU_LIBRARIES):
        return mount.type == "tmpfs" and not mount.writable
    if gpus and _GPU_FILES.fullmatch(f"{mount.target}\n{mount.source}"):
        return not mount.writable
    if mount.origin == "host":
        if _DEVICES.fullmatch(mount.target) or (gpus and _GPU_DEVICES.fullmatch(mount.target)):
            return mount.target.removeprefix("/dev") == mount.source.removeprefix("/dev")
        return simulated and not mount.writable  # the simulator lends the host's system files
    if mount.target == "/":
        return mount.type in _ROOT_TYPES
    return _PRIVATE.get(mount.target) == mount.type or (simulated and not mount.writable)
