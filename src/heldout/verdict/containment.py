"""Compares what the kernel said of a container's processes with what the plan allows."""

import re
from collections.abc import Iterator
from operator import attrgetter

from heldout import layout
from heldout.formats.base import Level
from heldout.formats.observed import NAMESPACES, Mount, Observed, Process
from heldout.formats.plan import Plan
from heldout.formats.sandbox import SandboxRules
from heldout.layout import ContainerSpec
from heldout.verdict import microvm

_LIBRARY_SOURCE = re.compile(r".*/[^/]+\.so[.\d]*")
_as_bind = attrgetter("source", "target", "writable", "origin")  # of a `Mount` or a `Bind`


def shared_user(observed: Observed) -> bool:
    """Whether any two of the runner and the containers ran under one uid."""
    uids = [{u for p in views for u in p.uids} for views in observed.processes.values()]
    uids.append({observed.runner_uid})
    return sum(map(len, uids)) != len(set[int]().union(*uids))


def faults(spec: ContainerSpec, plan: Plan, observed: Observed, level: Level) -> Iterator[str]:
    """Each way in which this container of the plan was seen to differ from it, in words."""
    name = spec.part.name
    processes = observed.processes.get(name)
    if not (processes and all(process.uids for process in processes)):
        yield "was not observed"
    if name == plan.tested.name:
        yield from microvm.faults(plan, observed)
    for process in processes or ():
        if level == "centre" and (shared_user(observed) or 0 in process.uids):
            yield "does not run as a user of its own"
        yield from _namespace_faults(spec, process, observed)
        if spec.fixed_addresses and not process.fixed_addresses:
            yield "has its addresses randomised"
        if observed.cgroups and process.cgroup != observed.cgroups.job:
            yield "has left the job's cgroup"
        yield from _privilege_faults(process)
        yield from _mount_faults(spec, process.mounts, layout.RULES[plan.version], observed)


def _namespace_faults(spec: ContainerSpec, process: Process, seen: Observed) -> Iterator[str]:
    others = [p for name, views in seen.processes.items() if name != spec.part.name for p in views]
    for kind in NAMESPACES:
        own, node = process.namespaces.get(kind), seen.runner_namespaces.get(kind)
        if own is None or node is None:
            yield f"was not observed in a {kind} namespace"
        elif kind != "net":
            if own == node or any(own == p.namespaces.get(kind) for p in others):
                yield f"has no {kind.upper()} namespace of its own"
        elif spec.network is None:
            if own != node:
                yield "is not in the node's network namespace"
        else:
            inspected = [n for n, network in seen.networks.items() if network.namespace == own]
            if own == node or inspected != [spec.network]:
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


def _mount_faults(
    spec: ContainerSpec, mounts: list[Mount], rules: SandboxRules, seen: Observed
) -> Iterator[str]:
    simulated, image = seen.runtime.name == "namespaces", f"/{spec.part.name}/image"
    expected = list(spec.binds)
    if spec.code and not simulated:
        expected.append(spec.code)
        if seen.runtime.base_image is None:
            yield "runs on a base image that was not observed"
    given, planned = set(map(_as_bind, mounts)), set(map(_as_bind, expected))
    for bind in expected:
        if _as_bind(bind) not in given:
            yield f"lacks its {bind.target} from {bind.origin.replace('-', ' ')}"
    if not any(mount.target == "/" for mount in mounts):
        yield "has a root that was not observed"
    for mount in mounts:
        if mount.target == "/" and mount.writable:
            yield "has a writable root"
        if mount.origin == "node-memory":
            # The simulator mounts an unpacked SIF piece by piece.
            piece = simulated and mount.source.startswith(f"{image}/")
            of_image = (piece or mount.source == image) and not mount.writable
            allowed = of_image or _as_bind(mount) in planned
        elif mount.origin == "sandbox-disk":
            allowed = _as_bind(mount) in planned
        elif spec.part.microvm and (mount.origin, mount.target) == ("host", layout.KVM):
            allowed = mount.source.removeprefix("/dev") == "/kvm"
        else:
            allowed = _allowed(mount, rules, spec.gpus > 0, simulated)
        if not allowed:
            yield f"has a mount that the plan lacks: {mount.origin} {mount.type} at {mount.target}"


def _allowed(mount: Mount, rules: SandboxRules, gpus: bool, simulated: bool) -> bool:
    if gpus and (mount.origin, mount.target) == ("private", rules.gpu_libraries):
        return mount.type == "tmpfs" and not mount.writable
    if gpus and _is_driver_file(mount, rules):
        return not mount.writable
    if mount.origin == "host":
        devices = [rules.devices, rules.gpu_devices] if gpus else [rules.devices]
        if any(re.fullmatch(pattern, mount.target) for pattern in devices):
            on_node = mount.target.replace(layout.AMD_DEVICES, "/dev/dri")
            return on_node.removeprefix("/dev") == mount.source.removeprefix("/dev")
        return simulated and not mount.writable  # the simulator lends the host's system files
    if mount.target == "/":
        return mount.type in rules.root_types
    if mount.type in rules.underlay_types and mount.source == mount.target:
        return not mount.writable
    private = rules.private_mounts.get(mount.target) == mount.type
    return private or (simulated and not mount.writable)


def _is_driver_file(mount: Mount, rules: SandboxRules) -> bool:
    """Whether it is one of the driver's own files, and no folder or socket under such a name."""
    folder, _, name = mount.target.rpartition("/")
    if folder == rules.gpu_libraries and name:
        return bool(_LIBRARY_SOURCE.fullmatch(mount.source))
    program = folder == "/usr/bin" and re.fullmatch(rules.gpu_programs, name)
    other = rules.gpu_files and re.fullmatch(rules.gpu_files, mount.target)
    return bool(program or other) and mount.source.endswith(f"/{name}")
