"""Turns a plan's container into what a runtime starts, and waits until it is in place."""

import resource
from collections.abc import Sequence
from pathlib import Path

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.plan import SANDBOX, Plan, Relay
from heldout.layout import ContainerSpec
from heldout_node.runner import cgroups, gpus
from heldout_node.runner.container import Container
from heldout_node.runner.memory import Memory
from heldout_node.runner.sandbox import Sandbox
from heldout_node.runner.watchdog import Watch

OWN_SECONDS = 60  # for a container of ours to start or to answer
_SLURM_ROUNDING = 1 << 20  # it takes a job's memory in whole MiB


def describe(
    spec: ContainerSpec,
    plan: Plan,
    memory: Memory,
    env: dict[str, str],
    arguments: Sequence[str] = (),
    given: Sequence[gpus.Found] = (),
) -> Sandbox:
    """`env` is what the runner adds to the plan's variables, and `given` are its GPUs."""
    part, limits, ours = spec.part, plan.limits, isinstance(spec.part, Relay)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    env = env | gpus.variables(given)
    if part.workdir:
        env["HELDOUT_WORKDIR"] = part.workdir
    binds: list[tuple[Path, str, bool]] = [
        (memory.at(b.source), b.target, b.writable) for b in spec.binds if b.origin == "node-memory"
    ]
    return Sandbox(
        name=part.name,
        user=memory.user(spec),
        folder=memory.path / part.name,
        kind=part.image.kind,
        binds=binds,
        env={"PYTHONUNBUFFERED": "1", **({} if ours else plan.ambient), **part.env, **env},
        command=part.command,
        arguments=list(arguments),
        limits={
            "core": 0,
            "msgqueue": 0,
            "nproc": 1024 if ours else limits.processes,
            "nofile": min(most_files, 1024 if ours else limits.open_files),
        },
        gpus=tuple(found.gpu for found in given),
        memory_files=not ours and part.name != SANDBOX and _counts_memory_files(plan),
        fixed_addresses=spec.fixed_addresses,
        code_target=spec.code.target if spec.code else None,
    )


def _counts_memory_files(plan: Plan) -> bool:
    """Whether memfd_create's files could not take the run past its limit on memory.

    The runner sees them in what the node has left, but only a cgroup can charge them to the job.
    """
    if not layout.RULES[plan.version].memory_files:
        return False
    asked, enforced = plan.resources.memory, cgroups.memory_limit()
    return asked is None or (enforced is not None and enforced <= asked + _SLURM_ROUNDING)


def wait_in_place(name: str, container: Container, watch: Watch) -> None:
    """Return once the container's PID 1 has spoken. Raises ReasonError."""
    late = (
        f"the {name}'s image was not mounted and started within {OWN_SECONDS} seconds. "
        "Ask the centre whether FUSE mounts hang on this node"
    )
    if not watch.until(container.message, OWN_SECONDS, "image-unusable", late):
        raise broken(container, "image-unusable", f"the {name}'s: ")


def broken(container: Container, code: str, prefix: str = "") -> ReasonError:
    """The error for a container that has ended, with the end of its log."""
    return ReasonError(code, prefix + container.log.whole()[-500:].decode(errors="replace"))
