"""What no plan may ask for, whoever signed it. Gate, broker and verifier all apply these rules.

An evaluator can sign any plan by hand, so a rule that only the plan file's parser kept would let
other code run behind the images that the plan pins.
"""

from collections.abc import Iterator

from heldout import shards
from heldout.config import pinned_env
from heldout.formats.plan import Plan
from heldout.verdict import microvm

BUILTIN_SETTINGS = "HELDOUT_BUILTIN"  # the one reserved variable that a plan gives its harness


def is_reserved(variable: str) -> bool:
    """Whether the runner alone may set this variable of a container."""
    return variable == "HOME" or variable.startswith("HELDOUT_")


def faults(plan: Plan) -> Iterator[str]:
    """Each rule that the plan breaks, in words."""
    for field in ("command", "workdir", "env", "inputs"):
        if getattr(plan.relay, field):
            yield f"no plan may set the relay's {field}"
    yield from microvm.plan_faults(plan)
    if plan.shard:
        yield from shards.plan_faults(plan)
    if plan.sandbox and plan.sandbox.command:
        yield "no plan may set the sandbox's command"
    for name, value in plan.ambient.items():
        if name not in pinned_env.NAMES:
            yield f"no plan may set ambient.{name}, which is not a pinned variable"
        elif not value.isprintable():
            yield f"no plan may put a control character in ambient.{name}"
    if BUILTIN_SETTINGS in plan.harness.env and any(m.pattern for m in plan.metrics.values()):
        yield "no plan may read a metric of the built-in harness from its log"
    for role, part in plan.parts().items():
        for name in part.env:
            if is_reserved(name) and (role, name) != ("harness", BUILTIN_SETTINGS):
                yield f"no plan may set {name} for the {role}"
        for name, blob in part.inputs.items():
            # The node would not unpack it, so the pinned digest would hide missing weights.
            if blob.kind != "folder":
                yield f"no plan may give the {role}'s input {name} as an image"
