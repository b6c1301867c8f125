"""A compute node: namespaces of its own, with slurmd in them."""

import os
import pwd
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout_node import linux
from heldout_simulate.lab import etc, kernel, layout, network, processes, site, tpm
from heldout_simulate.lab.cgroups import Cgroups

_DONE = b"\0"
_ON = f"""\
#!/bin/sh
# on NODE COMMAND...: run a command as root on a compute node.
read -r pid <"{layout.PIDS}/$1.pid" || exit 2
shift
exec /usr/bin/nsenter --target "$pid" --mount --net --pid --uts --ipc -- "$@"
"""


def start(
    site_key: PrivateKey | None,
    disks: Path,
    cgroups: Cgroups | None,
    maker: tpm.Maker | None = None,
) -> None:
    """Start every node. Each gets a folder under `disks` for its /tmp. A bare one has no key."""
    etc.write(layout.BIN / "on", _ON, 0o755)
    for node in layout.NODES:
        _start(node, site_key, disks / node, cgroups, maker)


def _start(
    node: str,
    site_key: PrivateKey | None,
    disk: Path,
    cgroups: Cgroups | None,
    maker: tpm.Maker | None,
) -> None:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            pid = kernel.fork_init()
            if pid == 0:
                processes.live(
                    lambda: _boot(node, site_key, disk, cgroups, maker, theirs), theirs.fileno()
                )
        _await_step(node, ours)
        network.plug_in(node, pid)
        ours.sendall(_DONE)
        _await_step(node, ours)
    etc.write(layout.PIDS / f"{node}.pid", f"{pid}\n")


def _await_step(node: str, line: socket.socket) -> None:
    answer = line.recv(4096)
    if answer != _DONE:
        raise InputError(f"node {node}: {os.fsdecode(answer) or 'its first process ended'}")


def _boot(
    node: str,
    site_key: PrivateKey | None,
    disk: Path,
    cgroups: Cgroups | None,
    maker: tpm.Maker | None,
    login: socket.socket,
) -> NoReturn:
    os.setsid()
    kernel.become_host(etc.proc_options() if site_key else "")
    socket.sethostname(node)
    if cgroups:
        cgroups.enter(node)
    tmpfiles = etc.shipped_lines("tmpfiles.conf") if site_key else []
    if site_key:
        site.configure_node(node, site_key)
    _mount_scratch(disk)  # which may hide our own files
    for _, folder, mode, *_ in map(str.split, tmpfiles):
        Path(folder).mkdir(int(mode, 8))
    if maker:
        tcti = tpm.plug_in(maker, pwd.getpwnam(layout.RUNNER_ACCOUNT).pw_gid if site_key else 0)
        if site_key:
            site.enrol_tpm(tcti, site_key)
    kernel.share_mounts()
    login.sendall(_DONE)
    login.recv(1)
    network.bring_up("eth0", layout.NODES[node])
    processes.system("slurmd")
    login.sendall(_DONE)
    _be_init()


def _mount_scratch(disk: Path) -> None:
    for name in ("tmp", "var/tmp"):
        (disk / name).mkdir(parents=True)
        (disk / name).chmod(0o1777)
    os.chdir(disk)  # It lies in a folder that is about to be covered.
    # An installed heldout is on a cluster's shared file system, even if ours lies in /tmp.
    ours = [Path(sys.prefix), *(Path(folder) for folder in sys.path if _holds_ours(Path(folder)))]
    with kernel.keeping(ours):
        for name in ("tmp", "var/tmp"):
            kernel.bind(Path(name), Path("/", name))
    os.chdir("/")
    kernel.mount("tmpfs", Path("/dev/shm"), "mode=1777", linux.NOSUID | linux.NODEV)
    with kernel.keeping([layout.SHARED, layout.MUNGE]):
        kernel.mount("tmpfs", Path("/run"), "mode=755", linux.NOSUID | linux.NODEV)


def _holds_ours(folder: Path) -> bool:
    return folder.is_absolute() and any(folder.glob("heldout*/__init__.py"))


def _be_init() -> NoReturn:
    """Reap orphans. On SIGHUP start slurmd again, with the node's namespaces and cgroups."""
    while True:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if signal.sigwait({signal.SIGCHLD, signal.SIGHUP}) == signal.SIGHUP:
            with suppress(InputError):  # its log says why
                processes.system("slurmd")
