"""pip's requirements files."""

import posixpath
import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from heldout_app.reproduce.repository.needs import COMMIT, Listing, Need, exact
from heldout_app.reproduce.repository.survey import Place, Survey, UnreadableError

INSTALL = ["python", "-m", "pip", "install"]
PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_OPTION = r"(--[a-z-]+|-[a-z])[ =]*(.*)"
_SOURCES = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")


def read(survey: Survey, name: str) -> Listing:
    listing = Listing(name, "requirements", commands=[[*INSTALL, "-r", name]])
    constraints: list[Need] = []
    _include(survey, listing, name, listing.needs, constraints)
    constrain(listing, constraints)
    return listing


def constrain(listing: Listing, constraints: list[Need]) -> None:
    """A constraint installs nothing, but binds whatever is installed."""
    wanted = {need.name for need in listing.needs}
    listing.needs += [need for need in constraints if need.pinned or need.name in wanted]


def _include(
    survey: Survey, listing: Listing, name: str, into: list[Need], constraints: list[Need]
) -> None:
    if name in listing.includes:
        return
    if len(listing.includes) > 100:
        raise UnreadableError(f"{listing.file} includes more than 100 files")
    listing.includes.add(name)
    for text, place in survey.lines(name):
        line(survey, listing, text, place, into, constraints)


def line(
    survey: Survey,
    listing: Listing,
    text: str,
    place: Place,
    into: list[Need],
    constraints: list[Need],
) -> None:
    option = re.fullmatch(_OPTION, text)
    flag, value = option.groups() if option else ("", text)
    if flag in ("-r", "--requirement", "-c", "--constraint"):
        name = posixpath.normpath(posixpath.join(posixpath.dirname(place.file), value))
        into = constraints if flag in ("-c", "--constraint") else into
        try:
            _include(survey, listing, name, into, constraints)
        except UnreadableError as error:
            listing.unread(f"`{text}` was not followed: {error}.", place)
    elif flag in _SOURCES:
        listing.reaches(value)
        if "://" in value:
            listing.ask(f"Packages come from {value} too. Allow its host in recipe.toml.", place)
    elif flag in ("", "-e", "--editable"):
        if "--hash" in value:
            listing.locked = listing.kind == "requirements"  # one hash makes pip demand them all
        into += requirement(listing, re.split(r"\s--?[a-zC]", value)[0], place)


def requirement(listing: Listing, text: str, place: Place) -> list[Need]:
    text = text.strip()
    if re.fullmatch(r"\./?(\[.*\])?", text):
        listing.includes |= set(PROJECT_FILES)
        return []
    if re.search(r"(^|@ *)(file:)?/|^\.\./", text):
        listing.unread(f"`{text}` lies outside the repository.", place)
        return []
    if "://" in text or text.startswith("git+"):
        return [_remote(listing, text, place)]
    if re.fullmatch(r"[\w./-]*/[\w./-]*(\[.*\])?", text):
        listing.note(f"The dependencies of `{text}` were not read.", place)
        return []
    try:
        found = Requirement(text)
    except InvalidRequirement:
        listing.unread(f"`{text}` is not a requirement that pip reads.", place)
        return []
    name, versions = canonicalize_name(found.name), found.specifier
    return [Need(name, text, versions, exact(versions), place, found.marker)]


def _remote(listing: Listing, text: str, place: Place) -> Need:
    listing.reaches(text)
    named = re.match(r"([\w.-]+)(?:\[.*\])? *@", text) or re.search(r"egg=([\w.-]+)", text)
    pinned = bool(re.search(rf"@{COMMIT}\b|[#&]sha256=[0-9a-f]{{64}}", text))
    return Need(canonicalize_name(named[1]) if named else text, text, None, pinned, place)
