"""Conda's environment files, conda-lock files and explicit lists. Only conda-forge is used."""

import posixpath
import re
import shlex
from dataclasses import replace
from typing import Any

import yaml
from packaging.utils import canonicalize_name

from heldout_app.reproduce.repository import bounded_yaml, needs, pip
from heldout_app.reproduce.repository.needs import Listing, Need
from heldout_app.reproduce.repository.survey import (
    Finder,
    Place,
    Survey,
    UnreadableError,
    listed,
    table,
)

PREFIX = "/opt/env"
CREATE = ["micromamba", "create", "-y", "-p", PREFIX, "--override-channels", "-c", "conda-forge"]
_PACKAGE = r"http\S*/([^/]+)/([\w-]+)/([^/]+)-([^/-]+)-([^/-]+)\.(?:conda|tar\.bz2)(#\w[\w:]*)?"


def is_list(survey: Survey, name: str) -> bool:
    """`conda list` writes these, and people call them requirements.txt."""
    return bool(re.search(r"^@EXPLICIT|^# \$ conda create --name", survey.text(name), re.MULTILINE))


def read_list(survey: Survey, name: str) -> Listing:
    listing, channels = Listing(name, "conda"), dict[str, Place]()
    lines = [(text, place) for text, place in survey.lines(name) if text != "@EXPLICIT"]
    if "@EXPLICIT" in survey.text(name):
        return _explicit(listing, lines)
    specs = [_spec(listing, text, place, channels) for text, place in lines]
    return _create(listing, specs, channels or {"none that is named": Place(name)})


def _explicit(listing: Listing, urls: list[tuple[str, Place]]) -> Listing:
    specs, channels = [], dict[str, Place]()
    for url, place in urls:
        if not (match := re.fullmatch(_PACKAGE, url)):
            raise UnreadableError(f"{place} is not the address of a conda package")
        channel, platform, package, version = match.groups()[:4]
        if not re.match("linux-|noarch", platform):
            raise UnreadableError(f"{place} is for {platform}, not for Linux")
        specs.append(_spec(listing, f"{channel}::{package}=={version}", place, channels))
    _create(listing, specs, channels)
    if set(channels) == {"conda-forge"}:  # then the very files, with their hashes
        listing.commands = [[*CREATE, *(url for url, _ in urls)]]
        listing.locked = True
    return listing


def read_yaml(survey: Survey, name: str) -> Listing:
    try:
        whole = table(bounded_yaml.load(survey.text(name)))
    except bounded_yaml.TooLarge as error:
        raise UnreadableError(f"{name} is too large to read: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UnreadableError(f"{name} is not valid YAML: {error}") from None
    reader = _lock if "package" in whole else _environment
    return reader(survey, Listing(name, "conda"), whole, Finder(survey, name))


def _lock(survey: Survey, listing: Listing, whole: dict[str, Any], find: Finder) -> Listing:
    urls, wheels = [], []
    for package in listed(whole["package"], dict, f"package in {listing.file}"):
        if package.get("platform") != "linux-64" or package.get("optional"):
            continue
        fields = [package.get(key) for key in ("url", "name", "version")]
        url, name, version = listed(fields, str | float | int, f"a package in {listing.file}")
        place = find(re.escape(str(url)))
        if package.get("manager") == "pip":
            wheels.append(f"{name} @ {url}" if "git+" in str(url) else f"{name}=={version}")
            listing.needs += pip.requirement(listing, wheels[-1], place)
        else:
            digest = table(package, "hash").get("md5")
            urls.append((f"{url}#{digest}" if isinstance(digest, str) else str(url), place))
    if not urls:
        raise UnreadableError(f"{listing.file} locks nothing for linux-64")
    sources = listed(table(whole, "metadata").get("sources"), str, f"sources in {listing.file}")
    folder = posixpath.dirname(listing.file)
    listing.includes |= {posixpath.normpath(posixpath.join(folder, each)) for each in sources}
    _explicit(listing, urls)
    if wheels:
        listing.commands.append([*pip.INSTALL, "--no-deps", *wheels])
    return listing


def _environment(survey: Survey, listing: Listing, whole: dict[str, Any], find: Finder) -> Listing:
    def place(text: str) -> Place:
        return find(rf"[-\[,]\s*[\"']?{re.escape(text)}[\"']?\s*($|[#,\]])")

    name = listing.file
    if "dependencies" not in whole:
        raise UnreadableError(f"{name} has no dependencies, so it is no conda environment")
    named = listed(whole.get("channels"), str, f"channels in {name}")
    channels = {each: place(each) for each in named} or {"defaults": Place(name)}
    specs, arguments, constraints = [], [], list[Need]()
    for item in listed(whole["dependencies"], str | dict, f"dependencies in {name}"):
        if isinstance(item, str):
            specs.append(_spec(listing, item, place(item), channels))
            continue
        for text in listed(item.get("pip"), str, f"pip in {name}"):
            pip.line(survey, listing, text, place(text), listing.needs, constraints)
            arguments += _pip_arguments(text, posixpath.dirname(name))
    pip.constrain(listing, constraints)
    _create(listing, [*specs, "pip"], channels)
    if arguments:
        listing.commands.append([*pip.INSTALL, *arguments])
    return listing


def _pip_arguments(text: str, folder: str) -> list[str]:
    if not text.startswith("-"):
        return [text]
    try:
        flag, *values = shlex.split(text)
    except ValueError:
        raise UnreadableError(f"pip cannot read `{text}`") from None
    if flag in ("-r", "-c", "--requirement", "--constraint"):
        values = [posixpath.normpath(posixpath.join(folder, value)) for value in values]
    return [flag, *values]


def _spec(listing: Listing, text: str, place: Place, channels: dict[str, Place]) -> str:
    channel, _, spec = text.strip().rpartition("::")
    if not (match := re.fullmatch(r"(\w[\w.-]*)(?![\w.-]) *([^/\[]*)", spec)):
        raise UnreadableError(f"{place}: `{text}` is not a plain conda package")
    if channel:
        channels.setdefault(channel, place)
    name = canonicalize_name({"pytorch": "torch"}.get(match[1], match[1]))  # as pip calls it
    wanted = match[2]
    if one := re.fullmatch(r"(=?=?) ?(\d[\w.]*?)(\.?\*)?([= ]\S+)?", wanted):
        sign, version, star, build = one.groups()
        # To conda, =1.2 is any 1.2.x. Three numbers are taken for a whole version.
        whole = not star and (sign == "==" or build or version.count(".") >= 2)
        versions = needs.specifiers(f"=={version}" + ("" if whole else ".*"))
        need = Need(name, text, versions, bool(whole), place)
    else:
        need = Need(name, text, needs.specifiers(wanted), False, place)
    if name == "python":
        listing.pythons.append(replace(need, text=str(need.versions or wanted)))
    else:
        listing.needs.append(need)
    return spec


def _create(listing: Listing, specs: list[str], channels: dict[str, Place]) -> Listing:
    ours = ("conda-forge", "nodefaults")
    others = {c: at for c, at in channels.items() if posixpath.basename(c.rstrip("/")) not in ours}
    if others:
        listing.ask(
            f"The conda channels are {', '.join(others)}, but setup.sh takes everything from "
            "conda-forge, whose builds differ and may lack these versions. Accept that, or edit.",
            *others.values(),
        )
    listing.commands = [[*CREATE, *dict.fromkeys(specs)]]
    return listing
