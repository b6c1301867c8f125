"""Before one of our jobs: mounts node memory, makes the job's key, and signs the node's state."""

import errno
import json
import os
import pwd
import struct
import time
from collections.abc import Iterable
from pathlib import Path

from heldout import files, spool
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_node import linux, procfs, release
from heldout_node.root import attest, deliver
from heldout_node.root.epilog import open_lock
from heldout_node.settings import JobFolder, Node, read_policy

_ACL_VERSION = struct.pack("<I", 2)
_SPOOL_SECONDS = 25


def prolog(
    node: Node, job_id: str, nonce: str, uid: int, gid: int, unmarked: Iterable[str] = ()
) -> None:
    """`unmarked` names jobs that are on the node, whether or not they could leave a marker."""
    policy_text, policy = read_policy(node.config)
    node_key = PrivateKey.from_pem((node.config / "node.key").read_bytes())
    certificate = (node.config / "node-cert.json").read_bytes()
    job = node.job(job_id)
    job.path.mkdir(0o700, parents=True)
    _admit_only(job.path, node.accounts.uids)
    job.memory.mkdir()
    os.close(open_lock(job))  # made now, so that the wipe needs no room for it
    # A job that starts from here on marks our folder itself, so none slips between the two.
    for other in {*unmarked, *(marker.name for marker in node.state.glob("jobs/*"))} - {job_id}:
        (job.path / f"overlap.{other}").touch()
    run_folder = spool.run_folder(Path(policy["spool"]), nonce)
    groups = [gid] if uid == os.geteuid() else os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    # The wipe must not depend on the policy or the directory service, which can change or fail.
    notes = {
        "uids": sorted(node.accounts.uids),
        "mailbox": str(run_folder),
        "as": [uid, gid, groups],
    }
    files.write(job.notes, json.dumps(notes).encode())

    noswap = _mount_memory(job, policy["memory_percent"])
    job_key = PrivateKey.generate()
    job.key.write_bytes(job_key.pem())
    # The folder is handed over last: from then on, any name in it could be a link.
    for path in (job.key, job.memory):
        os.chown(path, node.accounts.uid, node.accounts.gid)

    facts = {
        "certificate": sha256(certificate),
        "level": node.level,
        "nonce": nonce,
        "job": job_id,
        "job_uid": procfs.outer_uid(uid),
        "job_key": job_key.public.text,
        "time": int(time.time()),
        "policy": sha256(policy_text),
        "code": release.running(node.state),
        "memory_noswap": noswap,
        "other_jobs": job.other_jobs(),
        **kernel_facts(),
    }
    subject = {"certificate": sha256(certificate)}
    statement = dsse.sign(node_key, dsse.statement("prolog", subject, facts))
    job.prolog.write_bytes(statement)
    attest.attest(job, node.config, node_key, sha256(statement))
    messages = {"node-cert.json": certificate, "policy.toml": policy_text, "prolog.json": statement}
    # These are not kept for later: without them the job gets no key.
    deliver.send(deliver.address(job, messages), _SPOOL_SECONDS)


def _admit_only(folder: Path, uids: set[int]) -> None:
    """Let these uids list and enter our folder, by an access control list, and nobody else.

    Whoever can reach a mount point can keep the mount busy, whatever the mount's own mode.
    """
    owner, user, group, mask, others = 0x1, 0x2, 0x4, 0x10, 0x20
    entries = [(owner, 0o7, 0), *((user, 0o5, uid) for uid in sorted(uids))]
    entries += [(group, 0, 0), (mask, 0o5, 0), (others, 0, 0)]
    packed = b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_access", _ACL_VERSION + packed)
    except OSError as error:
        raise InputError(
            f"cannot close {folder} to other users ({error.strerror}). It must be on a file "
            "system with access control lists, such as a tmpfs with CONFIG_TMPFS_POSIX_ACL."
        ) from None


def _mount_memory(job: JobFolder, percent: int) -> bool:
    """Mount node memory, for us alone. Returns whether the kernel took `noswap`."""
    options = f"size={percent}%,mode=0700"
    where = (f"heldout-{job.id}", job.memory, "tmpfs", linux.NOSUID | linux.NODEV)
    try:
        linux.mount(*where, f"{options},noswap")
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        linux.mount(*where, options)
        return False
    return True


def kernel_facts(proc: Path = Path("/proc")) -> dict[str, object]:
    def read(name: str) -> str:
        return (proc / name).read_text().strip()

    options = [mount for mount in procfs.mounts() if mount.target == "/proc"][-1].options
    hiding = {"hidepid=2", "hidepid=invisible", "hidepid=4", "hidepid=ptraceable"}
    return {
        "boot": read("sys/kernel/random/boot_id"),
        "kernel": os.uname().release,
        "swap": (proc / "swaps").exists() and len(read("swaps").splitlines()) > 1,
        # A core limit of 0 stops a dump to a file, but not one to a program or a socket.
        "core_dumps": read("sys/kernel/core_pattern").startswith(("|", "@")),
        "processes_hidden": not hiding.isdisjoint(options),
        # The kernel logs the name of a process that crashes.
        "kernel_log_hidden": read("sys/kernel/dmesg_restrict") == "1",
    }
