"""The steps by which a process builds a sandbox around itself, from plain namespaces.

The simulator's containers, an image build and the allow-list's proxy all use them. The process
must have one thread. Standard library only, so that it starts quickly.
"""

import os
import resource
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from heldout_node import libseccomp, linux, procfs

_DEVICES = ("null", "zero", "full", "random", "urandom")
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_TERMINALS = (("/dev/pts", "devpts", "newinstance,ptmxmode=0666"), ("/dev/mqueue", "mqueue", ""))
READ_ONLY = linux.REMOUNT | linux.BIND | linux.RDONLY | linux.NOSUID | linux.NODEV


def become_init() -> None:
    """Fork, and return only in the child, which is PID 1 of a new PID namespace.

    The parent exits with the child's status, and SIGTERM makes it kill the child. PID 1 is reaped
    last, so the parent's exit means that nothing in the sandbox still runs.
    """
    linux.unshare(linux.NEWPID)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    if init := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(init, signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        status = os.waitstatus_to_exitcode(os.waitpid(init, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)


def start_empty_root(folder: str) -> None:
    """Cover `folder` with a small, empty file system, and make that the working folder."""
    linux.mount("root", folder, "tmpfs", linux.NOSUID, "mode=0755,size=1m")
    os.chdir(folder)


def enter_root(
    *,
    binds: Mapping[str, str],
    writable: Collection[str] = (),
    files: Mapping[str, str] = {},
    links: Mapping[str, str] = {},
    hidden: Sequence[str] = (),
    terminals: bool = False,
) -> None:
    """Make the working folder, which must be a mount point, the root, and let go of the host's.

    Each mapping's keys are paths in the new root. It gets the host's files and folders of `binds`,
    the texts of `files`, the symbolic `links`, harmless devices and its own /proc. Folders in
    `hidden` look empty. The root and the binds become read-only, unless they are `writable`.
    With `terminals`, /dev also has what Apptainer adds: terminals and queues of its own.
    """
    devices = {f"/dev/{name}": f"/dev/{name}" for name in _DEVICES}
    streams = {f"/dev/{name}": f"/proc/self/fd{number}" for name, number in _STREAMS.items()}
    own = {"/proc"}
    if terminals:
        devices["/dev/tty"], streams["/dev/ptmx"] = "/dev/tty", "/dev/pts/ptmx"
        for target, kind, options in _TERMINALS:
            os.makedirs(f".{target}")
            linux.mount(kind, f".{target}", kind, linux.NOSUID | linux.NOEXEC, options)
            own.add(target)
    for target, text in files.items():
        with open(_place(target), "x") as file:
            file.write(text)
    os.makedirs("proc", exist_ok=True)
    linux.mount("proc", "proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    for target, source in {**devices, **binds}.items():
        _bind(source, _place(target))
    for target, source in {**streams, **links}.items():
        os.symlink(source, _place(target))
    for target in hidden:
        if os.path.isdir(f".{target}"):
            linux.mount("none", f".{target}", "tmpfs", options="size=4k")
    linux.pivot_root(".")
    for target in {mount.target for mount in procfs.mounts()} - {*own, *devices, *writable}:
        kept = linux.NOEXEC if os.statvfs(target).f_flag & os.ST_NOEXEC else 0
        linux.mount("none", target, flags=READ_ONLY | kept)


def _place(target: str) -> str:
    os.makedirs(os.path.dirname(f".{target}"), exist_ok=True)
    return f".{target}"


def _bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    linux.mount(source, target, flags=linux.BIND | linux.RECURSIVE)


def enter_user_namespace() -> None:
    """Enter a new user namespace, and so lose every capability over what lies outside it."""
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(linux.NEWUSER)
    # Never uid 0 inside, which would get its capabilities back at exec.
    maps = {
        "setgroups": "deny",
        "uid_map": f"{uid or 1000} {uid} 1",
        "gid_map": f"{gid or 1000} {gid} 1",
    }
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def drop_capabilities() -> None:
    """Give up all capabilities, and every way to gain one by running a program."""
    with open("/proc/sys/kernel/cap_last_cap") as file:
        for capability in range(int(file.read()) + 1):
            linux.prctl(linux.CAPBSET_DROP, capability)
    linux.prctl(linux.SET_NO_NEW_PRIVS, 1)
    linux.clear_capabilities()


def restrict(limits: Mapping[str, int], seccomp: libseccomp.Filter) -> None:
    """Set resource limits, named like `nofile`, and load the filter of system calls."""
    for name, value in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (value, value))
    seccomp.load()


def execute(program: list[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with the sandbox's program."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve(program[0], program, env)
