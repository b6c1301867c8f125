"""What a file asks to have installed, and whether two such wishes can both be met."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from packaging.markers import Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from heldout_app.reproduce.repository.survey import Finding, Place

COMMIT = r"[0-9a-f]{40}"


@dataclass(frozen=True)
class Need:
    name: str
    text: str  # as the file has it
    versions: SpecifierSet | None  # None where they cannot be compared
    pinned: bool
    place: Place
    marker: Marker | None = None
    locked: bool = False  # a lock may hold several versions of a name, for several platforms

    def applies(self, python: str) -> bool:
        linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
        short = ".".join(python.split(".")[:2])
        versions = {"python_version": short, "python_full_version": python}
        try:
            return not self.marker or self.marker.evaluate(linux | versions)
        except (ValueError, KeyError):
            return True


@dataclass(eq=False)
class Listing:
    """A file that says what to install. What it says counts only if it is used."""

    file: str
    kind: str  # requirements, project, uv, poetry, conda, script, container or apt
    needs: list[Need] = field(default_factory=list)
    pythons: list[Need] = field(default_factory=list)
    includes: set[str] = field(default_factory=set)  # the files that it installs too
    commands: list[list[str]] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    system: dict[str, Place] = field(default_factory=dict)  # Debian packages
    locked: bool = False  # it names every package, so the build chooses none
    findings: list[Finding] = field(default_factory=list)

    def ask(self, text: str, *places: Place) -> None:
        self.findings.append(Finding("choice", text, places, "build"))

    def unread(self, text: str, place: Place) -> None:
        self.findings.append(Finding("unread", text, (place,), "build"))

    def note(self, text: str, *places: Place) -> None:
        self.findings.append(Finding("note", text, places, None))

    def reaches(self, text: str) -> None:
        self.hosts |= set(hosts(text))


def hosts(text: str) -> Iterator[str]:
    for secure, host, port in re.findall(r"http(s?)://(?:[^/@\s]*@)?([\w.-]+)(:\d+)?", text):
        yield host + (port or (":443" if secure else ":80"))


def specifiers(text: str) -> SpecifierSet | None:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        return None


def exact(versions: SpecifierSet | None) -> bool:
    return any(s.operator in ("==", "===") and "*" not in s.version for s in versions or ())


def python(text: str, place: Place) -> Need:
    """A bare 3.10 means any 3.10.x."""
    text = text.strip()
    if bare := re.fullmatch(r"(?:c?python-?)?(\d+(?:\.\d+){0,2})", text):
        text = f"=={bare[1]}" + ("" if bare[1].count(".") == 2 else ".*")
    return Need("python", text, specifiers(text), False, place)


def candidates(sets: Sequence[SpecifierSet]) -> list[Version]:
    """Versions that meet all the sets. If any does, one at or just above a bound does."""
    tried = {Version("0")}
    for bound in (s.version.removesuffix(".*") for each in sets for s in each):
        try:
            tried |= {Version(bound), Version(Version(bound).base_version + ".0.0.1")}
        except InvalidVersion:
            continue
    return sorted(v for v in tried if all(each.contains(v, prereleases=True) for each in sets))


def conflicts(needs: Sequence[Need]) -> Iterator[list[Need]]:
    """For each name that no version satisfies, the needs that disagree."""
    named: defaultdict[str, list[Need]] = defaultdict(list)
    for need in dict.fromkeys(needs):
        if need.versions:
            named[need.name].append(need)
    for group in named.values():
        firm = [need for need in group if not need.locked]
        if not _meet(firm):
            yield next((list(pair) for pair in combinations(firm, 2) if not _meet(pair)), firm)
            continue
        for file in dict.fromkeys(need.place.file for need in group if need.locked):
            offered = [need for need in group if need.locked and need.place.file == file]
            if not any(_meet([*firm, need]) for need in offered):
                alone = [n for n in firm if not any(_meet([n, need]) for need in offered)]
                yield (alone or firm) + offered


def _meet(needs: Sequence[Need]) -> bool:
    sets = [need.versions for need in needs if need.versions]
    return len(sets) < 2 or bool(candidates(sets))
