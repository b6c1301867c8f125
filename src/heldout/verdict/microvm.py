"""Judges what the runner saw of a microVM, and says what a reader must know of it."""

from collections.abc import Iterator

from heldout.formats.observed import MicroVm, Observed
from heldout.formats.plan import Plan

# Two disks and a serial port: nothing that is a network device, or a folder of the host's.
_DEVICES = {"virtio-blk-device", "virtio-serial-device", "virtserialport"}
GPUS = "a microVM cannot have GPUs, since no device of the node is passed to a guest"
FORK = "the guest is a fork of a snapshot, whose memory could hold any kernel"


def is_fork(plan: Plan) -> bool:
    return bool(plan.tested.microvm and plan.tested.microvm.snapshot)


def plan_faults(plan: Plan) -> Iterator[str]:
    """Each rule for microVMs that the plan breaks, in words."""
    for part in plan.containers:
        if part.microvm and part is not plan.tested:
            yield f"no plan may put the {part.name} into a microVM"
    if machine := plan.tested.microvm:
        if plan.resources.gpus:
            yield GPUS
        if machine.kernel.kind != "folder" or not machine.kernel.manifest:
            yield "a microVM's kernel must be a folder with a manifest"
        # QEMU guards against its guest, but makes no such promise for a state that it loads.
        if machine.snapshot and plan.model:
            yield "no plan may start a model from a snapshot"


def faults(plan: Plan, observed: Observed) -> Iterator[str]:
    """Each way in which the container under test differs from the plan's microVM, in words."""
    machine, seen = plan.tested.microvm, observed.microvm
    if not (machine and seen):
        if machine or seen:
            yield (
                "was not observed in a microVM" if machine else "has a microVM that the plan lacks"
            )
        return
    if seen.kernel != machine.kernel.manifest:
        yield "has another kernel than the plan pins"
    if others := set(seen.devices) - _DEVICES:
        yield f"has a guest with the device {min(others)}"
    if seen.restored and not machine.snapshot:
        yield "was restored from a snapshot that the plan lacks"


def in_words(plan: Plan, seen: MicroVm) -> str:
    how = "KVM" if seen.accelerator == "kvm" else "emulation"
    start = "booted"
    if is_fork(plan):
        start = "forked from the snapshot" if seen.restored else "booted cold from its disk"
    return f"QEMU {seen.qemu} under {how}, {start}"


def not_established(plan: Plan, seen: MicroVm) -> Iterator[str]:
    if seen.accelerator != "kvm":
        yield "That the CPU's own virtualisation confined the guest: QEMU emulated it."
    if seen.restored:
        yield (
            "That the snapshot's memory holds the pinned kernel and no other: only the image's "
            "digest pins that memory."
        )
    if plan.model:
        yield "That the harness, or any service or sandbox, had its own kernel: only the model did."
