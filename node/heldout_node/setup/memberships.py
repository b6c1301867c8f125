"""Puts the runner's account into groups that a node already has, such as video and render."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from heldout.errors import InputError
from heldout_node.setup import tables

_TABLES = ("/etc/group", "/etc/gshadow")  # in both, a line's fourth field lists the members


@dataclass(frozen=True)
class Member:
    """One name on one group's line. An install's record holds it as TABLE:GROUP:USER."""

    table: str
    group: str
    user: str

    @classmethod
    def parse(cls, text: str) -> "Member":
        return cls(*str(text).split(":"))

    def __str__(self) -> str:
        return f"{self.table}:{self.group}:{self.user}"

    def row(self, text: str) -> list[str] | None:
        """Return the fields of the group's line in the table's text, if it has one."""
        rows = (line.split(":") for line in text.split("\n"))
        return next((row for row in rows if len(row) == 4 and row[0] == self.group), None)

    def listed(self, text: str) -> bool:
        row = self.row(text)
        return row is not None and self.user in row[3].split(",")

    def edited(self, text: str, add: bool) -> str:
        """Return the table's text with the user added to the group, or taken out of it."""
        if not (row := self.row(text)):
            return text
        names = [name for name in row[3].split(",") if name not in ("", self.user)]
        if add:
            names.append(self.user)
        lines = text.split("\n")
        lines[lines.index(":".join(row))] = ":".join([*row[:3], ",".join(names)])
        return "\n".join(lines)


def wanted(rendered: Path, read: Callable[[str], str], ours: list[str]) -> list[str]:
    """Return the memberships that the rendered folder needs, but for those that the site made.

    `read` gives a table's text, and `ours` are those that an earlier install added.
    """
    found = []
    for user, group in tables.sysusers(rendered, "m"):
        for member in (Member(table, group, user) for table in _TABLES):
            text = read(member.table)
            row = member.row(text)
            if member.table == "/etc/group" and not row:
                raise InputError(
                    f"/etc/group has no group {group}. Take it out of gpu_groups in the site file, "
                    "or for tpm_group install tpm2-tools. "
                    f"If the group is in your directory, add {user} to it there."
                )
            if row and (str(member) in ours or not member.listed(text)):
                found.append(str(member))
    return found
