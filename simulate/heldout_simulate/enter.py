"""Builds one of the simulator's sandboxes and starts its program there.

The runner starts this as a bare script, `enter.py IMPORT_PATH ORDER`, so it starts quickly.
"""

import ctypes
import errno
import json
import os
import re
import resource
import signal
import sys
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path.append(sys.argv[1])

from heldout_node import linux

_DEVICES = ("null", "zero", "full", "random", "urandom")
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_OPERATORS = ["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"]
_ALLOW = 0x7FFF0000
_ERRNO = 0x50000  # with an errno of 0, the call does nothing and seems to succeed
_ACTIONS = {"SCMP_ACT_ERRNO": _ERRNO | errno.EPERM, "SCMP_ACT_TRACE": 0x7FF00000, "PRETEND": _ERRNO}


def main(order: dict[str, Any]) -> NoReturn:
    linux.unshare(linux.NEWPID)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.exit(status if status >= 0 else 128 - status)
    seccomp = ctypes.CDLL("libseccomp.so.2")
    linux.private_mounts()
    linux.unshare(linux.NEWIPC | linux.NEWUTS)
    ctypes.CDLL(None).sethostname(order["hostname"].encode(), len(order["hostname"]))
    _build_root(order)
    linux.pivot_root(order["root"])
    os.chdir(order["cwd"])
    _drop_privileges(order["uid"], order["gid"])
    for name, value in order["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (value, value))
    load_filter(seccomp, order["seccomp"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve(order["program"][0], order["program"], order["env"])


def _build_root(order: dict[str, Any]) -> None:
    root = order["root"]
    linux.mount("root", root, "tmpfs", linux.NOSUID, "mode=0755,size=1m")
    for target, text in order["files"].items():
        with open(_place(root, target), "x") as file:
            file.write(text)
    for name in _DEVICES:
        _bind(f"/dev/{name}", _place(root, f"/dev/{name}"))
    for name, number in _STREAMS.items():
        os.symlink(f"/proc/self/fd{number}", f"{root}/dev/{name}")
    os.mkdir(f"{root}/proc")
    linux.mount("proc", f"{root}/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    for source, target, _ in order["binds"]:
        _bind(source, _place(root, target))
    for target, source in order["lent"].items():
        if os.path.islink(source):
            os.symlink(os.readlink(source), _place(root, target))
        else:
            _bind(source, _place(root, target))
    for target in order["hidden"]:
        if os.path.isdir(root + target):
            linux.mount("none", root + target, "tmpfs", options="size=4k")
    writable = {"/proc", *(f"/dev/{name}" for name in _DEVICES)}
    writable |= {target for _, target, may_write in order["binds"] if may_write}
    with open("/proc/self/mountinfo", "rb") as table:
        names = [
            re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])
            for line in table
        ]
    for target in map(os.fsdecode, names):
        if f"{target}/".startswith(f"{root}/") and target.removeprefix(root) not in writable:
            kept = linux.NOEXEC if os.statvfs(target).f_flag & os.ST_NOEXEC else 0
            flags = linux.REMOUNT | linux.BIND | linux.RDONLY | linux.NOSUID | linux.NODEV
            linux.mount("none", target, flags=flags | kept)


def _place(root: str, target: str) -> str:
    os.makedirs(os.path.dirname(root + target), exist_ok=True)
    return root + target


def _bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    linux.mount(source, target, flags=linux.BIND | linux.RECURSIVE)


def _drop_privileges(uid: int, gid: int) -> None:
    if uid:
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
        linux.prctl(linux.SET_DUMPABLE, 1)  # or our own /proc files would belong to root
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
    with open("/proc/sys/kernel/cap_last_cap") as file:
        for capability in range(int(file.read()) + 1):
            linux.prctl(linux.CAPBSET_DROP, capability)
    linux.prctl(linux.SET_NO_NEW_PRIVS, 1)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


def load_filter(library: ctypes.CDLL, profile: dict[str, Any]) -> None:
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    for rule in profile["syscalls"]:
        comparisons = (_Comparison * len(rule["args"]))()
        for at, given in enumerate(rule["args"]):
            operator = 1 + _OPERATORS.index(given["op"].removeprefix("SCMP_CMP_"))
            values = given["value"], given.get("valueTwo", 0)
            comparisons[at] = _Comparison(given["index"], operator, *values)
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            action = _ACTIONS[rule["action"]]
            # Other negative numbers are calls that this architecture lacks.
            if number == -1 or (
                number >= 0
                and library.seccomp_rule_add_array(
                    context, action, number, len(comparisons), comparisons
                )
            ):
                raise OSError(f"libseccomp cannot refuse {name}; install a newer one")
    if library.seccomp_load(context):
        raise OSError("the kernel refused the seccomp filter")


if __name__ == "__main__":
    try:
        with open(sys.argv[2]) as source:
            given = json.load(source)
        main(given)
    except OSError as error:
        sys.exit(f"cannot start the sandbox: {error}")
