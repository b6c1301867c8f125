"""Which layers of a run its plan controlled, so that a replay would meet them unchanged."""

from dataclasses import dataclass

from heldout.config import pinned_env
from heldout.formats.plan import Plan
from heldout.verdict import microvm
from heldout.verdict.programs import is_builtin

_UNSET = ("", "random")  # as Python reads PYTHONHASHSEED
_SEEDS = ("PYTHONHASHSEED", "HELDOUT_SEED")


@dataclass(frozen=True)
class Layer:
    """One aspect of a run, whether its plan controlled it, and how or why not."""

    name: str
    controlled: bool
    detail: str


def of(plan: Plan) -> list[Layer]:
    """Judge a plan's environment, input, control and evaluation, and any microVM's kernel."""
    given = [plan.ambient | part.env for part in plan.containers if part.role != "relay"]
    unpinned = [n for n in pinned_env.NAMES if any(env.get(n, "") in _UNSET for env in given)]
    theirs = [p for p in plan.containers if p.role != "relay" and not is_builtin(plan, p)]
    folders = [part.name for part in theirs if part.image.kind == "folder" and not part.microvm]
    environment = [f"{name} is not pinned" for name in unpinned if name not in _SEEDS]
    environment += [f"the {role} is a folder on the host's system files" for role in folders]
    if plan.tested.microvm and plan.tested.image.kind == "folder":
        environment.append(f"the {plan.tested.name} is a folder on the site's base image")
    online = plan.harness.network == "node" or plan.harness.allow
    addresses = "random" if plan.address_randomisation else "fixed"
    checked = plan.validation.files or plan.validation.relations or plan.claims
    by = " by its snapshot" if microvm.is_fork(plan) else ""
    kernel = [_layer("kernel", f"the guest's kernel and CPU model are pinned{by}", [])]
    return [
        *(kernel if plan.tested.microvm else ()),
        _layer("environment", "images and ambient variables are pinned", environment),
        _layer(
            "input",
            "data and inputs are pinned, and nothing else could be read",
            ["the harness could fetch from the network"] if online else [],
        ),
        _layer(
            "control",
            f"commands, seed and limits are signed; memory addresses were {addresses}",
            [f"{name} is not pinned" for name in unpinned if name in _SEEDS],
        ),
        _layer(
            "evaluation",
            "checks or claims were signed before the run",
            [] if checked else ["the plan gives ranges, but no validation or claim"],
        ),
    ]


def _layer(name: str, holds: str, faults: list[str]) -> Layer:
    return Layer(name, not faults, "; ".join(faults) or holds)
