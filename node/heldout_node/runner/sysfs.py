"""A container's /sys: copies of the few files that numerical libraries read, and nothing live."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from heldout_node.runner.gpus import Found

SYS = Path("/sys")

_CPU, _NODE = "devices/system/cpu", "devices/system/node"
_CACHE = "level type size coherency_line_size ways_of_associativity number_of_sets shared_cpu_*"
# Patterns for the names within each folder.
_TOPOLOGY = {
    _CPU: "possible present online offline kernel_max",
    f"{_CPU}/cpu[0-9]*": "online cpu_capacity node[0-9]* topology/* cpufreq/cpuinfo_max_freq "
    "regs/identification/midr_el1",
    f"{_CPU}/cpu[0-9]*/cache/index[0-9]*": _CACHE,
    _NODE: "possible online has_*",
    f"{_NODE}/node[0-9]*": "cpulist cpumap distance meminfo",
    "kernel/mm/transparent_hugepage": "enabled hpage_pmd_size",
}
_PCI = (
    "class vendor device subsystem_vendor subsystem_device revision numa_node local_cpus "
    "local_cpulist max_link_speed max_link_width current_link_speed current_link_width"
)
_KFD = "class/kfd/kfd/topology"
_DRIVERS = {
    "nvidia": {
        "module/nvidia": "initstate version",
        "module/nvidia_uvm": "initstate",
        "devices/system/memory": "block_size_bytes",
    },
    "amd": {
        "module/amdgpu": "initstate version",
        _KFD: "generation_id system_properties",
        f"{_KFD}/nodes/*": "gpu_id name properties */*/properties",
    },
}
_LARGEST = 1 << 16


class View:
    """Files and symbolic links, by their paths within /sys."""

    def __init__(self, gpus: Sequence[Found] = (), root: Path = SYS) -> None:
        self._root = root
        self._files: dict[Path, bytes] = {}
        self._links: dict[Path, str] = {}
        self._folders: dict[Path, Path] = {root: root}  # each one's path without links
        for folder, names in (*_TOPOLOGY.items(), *self._of_gpus(gpus)):
            for found in root.glob(folder):
                for name in names.split():
                    for path in found.glob(name):
                        self._add(path)

    def write(self, folder: Path) -> None:
        """Write the copies into an empty folder."""
        for parent in {path.parent for path in (*self._files, *self._links)}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        for path, content in self._files.items():
            (folder / path).write_bytes(content)
        for path, target in self._links.items():
            (folder / path).symlink_to(target)

    def _of_gpus(self, gpus: Sequence[Found]) -> Iterator[tuple[str, str]]:
        for found in gpus:
            yield from _DRIVERS[found.gpu.vendor].items()
            device = (self._root / "bus/pci/devices" / found.pci).resolve()
            # NCCL walks from each GPU through the bridges above it.
            for step in (device, *device.parents):
                if step.name.count(":") == 2:
                    yield f"bus/pci/devices/{step.name}", _PCI
                    yield f"class/pci_bus/{step.name.rpartition(':')[0]}", "cpuaffinity"
            if found.gpu.vendor == "amd":
                name = Path(found.file).name
                number = f"226:{name.removeprefix('renderD')}"
                for folder in (f"class/drm/{name}", f"dev/char/{number}"):
                    yield folder, "dev uevent device/uevent device/subsystem device/product_name"

    def _add(self, path: Path) -> None:
        real = self._real(path.parent) / path.name
        with suppress(OSError):  # some are only for root, or only on some hardware
            if real.is_symlink():
                self._links[real.relative_to(self._root)] = os.readlink(real)
            else:
                with real.open("rb") as file:
                    self._files[real.relative_to(self._root)] = file.read(_LARGEST)

    def _real(self, folder: Path) -> Path:
        """Follow the links on the way to a folder, and keep each of them."""
        if folder not in self._folders:
            real = self._real(folder.parent) / folder.name
            if real.is_symlink():
                self._add(real)
                real = real.resolve()
            self._folders[folder] = real
        return self._folders[folder]
