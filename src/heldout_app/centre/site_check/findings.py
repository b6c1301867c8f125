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
        return self._lines.get(key, [])

    def get(self, key: str) -> str | None:
        return "\n".join(self._lines[key]).strip() if key in self._lines else None

    def absent(self, key: str) -> bool:
        """Not there, as against there and unreadable."""
        return key in self.lines("absent")

    def mount(self, target: str) -> list[str]:
        """The words of mountinfo's line for what is on top there."""
        found = [w for w in map(str.split, self.lines("mounts")) if w[4:5] == [target]]
        return found[-1] if found else []


@dataclass(frozen=True)
class Finding:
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
    id: str
    setting: str
    why: str
    fix: str
    levels: tuple[Level, ...]
    allow: str | None = None

    def passed(self, detail: str) -> Finding:
        return self._found("passed", detail, (), None)

    def failed(self, detail: str) -> Finding:
        return self._found("failed", detail, self.levels, self.allow)

    def advice(self, detail: str) -> Finding:
        return self._found("failed", detail, (), None)

    def unknown(self, detail: str) -> Finding:
        return self._found("unknown", detail, self.levels, None)

    def holds(self, holds: object, detail: str) -> Finding:
        return self.passed(detail) if holds else self.failed(detail)

    def _found(
        self, status: Status, detail: str, blocks: tuple[Level, ...], allow: str | None
    ) -> Finding:
        words = (self.setting, printable(detail), self.why, self.fix)
        return Finding(self.id, status, *words, self.levels, blocks, allow)
