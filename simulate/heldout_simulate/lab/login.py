"""Process 1 of the login node: brings the cluster up, and runs the caller's command."""

import os
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout_images import tools
from heldout_node import linux
from heldout_simulate.lab import (
    accounting,
    etc,
    kernel,
    layout,
    machine,
    microvm,
    network,
    nodes,
    processes,
    site,
    slurm,
    software,
)
from heldout_simulate.lab.cgroups import Cgroups
from heldout_simulate.lab.machine import Machine
from heldout_simulate.lab.tpm import Maker

_LOG_LINES = 8


@dataclass(frozen=True)
class Lab:
    """What a lab is made from. `scratch` is an empty folder on the host's disk."""

    programs: software.Software
    scratch: Path
    site_file: Path
    site_key: PrivateKey
    bare: bool = False  # Slurm and Apptainer, and nothing of ours
    accounting: bool = False  # with slurmdbd and MariaDB
    cgroups: Cgroups | None = None  # for Slurm's cgroup plugins
    tpm_maker: Maker | None = None  # with one, each node has a software TPM
    machine: Machine | None = None  # with one, and a maker, it is the only node


def main(lab: Lab, command: Sequence[str]) -> int:
    """Bring the lab up around this process, and return the command's status."""
    folder, umask = Path.cwd(), os.umask(0o022)
    _boot(lab)
    os.chdir(folder)
    os.umask(umask)
    if stops := signal.sigpending() & processes.STOPS:
        return 128 + int(min(stops))
    try:
        pid = processes.start(command)
    except OSError as error:
        print(f"heldout: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    return processes.supervise(pid)


def _boot(lab: Lab) -> None:
    kernel.become_host()
    socket.sethostname(layout.LOGIN)
    for name in ("layers", "shared"):
        (lab.scratch / name).mkdir(exist_ok=True)
        (lab.scratch / name).chmod(0o755)
    with kernel.keeping(_callers_folders(lab)):
        # Compiling the node code starts a pool of processes, which may wait for this signal.
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        software.mount(lab.programs, lab.scratch / "layers", lab.bare)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        kernel.mount("tmpfs", Path("/run"), "mode=755", linux.NOSUID | linux.NODEV)
    kernel.bind(lab.scratch / "shared", layout.SHARED)
    kernel.bind(lab.programs.node_runtime / "python", layout.PYTHON, read_only=True)
    microvm.lend_cache()
    etc.configure(lab.bare)
    for folder in (layout.LOG, layout.PIDS, layout.SPOOL):
        folder.mkdir()
    if not lab.bare:
        shutil.chown(layout.SPOOL, layout.JOB_ACCOUNT, layout.JOB_ACCOUNT)
        site.configure_login(lab.site_file, lab.site_key, lab.tpm_maker, bool(lab.machine))
    parties = shlex.join([sys.executable, "-m", "heldout_simulate.lab.parties"])
    etc.write(layout.BIN / "parties", f"#!/bin/sh\nexec {parties}\n", 0o755)
    network.start_bridge()
    network.start_listeners()
    try:
        _start_daemons(lab)
    except InputError as error:
        raise InputError(f"{error}{_log_ends()}") from error


def _start_daemons(lab: Lab) -> None:
    slurm.start_munge()
    if lab.accounting:
        accounting.start(lab.programs.packages)
    more_settings = accounting.SLURM_CONF if lab.accounting else ""
    slurm.start_controller(lab.bare, more_settings, lab.cgroups, bool(lab.machine))
    if lab.machine and lab.tpm_maker:
        machine.start(lab.machine, lab.site_key, lab.tpm_maker)
        slurm.wait_for_nodes(local=0)
        return
    nodes.start(
        None if lab.bare else lab.site_key, lab.scratch / "disks", lab.cgroups, lab.tpm_maker
    )
    slurm.wait_for_nodes()


def _log_ends() -> str:
    """The last lines of each daemon's log, since the logs go when the lab does."""
    text = ""
    for log in sorted(layout.LOG.iterdir()):
        if lines := log.read_text(errors="replace").splitlines()[-_LOG_LINES:]:
            text += "\n  ".join([f"\n{log.name} ends:", *lines])
    return text


def _callers_folders(lab: Lab) -> set[Path]:
    """Folders that must stay the real ones, should they lie in one that the lab covers."""
    named = [os.environ.get(name, "/") for name in ("HOME", "TMPDIR", "XDG_RUNTIME_DIR")]
    folders = [Path.cwd(), lab.site_file.parent, tools.cache(), *map(Path, [sys.prefix, *named])]
    covered = {Path("/run"), *lab.programs.overlays()}
    kept = {folder.resolve() for folder in folders} - covered
    for folder in kept:
        if any(map(folder.is_relative_to, layout.REPLACED)):
            raise InputError(f"it has its own {folder}. Keep your folder and your home elsewhere.")
    return kept
