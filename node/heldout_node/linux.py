"""The system calls that Python 3.11 lacks. Standard library only: the simulator runs it bare."""

import ctypes
import os

NEWNS, NEWUTS, NEWIPC = 0x20000, 0x4000000, 0x8000000
NEWUSER, NEWPID, NEWNET, NEWCGROUP = 0x10000000, 0x20000000, 0x40000000, 0x2000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, RECURSIVE, PRIVATE, SHARED = 0x1000, 0x4000, 0x40000, 0x100000
DETACH, OWN_FOLDERS = 2, 0x200  # the second is CLONE_FS
ADDR_NO_RANDOMIZE = 0x40000
SET_PDEATHSIG, SET_DUMPABLE, CAPBSET_DROP, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 1, 4, 24, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)
Path = str | os.PathLike[str]


def _call(name: str, *arguments: object, path: Path | None = None) -> None:
    if getattr(_libc, name)(*arguments) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}", path and os.fspath(path))


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(descriptor: int, kind: int) -> None:
    _call("setns", descriptor, kind)


def mount(source: Path, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode(), path=target)


def unmount(target: Path, flags: int = 0) -> None:
    _call("umount2", os.fsencode(target), flags)


def private_mounts() -> None:
    """Enter a mount namespace that neither sends nor receives mounts."""
    unshare(NEWNS)
    mount("none", "/", flags=RECURSIVE | PRIVATE)


def pivot_root(new_root: Path) -> None:
    """Make a mount point the root, and detach the old root with all that is mounted in it."""
    os.chdir(new_root)
    _call("pivot_root", b".", b".")
    unmount(".", DETACH)
    os.chdir("/")


def prctl(option: int, value: int) -> None:
    _call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def clear_capabilities() -> None:
    """Empty this thread's effective, permitted and inheritable capabilities."""
    _call("capset", (ctypes.c_uint32 * 2)(0x20080522, 0), bytes(24))  # version 3, for ourselves


def sethostname(name: str) -> None:
    """Name this UTS namespace's host, without the cost of importing `socket`."""
    _call("sethostname", name.encode(), ctypes.c_size_t(len(name.encode())))


def personality(flags: int) -> None:
    """Set the execution flags of this thread, and of the programs that it starts."""
    _call("personality", ctypes.c_ulong(flags))


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    """Free a range of a file, which keeps its size."""
    _call("fallocate", descriptor, 3, ctypes.c_int64(offset), ctypes.c_int64(length))
