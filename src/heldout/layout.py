"""The containers that a plan asks for. The runner builds them; broker and verifier expect them."""

from dataclasses import dataclass, replace

from heldout.formats.base import ROLES
from heldout.formats.plan import PUBLIC_INPUT, Harness, Model, Part, Plan, Relay
from heldout.formats.sandbox import Folder, SandboxRules
from heldout.formats.v1 import sandbox as v1

HOME = "/home/heldout"
RELAY_SOCKET = "/run/heldout/relay.sock"
SYS = Folder("sys", "/sys", writable=False)
HOSTS = Folder("hosts", "/etc/hosts", writable=False)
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
    source: str  # within node memory
    target: str
    writable: bool


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    part: Part
    user: int  # which of the runner's subordinate uids it has, from 0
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


def gpus_in_words(count: int) -> str:
    return f"{count} GPU" if count == 1 else f"{count} GPUs"


def _container(part: Model | Relay | Harness, plan: Plan, rules: SandboxRules) -> ContainerSpec:
    folders = [*rules.folders, *rules.files]
    if part.inputs or part.sealed:
        folders.append(rules.inputs)
    # The relay and the probe stand in the namespace of the container under test.
    network: str | None = plan.tested.name
    if isinstance(part, Harness):
        data = rules.data
        if plan.public and PUBLIC_INPUT in part.inputs:
            data = replace(data, name=f"{rules.inputs.name}/{PUBLIC_INPUT}")
        folders += [data, *rules.harness_folders]
        network = part.name if part.network == "none" else None
    code = None
    if part.image.kind == "folder" and rules.code_target:
        code = Bind(f"/{part.name}/image", rules.code_target, writable=False)
    return ContainerSpec(
        part=part,
        user=ROLES.index(part.role),
        network=network,
        binds=tuple(Bind(f"/{part.name}/{f.name}", f.target, f.writable) for f in folders),
        code=code,
        gpus=plan.resources.gpus if part.name == plan.tested.name else 0,
        fixed_addresses=not (plan.address_randomisation or isinstance(part, Relay)),
    )
