"""Where a node keeps its files, and whose accounts a run uses."""

import pwd
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.errors import InputError

CONFIG = Path("/etc/heldout")
STATE = Path("/run/heldout")
IDLE_SECONDS = "idle-seconds"  # in CONFIG: how long a job can hold the node with no step
NODE_TPM = "node-tpm.json"  # in CONFIG, if the node was enrolled with its TPM
BASE_IMAGE = "base.sif"  # in an install: the root on which relay and built-in harness run
PART_UIDS = 3  # the fewest subordinate uids that will do
_MOST_UIDS = 64  # enough for a plan with the most services and sandboxes


@dataclass(frozen=True)
class Accounts:
    """The runner's account, and the first of its subordinate ids if it has any."""

    uid: int
    gid: int
    first_uid: int | None
    first_gid: int | None
    subordinate_uids: int = _MOST_UIDS

    @classmethod
    def of(cls, uid: int) -> "Accounts":
        """Look up an account's group and subordinate ids."""
        user = pwd.getpwuid(uid)
        uids, gids = (_range(f"/etc/sub{k}id", user.pw_name, uid) for k in "ug")
        if uids is None or gids is None:
            return cls(uid, user.pw_gid, None, None)
        return cls(uid, user.pw_gid, uids.start, gids.start, min(len(uids), _MOST_UIDS))

    @property
    def uids(self) -> set[int]:
        """Every uid that a run's processes can have."""
        first = self.first_uid
        return {self.uid, *(range(first, first + self.subordinate_uids) if first else ())}


def _range(path: str, name: str, uid: int) -> range | None:
    lines = Path(path).read_text().split() if Path(path).exists() else []
    for owner, first, count in (line.split(":") for line in lines if line.count(":") == 2):
        if owner in (name, str(uid)) and int(count) >= PART_UIDS:
            return range(int(first), int(first) + int(count))
    return None


@dataclass(frozen=True)
class Node:
    """A node's folders, level and accounts."""

    config: Path  # policy.toml, node.key and node-cert.json
    state: Path
    level: str
    accounts: Accounts

    @classmethod
    def installed(cls) -> "Node":
        """Describe this node as a centre installed it. Raises `InputError` for a bad runner."""
        runner = read_policy(CONFIG)[1]["runner"]
        accounts = Accounts.of(pwd.getpwnam(runner).pw_uid)
        # The epilog ends every process of these uids.
        if 0 in accounts.uids or accounts.first_uid is None:
            raise InputError(f"{runner} must be an unprivileged account with subordinate ids")
        return cls(CONFIG, STATE, "centre", accounts)

    def job(self, job_id: str) -> "JobFolder":
        return JobFolder(self.state, job_id)


def read_policy(config: Path) -> tuple[bytes, dict[str, Any]]:
    """Return the bytes of policy.toml, and its unchecked contents."""
    data = (config / "policy.toml").read_bytes()
    return data, tomllib.loads(data.decode())


class JobFolder:
    """Root's notes on one of our jobs. The runner can write only inside `memory`."""

    def __init__(self, state: Path, job_id: str) -> None:
        if not re.fullmatch(r"[0-9]{1,20}", job_id):
            raise InputError("not a job id")
        self.id = job_id
        self.path = path = state / "runs" / job_id
        self.prolog = path / "prolog.json"
        self.attestation = path / "attestation.json"
        self.event_log = path / "event-log"
        self.notes = path / "notes.json"
        self.memory = path / "memory"
        self.key = self.memory / "job.key"
        self.run_digest = self.memory / "run.sha256"

    def other_jobs(self) -> list[str]:
        """Every job that the node has seen beside this one."""
        return sorted(marker.suffix[1:] for marker in self.path.glob("overlap.*"))
