"""Debian's QEMU, firmware and kernel, fetched into the cache for virtual machines."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from heldout.errors import InputError
from heldout_images import tools


def _need_x86() -> None:
    if platform.machine() != "x86_64":
        raise InputError(f"virtual machines need an x86_64 host, and this is {platform.machine()}.")


def qemu_root() -> Path:
    """The root folder of Debian's QEMU."""
    _need_x86()
    return tools.debian(["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"])


def qemu() -> list[str]:
    """The words that start Debian's QEMU from the cache, with its libraries and ROMs."""
    root = qemu_root()
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [
        *("/usr/bin/env", f"LD_LIBRARY_PATH={libraries}", f"QEMU_MODULE_DIR={libraries}/qemu"),
        str(root / "usr/bin/qemu-system-x86_64"),
        *("-L", str(root / "usr/share/qemu"), "-L", str(root / "usr/share/seabios")),
    ]


def firmware() -> Path:
    """The folder with OVMF, the UEFI firmware for QEMU."""
    return tools.debian(["ovmf"]) / "usr/share/OVMF"


def busybox() -> Path:
    """A BusyBox that needs no library."""
    return tools.debian(["busybox-static"]) / "bin/busybox"


@dataclass(frozen=True)
class Kernel:
    """A stock kernel, and the folder of its modules."""

    image: Path
    modules: Path

    def load_order(self, names: Sequence[str]) -> list[Path]:
        """The files of these modules, each after those that it needs. Built-in ones have none."""
        needs = {}
        index = (self.modules / "modules.dep").read_text(errors="replace").replace(":", "")
        for file, *needed in filter(None, map(str.split, index.splitlines())):
            needs[_module_name(file)] = [*reversed(needed), file]
        listed = (self.modules / "modules.builtin").read_text(errors="replace")
        built_in = set(map(_module_name, listed.split()))
        if absent := set(names) - built_in - needs.keys():
            raise InputError(f"the kernel {self.image.name} has no module {min(absent)}.")
        files = dict.fromkeys(file for name in names for file in needs.get(name, []))
        return [self.modules / file for file in files]


def _module_name(file: str) -> str:
    return Path(file).name.partition(".")[0].replace("-", "_")


def kernel(package: str = "linux-image-amd64") -> Kernel:
    """The kernel of one of Debian's packages."""
    _need_x86()

    def fill(root: Path) -> None:
        tools.announce(f"unpacking Debian's {package}")
        tools.unpack_debian([package], root, standalone=False)
        for modules in root.glob("lib/modules/*"):
            tools.call([busybox(), "depmod", "-b", root, modules.name], "index the modules")

    root = tools.cached(tools.entry_name("kernel", package), fill)
    image = max(root.glob("boot/vmlinuz-*"), default=None)
    if image is None:
        raise InputError(f"{root} holds no kernel. Remove that folder, and try again.")
    return Kernel(image, root / "lib/modules" / image.name.removeprefix("vmlinuz-"))
