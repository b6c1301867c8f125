"""The settings of a plan that shape its score, beyond what it pins by digest, in words."""

from heldout.formats.base import Format, printable
from heldout.formats.plan import Plan
from heldout.verdict.plan_rules import BUILTIN_SETTINGS

_LONGEST = 1 << 20  # no plan is larger, so nothing is cut


def of(plan: Plan) -> dict[str, str]:
    """Each setting by its name in a verdict. The text is safe to print."""
    found = {}
    for model in plan.served:
        found[f"{model.name} routes"] = ", ".join(model.routes)
        found[f"{model.name} start"] = (
            f"port {model.port}, within {model.startup_seconds} s, "
            f"asked for {', '.join(model.ready or ()) or 'no path'} until ready"
        )
    found |= {
        f"{service.name} GPUs": str(service.gpus) for service in plan.services if service.gpus
    }
    if machine := plan.tested.microvm:
        sizes = (f"{name} {value}" for name, value in machine if name != "kernel")
        found[f"{plan.tested.name} microVM"] = ", ".join(sizes)
    if plan.sandbox:
        found["sandbox limits"] = _listed(plan.sandbox.limits)
    if BUILTIN_SETTINGS in plan.harness.env:
        found[f"harness variable {BUILTIN_SETTINGS}"] = plan.harness.env[BUILTIN_SETTINGS]
    found["metric ranges"] = "; ".join(
        f"{name} from {m.min:.15g} to {m.max:.15g}, {m.decimals} decimals"
        for name, m in plan.metrics.items()
    )
    if checked := [*plan.validation.relations, *plan.validation.files]:
        found["validated"] = "; ".join(checked)
    found["seed"] = plan.ambient.get("HELDOUT_SEED", "none")
    found["limits"] = _listed(plan.limits)
    found["resources"] = _listed(plan.resources)
    return {name: printable(text, _LONGEST) for name, text in found.items()}


def _listed(table: Format) -> str:
    return ", ".join(f"{name} {value}" for name, value in table if value is not None)
