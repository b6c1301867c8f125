"""Builds a recipe in a microVM, and freezes the machine into a SIF.

The SIF's root is the base with the source. Its data objects hold the rest: the disk with all that
the set-up wrote, the memory, QEMU's state and the kernel.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from heldout import files
from heldout.config import planfile
from heldout.formats.base import printable
from heldout.formats.plan import MicroVm
from heldout_app import progress
from heldout_app.evaluator import pin_microvm
from heldout_app.reproduce.image_build import mirrors, root, sandbox
from heldout_images import images, machines, microvm
from heldout_node.microvm import qemu, supervisor
from heldout_node.runner import microvm as runner

_MEMORY, _DISK = 1 << 30, 4 << 30
_MODULE_TOOLS = ("insmod", "lsmod", "modprobe", "rmmod")


class Builder:
    def __init__(self, typed: planfile.Guest, beside: Path, report: progress.Reporter) -> None:
        """`beside` is the recipe's folder."""
        self._given = beside / typed.kernel if typed.kernel else None
        self._kernel = pin_microvm.kernel_source(self._given, report)
        self.machine = MicroVm(
            kernel=self._kernel.blob(),
            memory=pin_microvm.whole_mebibytes(typed.memory or _MEMORY),
            disk=pin_microvm.whole_mebibytes(typed.disk or _DISK),
            cpus=typed.cpus or 1,
            boot_seconds=typed.boot_seconds,
            snapshot=True,
        )

    def run(
        self,
        tree: Path,
        command: list[str],
        seconds: int,
        env: Mapping[str, str],
        access: mirrors.Access,
    ) -> sandbox.Ended:
        """Run `command` in a guest whose root is `tree`. QEMU runs in the build sandbox."""
        host, machine = tree.with_name("host"), tree.with_name("machine")
        images.unpack(images.base_trunk(), host)
        (tree / mirrors.KIT[1:]).rename(host / mirrors.KIT[1:])  # so that no image holds it
        runner.copy_tools(microvm.site_tools(), host / runner.TOOLS.name)
        self._add_modules(tree)
        shutil.copytree(self._kernel.path, machine / "kernel")
        images.pack(tree, machine / "image")
        root.remove(tree)
        order = self.machine.model_dump(include={"memory", "disk", "cpus", "boot_seconds"}) | {
            "tools": str(runner.TOOLS),
            "kernel": str(supervisor.MACHINE / "kernel"),
            "folder": "/tmp",
            "image": str(supervisor.MACHINE / "image"),
            "offset": 0,
            "size": None,
            "kit": mirrors.KIT,
            "workdir": root.SOURCE,
            "command": command,
        }
        (machine / supervisor.ORDER).write_text(json.dumps(order))
        for path in (machine, *machine.rglob("*")):
            path.chmod(0o755)
        lent = access.lent | {str(supervisor.MACHINE): str(machine)}
        return sandbox.run(
            host,
            runner.command("builder"),
            seconds=seconds,
            env=env,
            allowed=access.allowed,
            lent=lent,
        )

    def _add_modules(self, tree: Path) -> None:
        """Give the set-up the kernel's other modules, and the programs that load them."""
        modules: Path | None
        if self._given is None:
            modules = machines.kernel(microvm.DEFAULT_KERNEL).modules
        else:
            modules = microvm.unpacked(self._given).modules if self._given.is_dir() else None
        if modules:
            shutil.copytree(modules, tree / "usr/lib/modules" / modules.name, symlinks=True)
        shutil.copy(machines.busybox(), tree / "usr/lib/busybox")
        for name in _MODULE_TOOLS:
            (tree / "usr/sbin" / name).symlink_to("../lib/busybox")

    def records(self, scratch: Path) -> Path:
        """A root folder with only the installers' records, as the guest gave them."""
        return root.true_folder(scratch / "host", "out")

    def freeze(self, scratch: Path, attached: dict[str, bytes]) -> Path:
        """Make the SIF in `scratch`. The sandbox's files are hostile, so no link is followed."""
        left = root.true_folder(scratch / "host", "tmp")
        with files.open_regular(left / "version") as file:
            version = printable(file.read(40).decode(errors="replace"))
        frozen = pin_microvm.Frozen(machine=self.machine, qemu=version, cpu=qemu.CPU)
        with (scratch / pin_microvm.KERNEL).open("wb") as file:
            self._kernel.produce(file.write)
        for name in supervisor.PACKED.values():
            with files.open_regular(left / name) as source, (scratch / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
        (scratch / "machine/image").rename(scratch / "squashfs")
        written = [pin_microvm.KERNEL, *supervisor.PACKED.values()]
        return images.sif_of_squashfs(
            scratch, attached | {pin_microvm.FROZEN: frozen.encode()}, written
        )
