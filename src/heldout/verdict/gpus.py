"""Whether each container had the GPUs that its plan asked for, and no others."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from heldout import layout
from heldout.formats.observed import Gpu, Observed, Process
from heldout.formats.plan import Plan

_ONE_GPU = re.compile(rf"/dev/nvidia\d+|{layout.AMD_DEVICES}/renderD\d+")
_CUDA = "libcuda.so.1"


def faults(plan: Plan, observed: Observed) -> Iterator[str]:
    """Each way in which the GPUs differ from the plan, in words."""
    asked = plan.resources.gpus
    wanted = f"the plan asks for {layout.gpus_in_words(asked)}"
    listed = {gpu.device for gpu in observed.gpus}
    if plan.version > 1 and not asked == len(observed.gpus) == len(listed):
        yield f"{wanted}, and {len(listed)} were observed"
    for name, share in layout.gpu_shares(plan, observed.gpus).items():
        if share or name == plan.tested.name:  # `containment` allows the others no such device
            for process in observed.processes.get(name, ()):
                yield from _faults_of(name, process, share, plan, wanted)


def _faults_of(
    name: str, process: Process, share: Sequence[Gpu], plan: Plan, wanted: str
) -> Iterator[str]:
    mounted = {mount.target for mount in process.mounts if mount.origin == "host"}
    devices = set(filter(_ONE_GPU.fullmatch, mounted))
    # A node of version 1 named no GPU, and gave the container all that it had.
    too_few = len(devices) < plan.resources.gpus
    if too_few if plan.version == 1 else devices != {gpu.device for gpu in share}:
        yield f"{wanted}, and the {name} has {', '.join(sorted(devices)) or 'no GPU device'}"
    for vendor in {gpu.vendor for gpu in share}:
        for path in sorted(set(layout.GPU_CONTROL_DEVICES[vendor]) - mounted):
            yield f"the {name} lacks {path}, without which it cannot use a GPU"
        library = f"{layout.RULES[plan.version].gpu_libraries}/{_CUDA}"
        if vendor == "nvidia" and all(mount.target != library for mount in process.mounts):
            yield f"the {name} lacks the driver's {_CUDA}, which the node's ldconfig must list"


def in_words(plan: Plan, observed: Observed) -> str | None:
    """The GPUs' count, model and driver, or None for a run that asked for none."""
    if not plan.resources.gpus:
        return None
    if plan.version == 1:
        if any(faults(plan, observed)):
            return "fewer than the plan asked for"
        return f"at least {plan.resources.gpus}; version 1 records no model or driver"
    kinds = Counter((gpu.model, gpu.driver) for gpu in observed.gpus)
    return "; ".join(f"{n} x {model}, driver {driver}" for (model, driver), n in kinds.items())
