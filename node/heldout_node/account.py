"""Level `operator`: a job that plays its own prolog and epilog, in namespaces, with no root.

The account holds the site's key, so it could sign anything. The isolation of the model is the same.
"""

import os
import shutil
import signal
from pathlib import Path

from heldout import files, statements
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.policy import Policy
from heldout_node import linux, node_policy, unprivileged
from heldout_node.root.epilog import LAST_CHANCE_SECONDS, epilog
from heldout_node.root.prolog import prolog
from heldout_node.runner import userns
from heldout_node.runner.apptainer import Apptainer
from heldout_node.settings import Accounts, Node, read_policy

SITE_KEY = "site.key"
# Covered in our own mount namespace. Every node has it, and subordinate uids can pass through it.
MEMORY = Path("/tmp")


def job(folder: Path, nonce: str) -> int:
    """Run one job as an ordinary account, from prolog to epilog, and return its status.

    `folder` is the account's own, with the policy and the site's key.
    """
    job_id, name = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
    policy = Policy.parse(read_policy(folder)[1])
    site_key = PrivateKey.from_pem((folder / SITE_KEY).read_bytes())
    if not policy.apptainer:
        raise InputError(f"{folder}/policy.toml names no apptainer. Add its path.")
    runtime = Apptainer(policy.apptainer)
    accounts = userns.enter_as_account()
    linux.private_mounts()
    linux.unshare(linux.NEWPID)  # so that the wipe ends this job's processes, and no others
    linux.mount("heldout", MEMORY, "tmpfs", linux.NOSUID | linux.NODEV, "mode=0755")
    node = _certified(folder, accounts, site_key, policy.site, name)

    def as_init() -> int:
        linux.prctl(linux.SET_PDEATHSIG, signal.SIGKILL)
        linux.mount("proc", "/proc", "proc", linux.NOSUID | linux.NODEV | linux.NOEXEC)
        prolog(node, job_id, nonce, os.geteuid(), os.getegid())
        spool = Path(policy.spool)
        status = _relaying(
            unprivileged.fork(lambda: unprivileged.batch(node, runtime, job_id, nonce, spool))
        )
        return status if epilog(node.job(job_id), node.config, LAST_CHANCE_SECONDS) else 1

    return _relaying(unprivileged.fork(as_init))


def _certified(
    folder: Path, accounts: Accounts, site_key: PrivateKey, site: str, name: str
) -> Node:
    config, key = MEMORY / "config", PrivateKey.generate()
    config.mkdir(mode=0o700)
    shutil.copy(folder / "policy.toml", config)
    if os.path.lexists(folder / node_policy.FILE):
        shutil.copy(folder / node_policy.FILE, config)
    files.write(config / "node.key", key.pem(), 0o600)
    certificate = statements.certify_node(site_key, site=site, node=name, key=key.public)
    files.write(config / "node-cert.json", certificate)
    return Node(config, MEMORY / "state", "operator", accounts)


def _relaying(child: int) -> int:
    """A cancelled job must live long enough to wipe, so the signal only goes down."""
    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
    status = unprivileged.status_of(child)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return status
