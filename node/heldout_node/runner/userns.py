"""The user namespace in which the runner may make namespaces and act as its subordinate uids."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from heldout.errors import InputError
from heldout_node import linux
from heldout_node.settings import Accounts


def enter(accounts: Accounts) -> Accounts:
    """Become uid 0 of a new user namespace. Subordinate ids keep their numbers inside it."""
    uid, gid, first_uid, first_gid = (
        os.getuid(),
        os.getgid(),
        accounts.first_uid,
        accounts.first_gid,
    )
    if first_uid is None:
        _map_alone(0, 0)
    else:
        # The setuid helpers must start outside the namespace, and run once it exists.
        count = accounts.subordinate_uids
        script = (
            f"read go && newuidmap {os.getpid()} 0 {uid} 1 {first_uid} {first_uid} {count} "
            f"&& newgidmap {os.getpid()} 0 {gid} 1 {first_gid} {first_gid} 1"
        )
        with subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={"PATH": "/usr/bin:/bin"},
        ) as helper:
            _unshare()
            helper.communicate(b"\n")
        if helper.returncode:
            raise InputError("newuidmap refused the account's range in /etc/subuid or /etc/subgid")
    return replace(accounts, uid=0, gid=0)


def enter_as_account() -> Accounts:
    """Enter a user namespace as an ordinary account, and return the ids that the run may use.

    With no subordinate ids we keep our uid, so that whatever we start loses our capabilities.
    """
    accounts = Accounts.of(os.getuid())
    if accounts.first_uid and shutil.which("newuidmap", path="/usr/bin:/bin"):
        return enter(accounts)
    uid, gid = os.getuid(), os.getgid()
    _map_alone(uid, gid)
    return Accounts(uid, gid, None, None)


def _map_alone(inner_uid: int, inner_gid: int) -> None:
    uid, gid = os.getuid(), os.getgid()
    _unshare()
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{inner_uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{inner_gid} {gid} 1")


def _unshare() -> None:
    try:
        linux.unshare(linux.NEWUSER)
    except OSError as error:
        raise InputError(
            f"this host refuses user namespaces ({error.strerror}). Check the settings "
            "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns"
        ) from None
