"""Finds the node's GPUs, chooses a run's, and hides the others from its containers."""

import os
import re
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.base import printable
from heldout.formats.observed import Gpu
from heldout_node import linux, procfs
from heldout_node.runner.sandbox import User

_NVIDIA = Path("/proc/driver/nvidia")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_OPTIONAL = {"nvidia": ["/dev/nvidia-uvm-tools"], "amd": []}
# What Apptainer takes from /dev for any container, or needs for itself.
_PLAIN = ("null", "zero", "full", "random", "urandom", "tty", "fuse", "pts", "shm")
_LINKS = ("fd", "stdin", "stdout", "stderr")


@dataclass(frozen=True)
class Found:
    """A GPU of the node's."""

    gpu: Gpu
    file: str  # its device file on the node
    pci: str  # its address, such as 0000:3b:00.0


def choose(count: int, user: User) -> list[Found]:
    """The first `count` GPUs of one vendor that `user` can open. Raises ReasonError."""
    faults = []
    for present in (list(_nvidia()), list(_amd())):
        usable = []
        for found in present:
            needed = [*layout.GPU_CONTROL_DEVICES[found.gpu.vendor], found.file]
            if fault := next(filter(None, (why_closed(path, user) for path in needed)), None):
                faults.append(fault)
            else:
                usable.append(found)
        if len(usable) >= count:
            return usable[:count]
        if present:
            faults.insert(0, f"{len(usable)} of the node's {len(present)} can be used")
    why = "; ".join(dict.fromkeys(faults)) or "no NVIDIA or AMD driver on the node lists any"
    raise ReasonError(
        "sandbox-mismatch",
        f"the plan asks for {layout.gpus_in_words(count)}, and {why}. Ask the centre to check the "
        "node's driver, or lower resources.gpus",
    )


def _nvidia() -> Iterator[Found]:
    for information in sorted(_NVIDIA.glob("gpus/*/information")):
        said, pci = procfs.fields(str(information)), information.parent.name
        version = re.search(r"\b\d+\.\d+(\.\d+)?\b", (_NVIDIA / "version").read_text())
        if version and said.get("Device Minor") and said.get("GPU Excluded") != ["Yes"]:
            file = f"/dev/nvidia{int(said['Device Minor'][0])}"
            model = _model(" ".join(said.get("Model", [])), pci)
            yield Found(
                Gpu(vendor="nvidia", model=model, driver=version[0], device=file), file, pci
            )


def _amd() -> Iterator[Found]:
    for node in sorted(_AMD_NODES.glob("[0-9]*"), key=lambda path: int(path.name)):
        said = dict(re.findall(r"(\w+) (\d+)", _text(node / "properties")))
        if int(said.get("simd_count", 0)):  # the other nodes are CPUs
            name = f"renderD{said['drm_render_minor']}"
            device = Path("/sys/class/drm", name, "device").resolve()
            gpu = Gpu(
                vendor="amd",
                model=_model(_text(device / "product_name"), device.name),
                # The kernel's own copy of the driver has no version apart from the kernel's.
                driver=printable(_text(Path("/sys/module/amdgpu/version")) or os.uname().release),
                device=f"{layout.AMD_DEVICES}/{name}",
            )
            yield Found(gpu, f"/dev/dri/{name}", device.name)


def _model(name: str, pci: str) -> str:
    """The driver's name for a GPU, or else its PCI ids."""
    if name and name != "Unknown":
        return printable(name, 100)
    ids = (_text(Path("/sys/bus/pci/devices", pci, part)) for part in ("vendor", "device"))
    return printable("PCI device " + ":".join(text.removeprefix("0x") for text in ids), 100)


def _text(path: Path) -> str:
    with suppress(OSError):  # a cgroup hides the properties of another job's GPU
        return path.read_text(errors="replace").strip()
    return ""


def why_closed(path: str, user: User) -> str | None:
    """Open the file as the container will, since its mode and the job's cgroup both decide."""
    if not (os.path.exists(path) and stat.S_ISCHR(os.stat(path).st_mode)):
        return f"the device file {path} is missing"
    tried = subprocess.run(
        ["/bin/sh", "-c", 'exec 3<>"$1"', "sh", path],
        user=user.uid,
        group=user.gid,
        env={},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )
    if not tried.returncode:
        return None
    cause = tried.stderr.strip().rpartition(": ")[2]
    return f"{path} cannot be opened ({cause}: is its group among the site's gpu_groups?)"


def variables(given: Sequence[Found]) -> dict[str, str]:
    """Both vendors number the GPUs that a process can open from 0, whatever their files' names."""
    numbers = ",".join(map(str, range(len(given))))
    if given and given[0].gpu.vendor == "amd":
        return {"ROCR_VISIBLE_DEVICES": numbers, "HIP_VISIBLE_DEVICES": numbers}
    return {"CUDA_VISIBLE_DEVICES": numbers} if given else {}


def hide_others(given: Sequence[Found], scratch: Path, ours: Sequence[str] = ()) -> None:
    """Cover /dev, in our own mount namespace, with one that has no other GPU.

    Apptainer's --nv and --rocm would bind all that the node has. The runner itself needs `ours`.
    """
    vendor = given[0].gpu.vendor
    shared = [*(f"/dev/{name}" for name in _PLAIN), *layout.GPU_CONTROL_DEVICES[vendor]]
    kept = {path: path for path in (*shared, *_OPTIONAL[vendor], *ours) if os.path.exists(path)}
    kept |= {found.gpu.device: found.file for found in given}
    scratch.mkdir()
    linux.mount("dev", scratch, "tmpfs", linux.NOSUID, "mode=0755,size=64k")
    for target, source in kept.items():
        place = scratch / target.removeprefix("/dev/")
        place.parent.mkdir(exist_ok=True)
        if os.path.isdir(source):
            place.mkdir()
        else:
            place.touch()
        linux.mount(source, place, flags=linux.BIND | linux.RECURSIVE)
    for name in _LINKS:
        (scratch / name).symlink_to(os.readlink(f"/dev/{name}"))
    if vendor == "amd":
        # --rocm binds a folder at /dev/dri without the mounts in it, but copies a link.
        (scratch / "dri").symlink_to(Path(layout.AMD_DEVICES).name)
    linux.mount(scratch, "/dev", flags=linux.BIND | linux.RECURSIVE)
    linux.unmount(scratch, linux.DETACH)
    scratch.rmdir()


@contextmanager
def only(given: Sequence[Found], scratch: Path) -> Iterator[None]:
    """Show only these of the run's GPUs to the containers that start meanwhile."""
    hide_others(given, scratch)
    try:
        yield
    finally:
        linux.unmount("/dev", linux.DETACH)


def hide_data_files() -> None:
    """Keep --nv from binding the driver's files for graphics, which version 1 does not admit."""
    for name in ("glvnd", "vulkan", "egl", "nvidia"):
        if os.path.isdir(folder := f"/usr/share/{name}"):
            linux.mount("none", folder, "tmpfs", linux.RDONLY)
