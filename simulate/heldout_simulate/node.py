"""One simulated node, which lives for one job: the real prolog, runner and epilog in namespaces.

Its PID 1 stands in for slurmd. When that ends, the kernel ends whatever is left.
"""

import errno
import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from heldout import files
from heldout.formats.policy import Policy
from heldout_node import linux, unprivileged
from heldout_node.root.epilog import LAST_CHANCE_SECONDS, epilog
from heldout_node.root.prolog import prolog
from heldout_node.runner import userns
from heldout_node.settings import Accounts, Node, read_policy
from heldout_simulate import site
from heldout_simulate.runtime import Namespaces

_ROOTS_FIRST_UID = 1_900_000_000  # above the ranges that accounts and container tools are given
_KILL_WAIT = 10
_FAILED = b'["FAILED", "1:0"]'
_CONFIG, _STATE, _JOB = Path("/run/config"), Path("/run/heldout"), Path("/run/job")


def main(job: Path) -> None:
    os.umask(0o022)
    order = json.loads((job / "job.json").read_text())
    config = job.parent.parent
    policy = Policy.parse(read_policy(config)[1])
    listeners = site.listen(policy.probes)
    runtime = Namespaces([Path(path) for path in order["unsquashfs"]])
    accounts = _become_root()
    linux.private_mounts()
    linux.unshare(linux.NEWPID)
    _private_run({_CONFIG: config, _JOB: job, Path(policy.spool): Path(order["spool"])})
    node = Node(_CONFIG, _STATE, "simulated", accounts)

    def as_init() -> int:
        for listener in listeners:
            listener.close()
        linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
        prolog(node, order["id"], job.name, 0, 0)
        batch = unprivileged.fork(
            lambda: unprivileged.batch(node, runtime, order["id"], job.name, Path(policy.spool))
        )
        ending = _supervise(batch, order["seconds"])
        epilog(node.job(order["id"]), node.config, LAST_CHANCE_SECONDS)
        _note_ending(json.dumps(ending).encode())
        return 0

    if os.waitstatus_to_exitcode(os.waitpid(unprivileged.fork(as_init), 0)[1]) > 0:
        files.write(_JOB / "ended.json", _FAILED)


def _note_ending(ending: bytes) -> None:
    """Wait out a full disk, as for the spool: a job with no ending counts as a failed node."""
    deadline = time.monotonic() + LAST_CHANCE_SECONDS
    while True:
        try:
            return files.write(_JOB / "ended.json", ending)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _become_root() -> Accounts:
    """With more uids where this account can have them, and otherwise with none."""
    if os.geteuid() == 0:
        everyone = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
        first = _ROOTS_FIRST_UID if everyone else None
        return Accounts(0, 0, first, first)
    if shutil.which("newuidmap", path="/usr/bin:/bin"):
        with suppress(KeyError):
            return userns.enter(Accounts.of(os.getuid()))
    return userns.enter(Accounts(os.getuid(), os.getgid(), None, None))


def _private_run(folders: dict[Path, Path]) -> None:
    resolver = Path("/etc/resolv.conf")
    target, text = resolver.resolve(), resolver.read_bytes() if resolver.exists() else b""
    held = {place: os.open(folder, os.O_PATH) for place, folder in folders.items()}
    linux.mount("run", "/run", "tmpfs", options="mode=0755")
    for place, descriptor in held.items():
        place.mkdir(parents=True)
        linux.mount(f"/proc/self/fd/{descriptor}", place, flags=linux.BIND | linux.RECURSIVE)
        os.close(descriptor)
    if target.is_relative_to("/run"):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(text)
    if (hosts := Path("/etc/hosts")).exists():
        line = f"\n{site.PROBE_ADDRESS} {site.PROBE_NAME}\n"
        Path("/run/hosts").write_bytes(hosts.read_bytes() + line.encode())
        linux.mount("/run/hosts", hosts, flags=linux.BIND)


def _supervise(batch: int, seconds: int) -> tuple[str, str]:
    """Wait for the job, and end it as Slurm would. Returns its state and exit code."""
    deadline, state = time.monotonic() + seconds, None
    handle = os.pidfd_open(batch)
    while not select.select([handle], [], [], 0.05)[0]:
        overdue = time.monotonic() > deadline
        if state and overdue:
            os.kill(batch, signal.SIGKILL)
        elif not state and (overdue or (_JOB / "cancel").exists()):
            state, deadline = "TIMEOUT" if overdue else "CANCELLED", time.monotonic() + _KILL_WAIT
            os.kill(batch, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(batch, 0)[1])
    return state or ("FAILED" if status else "COMPLETED"), f"{max(status, 0)}:{max(-status, 0)}"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if unprivileged.reporting(lambda: main(folder)):
        files.write(folder / "ended.json", _FAILED)
