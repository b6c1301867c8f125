"""Where the repository's files disagree, what they leave open, and which Python they allow."""

import re
from pathlib import Path
from typing import NamedTuple

from heldout_app.reproduce.repository import needs, pip
from heldout_app.reproduce.repository.needs import Listing, Need
from heldout_app.reproduce.repository.survey import Place, Survey, UnreadableError


class Python(NamedTuple):
    spec: str  # as conda writes it
    debian: bool  # Debian's own will do
    likely: str  # for markers such as python_version < "3.9"


def python(survey: Survey, ranges: list[Need]) -> Python:
    for name in survey.matching(r"\.python-version|runtime\.txt"):
        try:
            ranges = ranges + [needs.python(*line) for line in survey.lines(name)][:1]
        except UnreadableError as error:
            survey.flag("unread", f"{error}.", Place(name), stops="build")
    for need in ranges:
        survey.fact("python", need.text or "any", need.place)
        if need.versions is None:
            text = f"The Python version `{need.text}` was not understood. Set it in setup.sh."
            survey.flag("unread", text, need.place, stops="build")
    for group in needs.conflicts(ranges):
        _conflict(survey, group)
    sets = [need.versions for need in ranges if need.versions]
    bounds = sorted({str(bound) for each in sets for bound in each})
    pins = [bound for bound in bounds if re.match(r"==\d+\.\d", bound)]
    if not pins:
        text = "No one Python version is named. The build takes one that fits."
        survey.flag("unpinned", text, *(need.place for need in ranges))
    # Images are made of this machine's Debian release.
    ours = re.fullmatch(r"python(3\.\d+)", Path("/usr/bin/python3").resolve().name)
    debian = ours[1] if ours else "3.0"
    fits = all(f"{debian}.{patch}" in each for each in sets for patch in (0, 99))
    spec = max(pins, key=lambda pin: len(pin.rstrip(".*"))) if pins else ",".join(bounds)
    possible = [str(version) for version in needs.candidates(sets) if version.major]
    newest = (f"3.{minor}.99" for minor in range(15))
    possible += [version for version in newest if all(version in each for each in sets)]
    likely = debian if fits or not possible else possible[-1]
    return Python(f"python{spec}", fits, likely)


def _conflict(survey: Survey, group: list[Need]) -> None:
    text = f"No version of {group[0].name} meets {' and '.join(f'`{n.text}`' for n in group)}."
    survey.flag("conflict", text, *(need.place for need in group), stops="build")


def alternatives(survey: Survey, wanted: list[Need], others: list[Listing], likely: str) -> None:
    """`others` are not installed and cannot stop the build, but the paper may have used them."""
    for other in others:
        theirs = [need for need in other.needs if need.applies(likely)]
        groups = [
            group
            for group in needs.conflicts(wanted + theirs)
            if any(need.place.file == other.file for need in group)
        ]
        if groups:
            shown = "; ".join(" against ".join(f"`{n.text}`" for n in g) for g in groups[:3])
            more = f"; and {len(groups) - 3} more" if groups[3:] else ""
            places = [need.place for group in groups[:3] for need in group]
            survey.flag("conflict", f"{other.file} disagrees: {shown}{more}.", *places)
        wanted = wanted or theirs  # while none is chosen, the first is the yardstick


def disagreements(survey: Survey, installed: list[Listing], wanted: list[Need]) -> None:
    for group in needs.conflicts(wanted):
        _conflict(survey, group)
    for lock in (each for each in installed if each.kind in ("uv", "poetry")):
        held = {need.name for need in lock.needs}
        for need in wanted:
            if need.place.file in pip.PROJECT_FILES and need.name not in held:
                text = f"{lock.file} is out of date: it lacks `{need.text}`."
                survey.flag("conflict", text, need.place, Place(lock.file), stops="build")


def unpinned(survey: Survey, counted: list[Listing], wanted: list[Need]) -> None:
    pinned = {need.name for need in wanted if need.pinned}
    for need in wanted:
        if need.name not in pinned:
            what = " names no commit or hash" if "://" in need.text else ""
            survey.flag("unpinned", f"`{need.text}`{what}", need.place)
    locked = {name for each in counted if each.locked for name in each.includes}
    for each in counted:
        if each.needs and not each.locked and each.file not in locked and each.kind != "container":
            text = (
                "This is no lock: whatever its packages need and it omits is chosen at the build."
            )
            survey.flag("unpinned", text, Place(each.file))
        if loose := [place for name, place in each.system.items() if "=" not in name]:
            text = "Debian packages come in their current versions."
            survey.flag("unpinned", text, *dict.fromkeys(loose))
