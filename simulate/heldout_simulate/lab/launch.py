"""The host's side of the lab: start it, wait for it, and leave nothing behind."""

import contextlib
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from heldout.errors import InputError
from heldout_images import tools
from heldout_simulate.lab import kernel, login, microvm, processes, site, software
from heldout_simulate.lab.cgroups import Cgroups
from heldout_simulate.lab.machine import Machine
from heldout_simulate.lab.tpm import Maker

# Waits for the end of its input. If we were killed, the lab's last writers may still be ending.
# Its arguments are the lab's cgroups, if it has any, and last the scratch folder.
_REMOVE = """read -r _
remove() {
    while [ $# -gt 1 ]; do
        [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} + || busy=1
        shift
    done
    rm -rf -- "$1" && [ -z "$busy" ]
}
remove "$@" || { sleep 2; remove "$@"; }"""


def run(
    command: Sequence[str],
    site_file: Path,
    site_key_file: Path,
    bare: bool = False,
    accounting: bool = False,
    cgroups: bool = False,
    tpm_maker: Maker | None = None,
    machine: Machine | None = None,
) -> int:
    """Run `command` on the login node of a new lab, and return its status as a shell would.

    Inside the lab, and only there, `site_file` describes the lab. The key certifies its nodes.
    With `tpm_maker`, each node has a software TPM. With `machine` too, that is the only node.
    Call this from a program with one thread: it forks.
    """
    if os.geteuid() != 0:
        raise InputError("the lab needs root, to make its own accounts and mounts. Use sudo.")
    if not command or not command[0]:
        raise InputError("name a command to run in the lab, such as `heldout lab -- bash`.")
    if not site_file.is_file():
        raise InputError(f"{site_file} is missing. Make a home with `heldout init`.")
    site_key = site.read_key(site_key_file)
    programs = software.fetch(accounting, with_tpm=tpm_maker is not None)
    nested = Cgroups.named(f"heldout-lab-{secrets.token_hex(4)}") if cgroups else None
    with _signals_held(), _scratch(nested) as scratch, _terminal_kept():
        lab = login.Lab(
            programs,
            scratch,
            site_file.resolve(),
            site_key,
            bare,
            accounting,
            nested,
            tpm_maker,
            machine,
        )
        with microvm.fetching_on_request(scratch / "shared"):
            return _run(lab, command)


def _run(lab: login.Lab, command: Sequence[str]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile() as errors, open(os.pidfd_open(os.getpid()), "rb") as caller:

        def first_process() -> int:
            kernel.die_with_parent()
            already_ended, _, _ = select.select([caller], [], [], 0)
            return 1 if already_ended else login.main(lab, command)

        try:
            pid = kernel.fork_init()
        except OSError as error:
            raise _not_started(str(error)) from error
        if pid == 0:
            processes.live(first_process, errors.fileno())
        status = processes.supervise(pid)
        errors.seek(0)
        if cause := errors.read():
            raise _not_started(os.fsdecode(cause))
    return status


def _not_started(cause: str) -> InputError:
    return InputError(
        f"the lab did not start: {cause}\nThe lab needs a Debian host where root may make "
        "namespaces, with overlayfs, bridges and /dev/fuse."
    )


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, processes.WATCHED)
    try:
        yield
    finally:
        while signal.sigtimedwait(processes.STOPS, 0):
            pass  # What they asked for has happened.
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _scratch(cgroups: Cgroups | None) -> Iterator[Path]:
    """A folder on disk. Another process removes it and the cgroups, even if we are killed."""
    folder = tempfile.mkdtemp(prefix="heldout-lab-", dir="/var/tmp")
    with subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE, "sh", *(cgroups.folders.values() if cgroups else ()), folder],
        cwd="/",
        env={"PATH": tools.SYSTEM_PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield Path(folder)


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """A shell in the lab takes the terminal, and cannot name our process group to give it back."""
    try:
        ours = os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        ours = False
    try:
        yield
    finally:
        if ours:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
            with contextlib.suppress(OSError):
                os.tcsetpgrp(0, os.getpgrp())
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
