"""Puts the program under test into a microVM, whose QEMU runs in an ordinary container.

That container holds only the site's tools and this install's code. All that the plan chose lies
in its /machine, as data for the guest.
"""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from heldout import archive, layout, linux_image, manifest, sif
from heldout.errors import InputError, ReasonError
from heldout.formats import observed
from heldout.formats.base import printable
from heldout.formats.plan import MicroVm, Plan, Served
from heldout_node.microvm import qemu, supervisor
from heldout_node.node_policy import NodePolicy
from heldout_node.runner import gpus
from heldout_node.runner.container import Container
from heldout_node.runner.memory import Memory
from heldout_node.runner.processes import descendants
from heldout_node.runner.sandbox import RUNSCRIPT, Sandbox
from heldout_node.runner.watchdog import Watch

TOOLS = Path("/app")  # in the container


def copy_tools(tools: Path, target: Path) -> None:
    """Copy the site's tools but for their kernel, and add our code as the package `microvm`."""
    shutil.copytree(tools, target, ignore=shutil.ignore_patterns("kernel"), dirs_exist_ok=True)
    ours = Path(supervisor.__file__).parent
    shutil.copytree(ours, target / "microvm", ignore=shutil.ignore_patterns("__pycache__"))


def command(module: str) -> list[str]:
    """The words that run a module of that package, in a container with the tools at /app."""
    start = f"import sys; sys.path.append('{TOOLS}'); from microvm.{module} import main; main()"
    return ["/usr/bin/env", "python3", "-I", "-S", "-B", "-c", start]


def snapshot_in(image: Path) -> dict[str, tuple[int, int]] | None:
    """Where in a SIF each part of its snapshot lies."""
    found = {name: sif.extent(image, packed) for name, packed in supervisor.PACKED.items()}
    whole = {name: extent for name, extent in found.items() if extent}
    return whole if whole == found else None


class Host:
    """The runner's side of a plan's one microVM."""

    def __init__(self, plan: Plan, policy: NodePolicy, memory: Memory) -> None:
        """Raises ReasonError if this node cannot run it."""
        assert plan.tested.microvm
        self._plan, self._machine = plan, plan.tested.microvm
        self._spec = layout.containers(plan)[plan.tested.name]
        self._own = memory.path / plan.tested.name
        self._folder = self._own / layout.MACHINE.name
        self._tools = Path(policy.microvm_tools or "/")
        if not (policy.microvm_tools and os.path.isfile(self._tools / qemu.PROGRAM)):
            raise ReasonError("site-policy", "the node has no microvm_tools that it can read")
        closed = "microvm_kvm is false"
        if policy.microvm_kvm is not False:
            closed = gpus.why_closed(layout.KVM, memory.user(self._spec)) or ""
        self._kvm, self._emulation = not closed, bool(policy.microvm_emulation)
        if not (self._kvm or self._emulation):
            raise ReasonError("site-policy", f"microvm_emulation is not true, and {closed}")
        self._version = ""

    def around(self, program: Sandbox, proxy: str | None) -> Sandbox:
        """Return the container of the guest that runs what would have been this container."""
        for name in ("image", "kernel"):
            (self._own / name).rename(self._folder / name)
        copy_tools(self._tools, self._own / "image")
        # QEMU would parse any other format itself, outside the guest.
        if not linux_image.is_bzimage(self._folder / "kernel" / qemu.KERNEL):
            raise ReasonError("image-unusable", f"the kernel's {qemu.KERNEL} is no bzImage")
        order = self._disks(program, self._machine) | self._job(program, proxy)
        (self._folder / supervisor.ORDER).write_text(json.dumps(order))
        device = [(Path(layout.KVM), layout.KVM, True)] if self._kvm else []
        return replace(
            program,
            kind="folder",
            binds=[*program.binds, *device],
            env={},
            command=command("supervisor"),
            limits=program.limits | {"nproc": 1024, "nofile": 1024},
            kvm=self._kvm,
        )

    def _disks(self, program: Sandbox, machine: MicroVm) -> dict[str, Any]:
        image, inside = self._folder / "image", supervisor.MACHINE / "image"
        if program.kind == "folder":
            image, inside = self._own / "image/base.sif", TOOLS / "base.sif"
        if (root := sif.extent(image)) is None:
            raise ReasonError("image-unusable", "the SIF has no squashfs root")
        snapshot = snapshot_in(image) if machine.snapshot else None
        if machine.snapshot and not snapshot:
            raise ReasonError("image-unusable", "the image holds no snapshot")
        return machine.model_dump(include={"memory", "disk", "cpus"}) | {
            "tools": str(TOOLS),
            "kernel": str(supervisor.MACHINE / "kernel"),
            "folder": "/tmp",
            "image": str(inside),
            "offset": root[0],
            "size": root[1] if snapshot else None,  # which must be as it was when it was frozen
            "snapshot": snapshot,
            "kvm": self._kvm,
            "emulation": self._emulation,
        }

    def _job(self, program: Sandbox, proxy: str | None) -> dict[str, Any]:
        part, limits, rules = self._spec.part, self._plan.limits, layout.RULES[self._plan.version]
        given = (rules.inputs.target, rules.data.target)
        folders = {bind.target: bind.target for bind in self._spec.binds if bind.target in given}
        if program.kind == "folder":
            folders["/app"] = str(supervisor.MACHINE / "image")
        served = isinstance(part, Served)
        return {
            "name": part.name,
            "command": program.command or [RUNSCRIPT],
            "env": {"HOME": layout.HOME, **program.env},
            "open_files": limits.open_files,
            "fixed_addresses": program.fixed_addresses,
            "folders": folders,
            "port": part.port if isinstance(part, Served) else None,
            "proxy": urlsplit(proxy).port if proxy else None,
            "out": None if served else [limits.out_bytes, limits.out_files],
        }

    def wait_until_up(self, container: Container, watch: Watch) -> None:
        """Return once the guest answers. Raises ReasonError."""
        seconds = self._machine.boot_seconds
        late = f"it did not answer within microvm.boot_seconds, which is {seconds}"
        if not (said := watch.until(container.message, seconds, "microvm-failed", late)):
            raise _failed(container)
        self._version = printable(said.decode(errors="replace"), 40)

    def observe(self, container: Container) -> observed.MicroVm:
        """What the node's kernel says of the running QEMU, and the digests of what it was given."""
        for pid in descendants(container.process.pid):
            with suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
                if words[3:4] == [str(TOOLS / qemu.PROGRAM)]:
                    return self._seen(words, Path(f"/proc/{pid}/fd"))
        raise _failed(container)

    def _seen(self, words: list[str], descriptors: Path) -> observed.MicroVm:
        def values(*options: str) -> list[str]:
            pairs = pairwise(words)
            return [printable(value.partition(",")[0]) for name, value in pairs if name in options]

        opened = set()
        for link in descriptors.iterdir():
            with suppress(FileNotFoundError):
                opened.add(os.readlink(link))
        devices = values("-device", "-nic", "-netdev", "-fsdev", "-virtfs")
        return observed.MicroVm(
            accelerator="kvm" if "anon_inode:kvm-vm" in opened else "emulation",
            qemu=self._version,
            tools=_digest(self._own / "image"),
            kernel=_digest(self._folder / "kernel"),
            site_kernel=_digest(self._tools / "kernel"),
            devices=[name for name in devices if name != "none"],
            restored="-incoming" in words,
        )


def _failed(container: Container) -> ReasonError:
    """The end of the log, without the kernel's own lines, which would hide the cause."""
    lines = container.log.whole().decode(errors="replace").splitlines()
    kept = [line for line in lines if not line.startswith("[") or "Kernel panic" in line]
    return ReasonError("microvm-failed", "\n".join(kept)[-500:])


def _digest(folder: Path) -> str:
    try:
        return manifest.digest(archive.scan(folder))
    except InputError as error:
        raise ReasonError("image-unusable", str(error)) from None
