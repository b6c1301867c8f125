"""Cgroups for the lab's nodes, nested under those of the process that starts the lab.

Each node has a cgroup namespace, so its Slurm takes the node's cgroups for the whole machine's.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from heldout.errors import InputError
from heldout_node import linux
from heldout_simulate.lab import kernel

_MOUNTS = Path("/sys/fs/cgroup")
_VERSION_1 = {"cpuset", "devices", "freezer", "memory"}  # what Slurm's two plugins use
_CONFINING = "ConstrainCores=yes\nConstrainDevices=yes\nConstrainRAMSpace=yes\n"


@dataclass(frozen=True)
class Cgroups:
    """The lab's cgroup in each hierarchy, by the folder where that hierarchy is mounted."""

    folders: dict[Path, Path]

    @classmethod
    def named(cls, name: str) -> "Cgroups":
        """Say where children of our own cgroups would lie. Nothing is made."""
        ours = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup = line.split(":", 2)
            ours[controllers] = Path(cgroup)
        folders = {}
        for line in Path("/proc/self/mountinfo").read_text().splitlines():
            _, _, _, top, place, *_, kind, _, options = line.split()
            for controllers, path in ours.items():
                mounted = set(controllers.split(",")) <= set(options.split(","))
                same = kind == "cgroup" and mounted if controllers else kind == "cgroup2"
                if same and Path(place).is_relative_to(_MOUNTS) and path.is_relative_to(top):
                    folders[Path(place)] = Path(place) / path.relative_to(top) / name
        if _MOUNTS not in folders and (absent := _VERSION_1 - {place.name for place in folders}):
            raise InputError(
                f"{_MOUNTS} has no {min(absent)} cgroups. Mount them, or leave out --cgroups."
            )
        return cls(folders)

    @property
    def unified(self) -> bool:
        return _MOUNTS in self.folders

    @property
    def slurm_settings(self) -> str:
        """The text of cgroup.conf.

        In version 2, a cgroup that holds processes, as ours does, hands no controller down. Slurm
        then follows a job's processes, and limits only their devices.
        """
        if self.unified:
            return "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainDevices=yes\n"
        return f"CgroupPlugin=cgroup/v1\n{_CONFINING}"

    def enter(self, node: str) -> None:
        """Move this process into new cgroups, and show those as the roots in /sys/fs/cgroup."""
        for folder in self.folders.values():
            _make(folder)
            _make(folder / node)
            (folder / node / "cgroup.procs").write_text("0")
        linux.unshare(linux.NEWCGROUP)
        held = {place: os.open(folder / node, os.O_PATH) for place, folder in self.folders.items()}
        if not self.unified:
            kernel.mount("tmpfs", _MOUNTS, "mode=755")
        for place, descriptor in held.items():
            kernel.bind(Path(f"/proc/self/fd/{descriptor}"), place)
            os.close(descriptor)
        if self.unified:  # systemd would have made these
            for name in ("system.slice", "init.scope"):
                (_MOUNTS / name).mkdir()
            (_MOUNTS / "init.scope/cgroup.procs").write_text("0")


def _make(folder: Path) -> None:
    """Make a cgroup. A cpuset of version 1 takes no process until it has CPUs and memory."""
    folder.mkdir(exist_ok=True)
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (folder / name).exists() and not (folder / name).read_text().strip():
            (folder / name).write_text((folder.parent / name).read_text())
