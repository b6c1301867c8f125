"""Builds the build sandbox around itself and starts the program there.

It runs as a bare script, `enter.py IMPORT_PATHS... ORDER`. Standard input is a socket to the
builder, which gets the proxy's listener, writes our id maps, and answers with the environment.
"""

import json
import os
import resource
import signal
import socket
import sys
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path += sys.argv[1:-1]

from heldout_node import libseccomp, linux, netlink, sandbox_builder

_PROCESSES = 4096
_CHOWN = ["chown", "fchown", "lchown", "fchownat"]


def main(order: dict[str, Any], builder: socket.socket) -> NoReturn:
    """Run the order's program as uid 0 of its root folder, in namespaces of its own."""
    if order["one_id"]:  # dpkg and tar stop at an owner who does not exist. No image keeps owners.
        order["seccomp"]["syscalls"].append({"names": _CHOWN, "action": "PRETEND", "args": []})
    seccomp = libseccomp.Filter(order["seccomp"])
    linux.unshare(linux.NEWUSER | linux.NEWNET | linux.NEWIPC | linux.NEWUTS | linux.NEWCGROUP)
    linux.private_mounts()
    linux.sethostname("build")
    netlink.bring_up_loopback()
    with socket.socket() as listener:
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
    sandbox_builder.become_init()
    _mount_dev()
    binds = {target: f"/proc/self/fd/{descriptor}" for target, descriptor in lent.items()}
    sandbox_builder.enter_root(binds=binds, writable=["/", "/dev"])
    for descriptor in lent.values():
        os.close(descriptor)
    limits = {"core": 0}
    if not 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[1] < _PROCESSES:
        limits["nproc"] = _PROCESSES
    sandbox_builder.restrict(limits, seccomp)
    os.chdir(order["cwd"])
    builder.send(b"isolated")
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
    sandbox_builder.execute(order["program"], env)


def _mount_dev() -> None:
    linux.mount("dev", "dev", "tmpfs", linux.NOSUID, "mode=0755,size=1g")
    for name in ("shm", "pts"):
        os.mkdir(f"dev/{name}")
    os.chmod("dev/shm", 0o1777)


if __name__ == "__main__":
    control = socket.socket(fileno=0)
    try:
        with open(sys.argv[-1]) as source:
            given = json.load(source)
        main(given, control)
    except OSError as error:
        sys.exit(str(error))
