"""Reads what the kernel says of a container's processes, from outside it."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from heldout.encoding import sha256
from heldout.formats.base import printable
from heldout.formats.observed import NAMESPACES, Cpu, Mount, Origin, Process
from heldout_node import linux, procfs
from heldout_node.runner import cgroups
from heldout_node.runner.processes import descendants

_CAPABILITY_SETS = ("CapInh", "CapPrm", "CapEff", "CapAmb")
# Each table of the node's sockets, and its column of inodes.
_SOCKET_TABLES = {"unix": 6, "packet": 8, "netlink": 9} | dict.fromkeys(
    ("tcp", "tcp6", "udp", "udp6", "raw", "raw6"), 9
)


def namespaces(pid: int | str) -> dict[str, int]:
    return {kind: os.stat(f"/proc/{pid}/ns/{kind}").st_ino for kind in NAMESPACES}


def cpu() -> Cpu:
    model, flags = cpu_facts()
    return Cpu(model=model, features=sha256(" ".join(flags).encode()))


def cpu_facts() -> tuple[str, list[str]]:
    """Of the first core. The lines' names differ between x86, Arm and POWER."""
    lines = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0].splitlines()
    said = {name.strip(): value.strip() for name, _, value in (s.partition(":") for s in lines)}
    names = ("model name", "CPU implementer", "CPU part", "cpu")
    model = " ".join([os.uname().machine, *(said[name] for name in names if name in said)])
    return printable(model), sorted(said.get("flags", said.get("Features", "")).split())


def _fixed_addresses(task: str) -> bool:
    try:
        flags = int(Path(f"/proc/{task}/personality").read_text(), 16)
    except PermissionError:  # Yama's strictest setting hides it
        return False
    return bool(flags & linux.ADDR_NO_RANDOMIZE)


def _filters(status: dict[str, list[str]]) -> int:
    """Before Linux 5.9 the kernel says only whether there is one."""
    return int(status.get("Seccomp_filters", [status["Seccomp"] == ["2"]])[0])


class Observer:
    def __init__(self, memory: Path, disks: Collection[int] = ()) -> None:
        self._disks = set(disks)
        self._memory = memory.stat().st_dev
        self._host = {mount.device for mount in procfs.mounts()} - {self._memory, *disks}
        self._root = os.stat("/")
        self._namespaces = namespaces("self")
        self._filters = _filters(procfs.fields("/proc/self/status"))
        self._pipes = {f.st_ino for _, f, _ in _descriptors("self") if stat.S_ISFIFO(f.st_mode)}
        self._sockets: set[int] = set()
        for table, column in _SOCKET_TABLES.items():
            if (path := Path("/proc/self/net", table)).exists():
                found = (
                    line.split()[column : column + 1] for line in path.read_bytes().split(b"\n")
                )
                self._sockets |= {int(words[0]) for words in found if words and words[0].isdigit()}

    def container(self, started: int) -> list[Process]:
        views: list[Process] = []
        for pid in (started, *descendants(started)):
            try:
                if self._is_inside(pid):
                    views += [view for view in self._views(pid) if view not in views]
            except OSError:
                # A process that hides from us leaves the container unobserved, which is refused.
                if _alive(pid):
                    return []
        return views

    def _is_inside(self, pid: int) -> bool:
        """The runtime's helpers keep our root and our PID namespace. All else is the container."""
        if namespaces(pid)["pid"] != self._namespaces["pid"]:
            return True  # asked first, because a FUSE root answers its own user alone
        return not os.path.samestat(os.stat(f"/proc/{pid}/root"), self._root)

    def _views(self, pid: int) -> list[Process]:
        mounts = procfs.mounts(pid)
        seen = [self._mount(mount) for mount in mounts]
        limits = Path(f"/proc/{pid}/limits").read_text()
        terminal = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[4] != b"0"
        from_host = self._host_descriptors(pid, {mount.id for mount in mounts})
        views: list[Process] = []
        for thread in os.listdir(f"/proc/{pid}/task"):
            try:
                status = procfs.fields(f"/proc/{pid}/task/{thread}/status")
                own = namespaces(f"{pid}/task/{thread}")
                fixed = _fixed_addresses(f"{pid}/task/{thread}")
                cgroup = cgroups.of(f"{pid}/task/{thread}")
            except OSError:
                if _alive(f"{pid}/task/{thread}"):
                    raise
                continue
            view = Process(
                uids=sorted({procfs.outer_uid(int(uid)) for uid in status["Uid"]}),
                namespaces=own,
                capabilities=max(int(status[name][0], 16) for name in _CAPABILITY_SETS),
                no_new_privileges=status["NoNewPrivs"] == ["1"],
                seccomp_filters=max(0, _filters(status) - self._filters),
                terminal=terminal,
                core_dumps=not re.search(r"Max core file size +0 +0 ", limits),
                host_descriptors=from_host,
                fixed_addresses=fixed,
                cgroup=cgroup,
                mounts=seen,
            )
            if view not in views:
                views.append(view)
        return views

    def _mount(self, mount: procfs.Mount) -> Mount:
        origin: Origin = "private"
        if mount.device == self._memory:
            origin = "node-memory"
        elif mount.device in self._disks:
            origin = "sandbox-disk"
        elif mount.device in self._host:
            origin = "host"
        return Mount(
            target=printable(mount.target),
            origin=origin,
            type=printable(mount.type),
            source=printable(mount.root),
            writable="ro" not in mount.options,
        )

    def _host_descriptors(self, pid: int, own_mounts: set[int]) -> int:
        shares_network = namespaces(pid)["net"] == self._namespaces["net"]
        is_init = procfs.fields(f"/proc/{pid}/status")["NSpid"][-1] == "1"
        count = 0
        for number, file, mount in _descriptors(pid):
            if is_init and not self._was_given(number, file):
                count += 1
            elif stat.S_ISSOCK(file.st_mode):
                count += file.st_ino in self._sockets and not shares_network
            else:
                count += file.st_dev in self._host and mount not in own_mounts
        return count

    def _was_given(self, number: int, file: os.stat_result) -> bool:
        """PID 1 opens nothing, so all but our own three streams came from the runtime.

        That shows what no table does: a pipe to the host, or a connection made on the way in.
        """
        if stat.S_ISFIFO(file.st_mode):
            return number in (1, 2) and file.st_ino in self._pipes
        return number == 0


def _descriptors(pid: int | str) -> Iterator[tuple[int, os.stat_result, int]]:
    """Each one's number, file and mount id."""
    for number in os.listdir(f"/proc/{pid}/fd"):
        try:
            file = os.stat(f"/proc/{pid}/fd/{number}")
            mount = int(procfs.fields(f"/proc/{pid}/fdinfo/{number}")["mnt_id"][0])
        except procfs.GONE:
            continue
        yield int(number), file, mount


def _alive(pid: int | str) -> bool:
    try:
        return "VmSize" in procfs.fields(f"/proc/{pid}/status")
    except procfs.GONE:
        return False
