"""What the check is given, and what it says of one condition."""

from dataclasses import dataclass
from typing import Literal

from heldout.formats.base import LEVELS, Level, printable

Status = Literal["passed", "failed", "unknown"]

EVERY: tuple[Level, ...] = tuple(LEVELS)
CLUSTER: tuple[Level, ...] = ("operator", "centre")
CENTRE: tuple[Level, ...] = ("centre",)


class Facts:
    """The output of facts.sh."""

    def __init__(self, text: str) -> None:
        self._lines: dict[str, list[str]] = {}
        for line in text.split("\n"):
            key, _, value = line.partition(" ")
            self._lines.setdefault(key, []).append(value)

    def lines(self, key: str) -> list[str]:
        """Return each line that the script printed for this key."""
        return self._lines.get(key, [])

    def get(self, key: str) -> str | None:
        """Return the key's lines as one text, or None if it printed none."""
        return "\n".join(self._lines[key]).strip() if key in self._lines else None

    def absent(self, key: str) -> bool:
        """Whether the thing does not exist, as against existing and being unreadable."""
        return key in self.lines("absent")

    def mount(self, target: str) -> list[str]:
        """Return the words of mountinfo's line for the topmost mount at `target`, if any."""
        found = [w for w in map(str.split, self.lines("mounts")) if w[4:5] == [target]]
        return found[-1] if found else []


@dataclass(frozen=True)
class Finding:
    """The result of checking one condition."""

    id: str
    status: Status
    setting: str
    detail: str
    why: str
    fix: str
    levels: tuple[Level, ...]  # those that the condition concerns
    blocks: tuple[Level, ...]  # empty for a pass, and for advice
    allow: str | None  # the word in a dataset's terms that admits this failure


@dataclass(frozen=True)
class Condition:
    """Something that certain levels need, with its reason and its fix. It makes findings."""

    id: str
    setting: str
    why: str
    fix: str
    levels: tuple[Level, ...]
    allow: str | None = None

    def passed(self, detail: str) -> Finding:
        return self._found("passed", detail, (), None)

    def failed(self, detail: str) -> Finding:
        """Report a failure that blocks the condition's levels, unless terms allow it."""
        return self._found("failed", detail, self.levels, self.allow)

    def advice(self, detail: str) -> Finding:
        """Report a failure that blocks no level."""
        return self._found("failed", detail, (), None)

    def unknown(self, detail: str) -> Finding:
        """Report that the condition could not be checked, which blocks its levels."""
        return self._found("unknown", detail, self.levels, None)

    def holds(self, holds: object, detail: str) -> Finding:
        """Report a pass if `holds` is true, and otherwise a failure."""
        return self.passed(detail) if holds else self.failed(detail)

    def _found(
        self, status: Status, detail: str, blocks: tuple[Level, ...], allow: str | None
    ) -> Finding:
        words = (self.setting, printable(detail), self.why, self.fix)
        return Finding(self.id, status, *words, self.levels, blocks, allow)
