"""The namespaces and mounts that make a process look like a host of its own."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from heldout_node import linux


def fork_init() -> int:
    """Fork as `os.fork` does, with the child as process 1 of a new pid namespace."""
    with open("/proc/self/ns/pid", "rb") as ours:
        linux.unshare(linux.NEWPID)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid != 0:
                linux.setns(ours.fileno(), linux.NEWPID)
    return pid


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)


def become_host(proc_options: str = "") -> None:
    """Give this process 1 its own mounts, network, host name, IPC, /proc and /sys."""
    linux.unshare(linux.NEWNET | linux.NEWUTS | linux.NEWIPC)
    linux.private_mounts()
    linux.unmount("/proc", linux.DETACH)
    mount("proc", Path("/proc"), proc_options, linux.NOSUID | linux.NODEV | linux.NOEXEC)
    with keeping([Path("/sys/fs/cgroup")]):
        mount("sysfs", Path("/sys"), flags=linux.NOSUID | linux.NODEV | linux.NOEXEC)


def share_mounts() -> None:
    """Let later mounts reach the namespaces made from this one, as they do under systemd."""
    linux.mount("none", "/", flags=linux.SHARED | linux.RECURSIVE)


def mount(kind: str, target: Path, options: str = "", flags: int = 0) -> None:
    """Mount a file system that has no device."""
    linux.mount(kind, target, kind, flags, options)


def bind(source: Path, target: Path, *, read_only: bool = False) -> None:
    """Show `source` at `target`, which is made if it is a missing folder."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    linux.mount(source, target, flags=linux.BIND | linux.RECURSIVE)
    if read_only:
        linux.mount("none", target, flags=linux.BIND | linux.REMOUNT | linux.RDONLY)


@contextmanager
def keeping(folders: Iterable[Path]) -> Iterator[None]:
    """Bring these folders back if the mounts made meanwhile cover them."""
    with ExitStack() as stack:
        held = {}
        for folder in sorted(filter(Path.is_dir, set(folders))):
            held[folder] = os.open(folder, os.O_PATH)
            stack.callback(os.close, held[folder])
        yield
        for folder, descriptor in held.items():
            original = Path(f"/proc/self/fd/{descriptor}")
            if not (folder.exists() and folder.samefile(original)):
                bind(original, folder)
