"""The lines that a node's own tables need: accounts, subordinate ids and /proc."""

import grp
import pwd
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heldout.errors import InputError

Lines = dict[str, list[str]]
_NO_LOGIN = re.compile(r"/(nologin|false)$")


def wanted(rendered: Path, others: Callable[[str], list[str]], live: bool) -> Lines:
    """Return the lines that the rendered folder needs in the node's tables of accounts.

    `others` gives a table's lines but for ours. A `live` node's directory is asked too.
    """
    lines: Lines = {}

    def rows(table: str) -> list[list[str]]:
        return [line.split(":") for line in others(table) if line.count(":") >= 2]

    for name, number, comment, home, shell in sysusers(rendered, "u"):
        if number == "-":
            continue
        if any(row[0] == name and not _NO_LOGIN.search(row[-1]) for row in rows("/etc/passwd")):
            raise InputError(
                f"somebody can log in as {name}, and every wipe ends that account's processes. "
                "Give runner a new name in the site file."
            )
        users = {(row[0], row[2]) for row in rows("/etc/passwd")}
        groups = {(row[0], row[2]) for row in rows("/etc/group")}
        if live:
            _ask_directory(name, int(number), users, groups)
        for table, known, entry in (
            ("/etc/passwd", users, f"{name}:x:{number}:{number}:{comment}:{home}:{shell}"),
            ("/etc/group", groups, f"{name}:x:{number}:"),
        ):
            for other, its_number in known:
                if (other == name) != (its_number == number):
                    raise InputError(
                        f"{name} is to have the number {number}, but {table} or the directory "
                        f"has {other} as {its_number}. Change runner or runner_id in the site file."
                    )
            if (name, number) not in known:
                lines.setdefault(table, []).append(entry)
        for table, shadow, entry in (
            ("/etc/passwd", "/etc/shadow", f"{name}:*:::::::"),
            ("/etc/group", "/etc/gshadow", f"{name}:!::"),
        ):
            if table in lines and others(shadow) and name not in (r[0] for r in rows(shadow)):
                lines.setdefault(shadow, []).append(entry)

    [line] = _of(rendered / "subuid")
    name, first, count = line.split(":")
    ours = range(int(first), int(first) + int(count))
    for table in ("/etc/subuid", "/etc/subgid"):
        for row in rows(table):
            if ":".join(row) != line and row[1].isdigit() and row[2].isdigit():
                start, end = int(row[1]), int(row[1]) + int(row[2])
                if row[0] == name or (start < ours.stop and ours.start < end):
                    raise InputError(
                        f"{table} has {':'.join(row)}, which clashes with {line}. Remove it, or "
                        "change first_subordinate_id in the site file."
                    )
        if line not in others(table):
            lines[table] = [line]
    for row in rows("/etc/passwd"):
        if row[2].isdigit() and int(row[2]) in ours:
            raise InputError(f"{row[0]} has a uid within {line}. Change first_subordinate_id.")

    for line in _of(rendered / "fstab"):
        mounts = (other.partition("#")[0].split() for other in others("/etc/fstab"))
        theirs = [set(",".join(words[3:4]).split(",")) for words in mounts if "/proc" in words[1:2]]
        needed = {option for option in line.split()[3].split(",") if "=" in option}
        if not theirs:
            lines["/etc/fstab"] = [line]
        elif not all(needed <= options for options in theirs):
            raise InputError(
                f"/etc/fstab already mounts /proc. Give it the options of `{line}`, or set "
                "hide_processes = false in the site file."
            )
    return lines


def sysusers(rendered: Path, kind: str) -> list[list[str]]:
    """Return the fields of the rendered accounts (`kind` "u") or group memberships ("m")."""
    entries = map(shlex.split, _of(rendered / "sysusers.conf"))
    return [fields for first, *fields in entries if first == kind]


def _ask_directory(
    name: str, number: int, users: set[tuple[str, str]], groups: set[tuple[str, str]]
) -> None:
    """Add who else has this name or number. An exact match may be our own earlier line."""
    for known, ask in (
        (users, lambda: pwd.getpwnam(name)),
        (users, lambda: pwd.getpwuid(number)),
        (groups, lambda: grp.getgrnam(name)),
        (groups, lambda: grp.getgrgid(number)),
    ):
        with suppress(KeyError):
            entry = ask()
            if (entry[0], entry[2]) != (name, number):
                known.add((str(entry[0]), str(entry[2])))


def _of(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
