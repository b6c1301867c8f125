"""The system calls for mounts and namespaces, which Python 3.11 does not offer."""

import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

NOSUID, NODEV, NOEXEC = 0x2, 0x4, 0x8
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 0x1, 0x20, 0x1000, 0x4000
_PRIVATE, _SHARED = 0x40000, 0x100000
_NEW_MOUNT, _NEW_UTS, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_PID, _NEW_NET = 0x20000000, 0x40000000
_DETACH = 2
_SET_PARENT_DEATH_SIGNAL = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")


def fork_init() -> int:
    """Like `os.fork`, but the child is process 1 of a new pid namespace."""
    with open("/proc/self/ns/pid", "rb") as ours:
        _check(_libc.unshare(_NEW_PID), "make a pid namespace")
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid != 0:
                _check(_libc.setns(ours.fileno(), _NEW_PID), "leave the new pid namespace")
    return pid


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _check(_libc.prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0), "prctl")


def become_host(proc_options: str = "") -> None:
    """Give this process 1 its own mounts, network, host name, IPC, /proc and /sys."""
    _check(_libc.unshare(_NEW_MOUNT | _NEW_NET | _NEW_UTS | _NEW_IPC), "make namespaces")
    mount("none", Path("/"), flags=_PRIVATE | _RECURSIVE)
    _check(_libc.umount2(b"/proc", _DETACH), "unmount /proc")
    mount("proc", Path("/proc"), proc_options, NOSUID | NODEV | NOEXEC)
    with keeping([Path("/sys/fs/cgroup")]):
        mount("sysfs", Path("/sys"), flags=NOSUID | NODEV | NOEXEC)


def share_mounts() -> None:
    """Let later mounts reach the namespaces made from this one, as they do under systemd."""
    mount("none", Path("/"), flags=_SHARED | _RECURSIVE)


def mount(kind: str, target: Path, options: str = "", flags: int = 0) -> None:
    """Mount a file system that has no device."""
    _mount(kind, target, kind, flags, options)


def bind(source: Path, target: Path, *, read_only: bool = False) -> None:
    """Show `source` at `target`, which is made if it is a missing folder."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    _mount(source, target, "none", _BIND | _RECURSIVE, "")
    if read_only:
        mount("none", target, flags=_BIND | _REMOUNT | _READ_ONLY)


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


def _mount(source: str | Path, target: Path, kind: str, flags: int, options: str) -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), f"mount {target}")
