"""Flattens a run into named facts, and finds those in which runs differ.

`heldout compare`, `heldout site diff` and the console all use this, so that they find the same
differences. Nothing here touches the disk or checks a signature.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from heldout import bounded_toml
from heldout.formats.plan import Blob, Part, Plan
from heldout.formats.record import Member
from heldout.relations import exact
from heldout.verdict.chain import Evidence

_NODE_SETTINGS = {
    "kernel",
    "code",
    "swap",
    "core_dumps",
    "processes_hidden",
    "kernel_log_hidden",
    "memory_noswap",
}

Facts = dict[str, object]  # by name. A fact that is missing is the same as one that is None


@dataclass(frozen=True)
class FlatRun:
    """All that is compared of a run, apart from its scores."""

    layers: dict[str, Facts]  # environment, input, control, evaluation, and a microVM's kernel
    site: Facts  # empty unless the run reached a node


@dataclass(frozen=True)
class Score:
    """One metric in two runs, and whether its two values lie within the tolerance."""

    name: str
    first: float | None
    second: float | None
    tolerance: float
    agrees: bool


def flatten(plan: Plan, checked: Evidence) -> FlatRun:
    """List the facts of a run, from its plan and from those of its statements that verified.

    The plan is given apart, because one that the gate refused is not among the checked statements.
    """
    observed = checked.observed
    environment: Facts = {
        "site": checked.site and checked.site.name,
        "node": checked.certificate and checked.certificate.body.node,
        "kernel": checked.prolog and checked.prolog.body.kernel,
        "CPU": observed and observed.cpu,
        "GPUs": observed and ([f"{gpu.model}, {gpu.driver}" for gpu in observed.gpus] or None),
        "runtime": observed and observed.runtime.model_copy(update={"base_image": None}),
        "base image": observed and observed.runtime.base_image,
        "relay image": checked.plan and checked.plan.body.relay.image.digest,
    }
    control: Facts = {
        **plan.ambient,
        "address randomisation": plan.address_randomisation,
        "limits": plan.limits,
        "resources": plan.resources,
        "shard": plan.shard and f"{plan.shard.number} of {plan.shard.total}",
    }
    evaluation: Facts = {
        **_container("harness", plan.harness),
        "declared metrics": plan.metrics,
        "validation": plan.validation,
        "claims": plan.claims,
    }
    for part in (*plan.services, plan.sandbox):
        evaluation |= _container(part.name, part) if part else {}
    layers = {
        "environment": environment,
        "input": _container("model", plan.model),
        "control": control,
        "evaluation": evaluation,
    }
    if machine := plan.tested.microvm:
        seen = observed and observed.microvm
        environment["host's kernel"] = environment.pop("kernel")
        environment["microVM"] = seen and seen.model_dump(include={"accelerator", "qemu", "tools"})
        environment["forked or booted"] = seen and seen.restored
        control["microVM sizes"] = machine.model_dump(exclude={"kernel"})
        layers = {"kernel": {"guest's kernel": machine.kernel.manifest}, **layers}
    return FlatRun(layers, _site(checked))


def differing(first: Sequence[Facts], second: Sequence[Facts]) -> list[str]:
    """Name the facts that have a value on one side which the other side never had.

    Each side is one run, or the repeats of one run in a sweep.
    """

    def differs(name: str) -> bool:
        a, b = ([facts.get(name) for facts in side] for side in (first, second))
        return any(value not in a or value not in b for value in a + b)

    names = dict.fromkeys(name for facts in (*first, *second) for name in facts)
    return [name for name in names if differs(name)]


def differing_by_layer(first: Sequence[FlatRun], second: Sequence[FlatRun]) -> dict[str, list[str]]:
    """Name the facts that differ in each layer. Every layer is listed, even if none does."""
    return {
        layer: differing(*([run.layers.get(layer, {}) for run in side] for side in (first, second)))
        for layer in dict.fromkeys(name for run in (*first, *second) for name in run.layers)
    }


def scores(
    first: Mapping[str, float], second: Mapping[str, float], plans: Sequence[Plan]
) -> list[Score]:
    """Pair two runs' metrics, and judge each pair by the tolerances that `plans` declare."""
    found = []
    for name in {**first, **second}:
        # The stricter one, so that a later plan cannot widen what an earlier one signed.
        tolerance = min((p.metrics[name].tolerance for p in plans if name in p.metrics), default=0)
        a, b = first.get(name), second.get(name)
        # Exactly, since in binary 0.4 - 0.3 exceeds 0.1.
        agrees = a is not None and b is not None and abs(exact(a) - exact(b)) <= exact(tolerance)
        found.append(Score(name, a, b, tolerance, agrees))
    return found


def agree(found: Sequence[Score]) -> bool:
    """Whether there are scores, and each lies within its tolerance."""
    return bool(found) and all(score.agrees for score in found)


def _container(role: str, part: Part | None) -> Facts:
    """Its label is left out, and so are manifests, which only a plan of version 2 has."""
    if part is None:
        return {}
    apart = ("name", "role", "label", "microvm")
    fields = {name: value for name, value in part if name not in apart}
    fields["image"] = _in_any_version(part.image)
    fields["inputs"] = {name: _in_any_version(blob) for name, blob in part.inputs.items()}
    return {f"{role} {name}": value for name, value in fields.items()}


def _in_any_version(blob: Blob) -> Blob:
    return blob.model_copy(update={"manifest": None})


def _site(e: Evidence) -> Facts:
    if not (e.site and e.certificate and e.prolog and e.policy):
        return {}
    found = _dotted("site", {"name": e.site.name, "kind": e.site.kind, "key": e.site.public.id})
    found["node.name"] = e.certificate.body.node
    found |= _dotted("node", e.prolog.body.model_dump(include=_NODE_SETTINGS))
    if e.observed:
        found |= _dotted("runtime", e.observed.runtime.model_dump())
    found["policy.sha256"] = e.prolog.body.policy
    found |= _dotted("policy", bounded_toml.loads(e.content[Member.POLICY].decode()))
    for line in e.content.get(Member.SCHEDULER_CONFIG, b"").decode(errors="replace").splitlines():
        name, _, value = line.partition("=")
        found[f"scheduler.{name.strip()}"] = value.strip()
    return found


def _dotted(prefix: str, table: Mapping[str, Any]) -> Facts:
    found: Facts = {}
    for name, value in table.items():
        key = f"{prefix}.{name}"
        found |= _dotted(key, value) if isinstance(value, dict) else {key: value}
    return found
