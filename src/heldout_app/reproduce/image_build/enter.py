"""Builds the build sandbox around itself and starts the program there.

It runs as a bare script, `enter.py IMPORT_PATHS... ORDER`. Standard input is a socket to the
builder, which gets the proxy's listener, writes our id maps, and answers with the environment.
"""

import ctypes
import fcntl
import json
import os
import resource
import signal
import socket
import struct
import sys
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path += sys.argv[1:-1]

from heldout_node import linux
from heldout_simulate.enter import load_filter

_NAMESPACES = linux.NEWUSER | linux.NEWNS | linux.NEWPID | linux.NEWNET
_NAMESPACES |= linux.NEWIPC | linux.NEWUTS | linux.NEWCGROUP
_DEVICES = ("null", "zero", "full", "random", "urandom")
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_SET_FLAGS, _UP = 0x8914, 1
_PROCESSES = 4096
_CHOWN = ["chown", "fchown", "lchown", "fchownat"]


def main(order: dict[str, Any], builder: socket.socket) -> NoReturn:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    linux.unshare(_NAMESPACES)
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    socket.sethostname("build")
    with socket.socket() as listener:
        fcntl.ioctl(listener, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        listener.bind((b"127.0.0.1", 3128))
        socket.send_fds(builder, [b"unshared"], [listener.fileno()])
    env = json.loads(builder.recv(1 << 16))
    # Our new uid cannot walk to these.
    lent = {target: os.open(source, os.O_PATH) for target, source in order["lent"].items()}
    linux.mount(order["root"], order["root"], flags=linux.BIND)
    os.chdir(order["root"])
    if not order["one_id"]:
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    if child := os.fork():
        _wait_for(child)
    signal.pthread_sigmask(signal.SIG_SETMASK, set())
    linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)
    _mount(lent)
    linux.pivot_root(".")
    os.chdir(order["cwd"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[1] < _PROCESSES:
        resource.setrlimit(resource.RLIMIT_NPROC, (_PROCESSES, _PROCESSES))
    if order["one_id"]:  # dpkg and tar stop at an owner who does not exist. No image keeps owners.
        order["seccomp"]["syscalls"].append({"names": _CHOWN, "action": "PRETEND", "args": []})
    load_filter(seccomp, order["seccomp"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    builder.send(b"isolated")
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
    os.execve(order["program"][0], order["program"], env)


def _wait_for(init: int) -> NoReturn:
    """PID 1 is reaped last, so our exit means that nothing in the sandbox still runs."""
    signal.signal(signal.SIGTERM, lambda *_: os.kill(init, signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, set())
    status = os.waitstatus_to_exitcode(os.waitpid(init, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def _mount(lent: dict[str, int]) -> None:
    linux.mount("dev", "dev", "tmpfs", linux.NOSUID, "mode=0755,size=1g")
    for name in _DEVICES:
        os.close(os.open(f"dev/{name}", os.O_CREAT))
        linux.mount(f"/dev/{name}", f"dev/{name}", flags=linux.BIND)
    for name, number in _STREAMS.items():
        os.symlink(f"/proc/self/fd{number}", f"dev/{name}")
    for name in ("shm", "pts"):
        os.mkdir(f"dev/{name}")
    os.chmod("dev/shm", 0o1777)
    linux.mount("proc", "proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
    for target, descriptor in lent.items():
        linux.mount(f"/proc/self/fd/{descriptor}", f".{target}", flags=linux.BIND)
        os.close(descriptor)
        kept = linux.NOEXEC if os.statvfs(f".{target}").f_flag & os.ST_NOEXEC else 0
        flags = linux.REMOUNT | linux.BIND | linux.RDONLY | linux.NOSUID | linux.NODEV
        linux.mount("none", f".{target}", flags=flags | kept)


if __name__ == "__main__":
    control = socket.socket(fileno=0)
    try:
        with open(sys.argv[-1]) as source:
            given = json.load(source)
        main(given, control)
    except OSError as error:
        sys.exit(str(error))
