"""The containers that a plan asks for. The runner builds them; broker and verifier expect them."""

from dataclasses import dataclass, replace

from heldout.formats.base import ROLES
from heldout.formats.plan import PUBLIC_INPUT, Harness, Model, Part, Plan, Relay
from heldout.formats.sandbox import SandboxRules
from heldout.formats.v1 import sandbox as v1

HOME = "/home/heldout"
RELAY_SOCKET = "/run/heldout/relay.sock"

# By the plan's version. A change to a released version's rules would fail its bundles.
RULES: dict[int, SandboxRules] = {
    1: v1.RULES,
    2: replace(v1.RULES, code_target="/app"),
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


def _container(part: Model | Relay | Harness, plan: Plan, rules: SandboxRules) -> ContainerSpec:
    folders = list(rules.folders)
    if part.inputs:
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
