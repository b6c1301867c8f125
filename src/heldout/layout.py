"""The containers that a plan asks for. The runner builds them; broker and verifier expect them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from heldout.formats.base import ROLES
from heldout.formats.plan import PUBLIC_INPUT, AnyPart, Harness, Part, Plan, Relay, Sandbox
from heldout.formats.sandbox import Folder, SandboxRules
from heldout.formats.v1 import sandbox as v1

T = TypeVar("T")

HOME = "/home/heldout"
RELAY_SOCKET = "/run/heldout/relay.sock"
SANDBOX_SOCKET = "/run/heldout/sandbox.sock"
COMMANDS = Folder("run", "/run/heldout", writable=False)  # where a sandbox finds its next command
SYS = Folder("sys", "/sys", writable=False)
HOSTS = Folder("hosts", "/etc/hosts", writable=False)
MACHINE = Folder("machine", "/machine", writable=False)  # a microVM's image, kernel and order
KVM = "/dev/kvm"
AMD_DEVICES = "/dev/amd"  # in a container, where /dev/dri is a link to it
# By vendor, the device files that all of its GPUs need.
GPU_CONTROL_DEVICES = {"nvidia": ("/dev/nvidiactl", "/dev/nvidia-uvm"), "amd": ("/dev/kfd",)}

# By the plan's version. A change to a released version's rules would fail its bundles.
RULES: dict[int, SandboxRules] = {
    1: v1.RULES,
    2: replace(
        v1.RULES,
        folders=(*v1.RULES.folders, SYS),
        files=(HOSTS,),
        code_target="/app",
        root_types=(*v1.RULES.root_types, "fuse.fuse-overlayfs"),
        underlay_types=("squashfs", "fuse.squashfuse", "fuse.squashfuse_ll"),
        gpu_devices=rf"/dev/(nvidia(\d+|ctl|-uvm|-uvm-tools)|kfd)|{AMD_DEVICES}/renderD\d+",
        gpu_programs=r"nvidia-[\w-]+|rocm-smi|rocminfo",
        gpu_files=r"/usr/share/((glvnd|vulkan|egl)/[\w.]+/[\w.-]*nvidia[\w.-]*\.json"
        r"|nvidia/nvoptix\.bin)",
        memory_files=True,
    ),
}


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    writable: bool
    origin: str = "node-memory"  # or `sandbox-disk`, within which `source` then lies


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    part: Part
    user: int  # which of the runner's subordinate uids it has, from 0; sandboxes have the next too
    network: str | None  # the name of its loopback-only namespace, or None for the node's
    binds: tuple[Bind, ...]
    code: Bind | None  # for a folder image under Apptainer, whose root is the site's base image
    gpus: int
    fixed_addresses: bool


def containers(plan: Plan) -> dict[str, ContainerSpec]:
    """Each of a plan's containers by name, with its network, mounts, user and devices."""
    return {part.name: _container(part, plan, RULES[plan.version]) for part in plan.containers}


def closed_networks(plan: Plan) -> list[str]:
    """The names of the loopback-only namespaces that a plan needs."""
    return list(dict.fromkeys(c.network for c in containers(plan).values() if c.network))


def uids_needed(plan: Plan) -> int:
    """How many subordinate uids give each container that stands at one time its own."""
    more = plan.sandbox.limits.at_once - 1 if plan.sandbox else 0
    return max(len(ROLES), len(plan.containers) + more)


def gpu_shares(plan: Plan, gpus: Sequence[T]) -> dict[str, Sequence[T]]:
    """Each container's GPUs. They take the run's in the plan's order."""
    shares, start = {}, 0
    for name, spec in containers(plan).items():
        shares[name] = gpus[start : start + spec.gpus]
        start += spec.gpus
    return shares


def gpus_in_words(count: int) -> str:
    return f"{count} GPU" if count == 1 else f"{count} GPUs"


def _container(part: AnyPart, plan: Plan, rules: SandboxRules) -> ContainerSpec:
    code = None
    # The image of a microVM's container is the folder of the site's tools.
    if (part.image.kind == "folder" or part.microvm) and rules.code_target:
        code = Bind(f"/{part.name}/image", rules.code_target, writable=False)
    gpus = {service.name: service.gpus for service in plan.services}
    gpus[plan.tested.name] = plan.resources.gpus - sum(gpus.values())
    return ContainerSpec(
        part=part,
        user=ROLES.index(part.name) if part.name in ROLES else plan.containers.index(part),
        network=_network(part, plan),
        binds=tuple(_bind(part, folder) for folder in _folders(part, plan, rules)),
        code=code,
        gpus=gpus.get(part.name, 0),
        fixed_addresses=not (plan.address_randomisation or isinstance(part, Relay)),
    )


def _network(part: AnyPart, plan: Plan) -> str | None:
    if isinstance(part, Relay):  # it stands beside what it serves, as its probe does
        return next((s.name for s in plan.services if s.relay == part.name), plan.tested.name)
    if isinstance(part, Harness) and part.network == "node":
        return None
    return part.name


def _folders(part: AnyPart, plan: Plan, rules: SandboxRules) -> list[Folder]:
    folders = [*rules.folders, *rules.files]
    if part.inputs or part.sealed:
        folders.append(rules.inputs)
    if isinstance(part, Harness):
        data = rules.data
        if plan.public and PUBLIC_INPUT in part.inputs:
            data = replace(data, name=f"{rules.inputs.name}/{PUBLIC_INPUT}")
        folders += [data, *rules.harness_folders]
    if isinstance(part, Sandbox):
        folders.append(COMMANDS)
    if part.microvm:
        folders.append(MACHINE)
    return folders


def _bind(part: AnyPart, folder: Folder) -> Bind:
    if isinstance(part, Sandbox) and (folder.writable or folder is COMMANDS):
        return Bind(f"/{folder.name}", folder.target, folder.writable, "sandbox-disk")
    return Bind(f"/{part.name}/{folder.name}", folder.target, folder.writable)
