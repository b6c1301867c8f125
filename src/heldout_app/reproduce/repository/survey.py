"""The repository's text, and what has been learnt from it so far."""

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heldout import bounded_toml, files

_MAX_BYTES = 32 << 20
_MAX_LINES = 200_000
_MAX_LINE = 64 << 10  # characters of a requirement or a command, with its continued lines
# Where repositories keep the files that describe their environment.
FOLDERS = ("", "binder/", ".binder/", "docker/", "environment/", "env/", "envs/", "requirements/")
# Files for the repository's own developers.
SIDE = r".*(?<![a-z])(dev|docs?|tests?|testing|lint|ci)(?![a-z]).*"

Kind = Literal["conflict", "choice", "unpinned", "unread", "note"]


class Place(NamedTuple):
    file: str
    line: int | None = None  # None: the file or folder as a whole

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True)
class Fact:
    topic: str
    value: str
    place: Place


@dataclass(frozen=True)
class Finding:
    kind: Kind
    text: str
    places: tuple[Place, ...]
    stops: Literal["build", "run"] | None


class UnreadableError(Exception):
    """A file of the repository is not what its name promises."""


@dataclass
class Survey:
    root: Path
    names: Collection[str]  # the files that a build would copy
    facts: list[Fact] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def fact(self, topic: str, value: str, place: Place) -> None:
        if (fact := Fact(topic, value, place)) not in self.facts:
            self.facts.append(fact)

    def about(self, topic: str) -> list[Fact]:
        return [fact for fact in self.facts if fact.topic == topic]

    def flag(
        self, kind: Kind, text: str, *places: Place, stops: Literal["build", "run"] | None = None
    ) -> None:
        if (finding := Finding(kind, text, places, stops)) not in self.findings:
            self.findings.append(finding)

    def matching(self, pattern: str, folders: Collection[str] = FOLDERS) -> list[str]:
        whole = re.compile(f"(?:{'|'.join(map(re.escape, folders))})(?:{pattern})", re.IGNORECASE)
        return sorted(filter(whole.fullmatch, self.names))

    def text(self, name: str) -> str:
        if name not in self.names:
            raise UnreadableError(f"{name} is no file of the repository")
        path = Path(os.path.realpath(self.root / name))
        if not path.is_relative_to(self.root):
            raise UnreadableError(f"{name} is a link that leaves the repository")
        try:
            with files.open_regular(path) as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError:
            raise UnreadableError(f"{name} is not a readable file") from None
        if len(data) > _MAX_BYTES:
            raise UnreadableError(f"{name} is over {_MAX_BYTES >> 20} MiB")
        if max(data.count(b"\n"), data.count(b"\r")) > _MAX_LINES:
            raise UnreadableError(f"{name} has more than {_MAX_LINES:,} lines")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))

    def toml(self, name: str) -> dict[str, Any]:
        try:
            return bounded_toml.loads(self.text(name))
        except bounded_toml.TooLarge as error:
            raise UnreadableError(f"{name} is too large to read: {error}") from None
        except ValueError as error:
            raise UnreadableError(f"{name} is not valid TOML: {error}") from None

    def lines(self, name: str) -> Iterator[tuple[str, Place]]:
        """Lines without comments, with continued ones joined, each under its first number."""
        joined, first = "", 0
        for number, line in enumerate([*self.text(name).split("\n"), ""], 1):
            if line.lstrip().startswith("#"):
                continue
            line = re.sub(r"\s#.*", "", line).strip()
            joined, first = joined + line, first or number
            if len(joined) > _MAX_LINE:
                raise UnreadableError(f"{Place(name, first)} is over {_MAX_LINE:,} characters")
            if line.endswith("\\"):
                joined = joined[:-1].rstrip() + " "
                continue
            if joined.strip():
                yield joined.strip(), Place(name, first)
            joined, first = "", 0


class Finder:
    """Finds the line of a parsed value, since parsers of TOML and YAML forget it."""

    def __init__(self, survey: Survey, name: str) -> None:
        self._name, self._lines, self._at = name, survey.text(name).split("\n"), 0

    def __call__(self, pattern: str) -> Place:
        """The next line that matches, going round, so that values asked in order keep apart."""
        wanted = re.compile(pattern)
        for step in range(len(self._lines)):
            index = (self._at + step) % len(self._lines)
            line = self._lines[index]
            if wanted.search(line) and not line.lstrip().startswith("#"):
                self._at = index
                return Place(self._name, index + 1)
        return Place(self._name)


def table(value: Any, *keys: str) -> dict[Any, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def listed(value: Any, kind: Any, what: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(isinstance(each, kind) for each in value):
        raise UnreadableError(f"{what} is not a list of the usual form")
    return list(value)
