"""The groups that may use the partition. Slurm limits a partition to groups, and not to users."""

import grp
import os
import pwd
import re
from contextlib import suppress

from heldout.errors import InputError
from heldout_app.centre.centre_file import GROUP_NAME, Centre

_ADVICE = "Give the submitting accounts a group of their own, and name it in slurm.groups."


def allowed(centre: Centre) -> list[str]:
    """Return the site file's groups, or else one for each user."""
    return list(dict.fromkeys(centre.slurm.groups or map(_default_group, centre.users)))


def faults(centre: Centre) -> list[str]:
    """Say where this host's accounts show that those groups would not admit just the users."""
    groups = allowed(centre)
    admitted = {user for group in groups for user in _listed_members(group)}
    said = []
    if others := sorted(admitted - {*centre.users, "root"}):
        said.append(
            f"the partition will admit {', '.join(groups)}, and so also {', '.join(others[:5])}"
            f"{' and others' if others[5:] else ''}. {_ADVICE}"
        )
    for user in centre.users:
        if not (its_groups := _groups_of(user)):
            said.append(
                f"this host does not know {user}. Slurm will refuse that account's jobs unless it "
                f"is in {' or '.join(groups)}. If it is not, set slurm.groups."
            )
        elif not set(its_groups) & set(groups):
            said.append(f"Slurm will refuse {user}, who is not in {' or '.join(groups)}. {_ADVICE}")
    return said


def _default_group(user: str) -> str:
    """The group of the user's own name, unless this host shows that they are not in it."""
    groups = _groups_of(user)
    if not groups or user in groups:
        return user
    if not re.fullmatch(GROUP_NAME, groups[0], re.ASCII):
        raise InputError(f"slurm.conf cannot name {user}'s group, {groups[0]!r}. {_ADVICE}")
    return groups[0]


def _groups_of(user: str) -> list[str]:
    """A user's groups, the primary one first. An unknown user has none."""
    try:
        primary = pwd.getpwnam(user).pw_gid
    except KeyError:
        return []
    names = []
    for number in (primary, *os.getgrouplist(user, primary)):
        with suppress(KeyError):
            names.append(grp.getgrgid(number).gr_name)
    return names


def _listed_members(name: str) -> set[str]:
    """A directory may list only some of them."""
    try:
        group = grp.getgrnam(name)
    except KeyError:
        return set()
    return {*group.gr_mem, *(u.pw_name for u in pwd.getpwall() if u.pw_gid == group.gr_gid)}
