"""Pins a microVM's kernel and sizes: as a plan or an offer types them, or from a snapshot."""

from pathlib import Path

from heldout import sif
from heldout.config import planfile
from heldout.encoding import read_json, sha256, size_in_words
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import Format, Version
from heldout.formats.plan import MicroVm, Resources
from heldout_app.evaluator import artifacts
from heldout_app.progress import Reporter
from heldout_control.storage.file_store import Write
from heldout_images import microvm

FROZEN, KERNEL = "machine.json", "kernel.tar"  # in a SIF that holds a snapshot
_SPARE_DISK = 2 << 30


class Frozen(Format):
    """The machine that a snapshot was made of."""

    version: Version = 1
    machine: MicroVm
    qemu: str
    cpu: str


def pin(
    typed: planfile.Isolated,
    image: Path,
    folder: Path,
    resources: Resources,
    report: Reporter,
    data: int = 0,
) -> tuple[MicroVm, artifacts.Source] | None:
    """Return the part's microVM and the source of its kernel, or None for a container.

    `data` is the size of the sealed data, if this part reads it.
    """
    frozen, given = _frozen(image), typed.microvm
    if not frozen and typed.isolation != "microvm":
        return None
    places = [folder / name for name in typed.inputs.values()] + ([image] if image.is_dir() else [])
    copied = data + sum(map(artifacts.size, places))
    disk = frozen.machine.disk if frozen else given.disk or _SPARE_DISK + 2 * copied
    if disk < copied * 9 // 8:  # with room for the file system's own tables
        raise InputError(
            f"the guest's disk is {size_in_words(disk)}, too small for {size_in_words(copied)} of "
            f"inputs and data. Raise microvm.disk{' in the recipe' if frozen else ''}."
        )
    if frozen:
        if typed.isolation != "microvm" or isinstance(typed, planfile.Model):
            raise InputError(
                f"{image} is a frozen virtual machine. Run it as a harness with no model, and "
                'with isolation = "microvm".'
            )
        if fixed := sorted(given.model_fields_set - {"boot_seconds"}):
            raise InputError(
                f"the snapshot in {image} fixes microvm.{fixed[0]}. Remove that key, or change "
                "it in the recipe and build again."
            )
        changes = {"boot_seconds": given.boot_seconds, "snapshot": True}
        return frozen.machine.model_copy(update=changes), _kernel_in(image, frozen.machine)
    kernel = kernel_source(folder / given.kernel if given.kernel else None, report)
    half = resources.memory and resources.memory // 2
    machine = MicroVm(
        kernel=kernel.blob(),
        memory=whole_mebibytes(given.memory or max(half or 1 << 30, 128 << 20)),
        disk=whole_mebibytes(disk),
        cpus=given.cpus or min(resources.cpus or 1, 64),
        boot_seconds=given.boot_seconds,
    )
    return machine, kernel


def kernel_source(given: Path | None, report: Reporter) -> artifacts.Source:
    return artifacts.packed(microvm.kernel(given), "the kernel", report, version=2)


def whole_mebibytes(size: int) -> int:
    return -(-size >> 20) << 20


def _frozen(image: Path) -> Frozen | None:
    if not (image.is_file() and (data := sif.attachment(image, FROZEN, 1 << 16))):
        return None
    try:
        return Frozen.parse(read_json(data))
    except EvidenceError as error:
        raise InputError(f"the snapshot in {image} cannot be read: {error}. Build again.") from None


def _kernel_in(image: Path, machine: MicroVm) -> artifacts.Source:
    blob = machine.kernel
    data = sif.attachment(image, KERNEL, blob.size) or b""

    def produce(write: Write) -> None:
        write(data)

    if sha256(data) != blob.digest:
        raise InputError(f"the kernel in {image} differs from its digest. Restore or rebuild it.")
    return artifacts.Source(
        image, blob.digest, blob.size, blob.files, produce, blob.manifest, "the kernel"
    )
