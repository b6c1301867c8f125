"""Dockerfiles, Apptainer definitions, apt.txt and set-up scripts, read as text."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from heldout_app.reproduce.repository import needs, pip
from heldout_app.reproduce.repository.needs import COMMIT, Listing
from heldout_app.reproduce.repository.survey import Finding, Place, Survey

_DEBIAN = r"[a-z0-9][a-z0-9+.-]+(=[A-Za-z0-9.+:~-]+)?"
_PIP = r"(?:\S*python[\d.]* -m |uv )?\S*pip[\d.]* install (.*)"
# Steps of a container's build that leave nothing behind which setup.sh would lack.
_IDLE = r"(apt(-get)?( -\S+)* (update|clean|autoremove|autoclean)|rm|set|cd|conda clean)\b.*"


def words(text: str) -> list[str]:
    """Split a command into words as a shell would, or at its spaces if a quote is left open.

    A step cut out of `sh -c "a && b"` has half a pair of quotes, and shlex refuses it whole.
    """
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _steps(text: str) -> Iterator[str]:
    text = re.sub(r"\$\([^)]*\)", "$(...)", text)
    for step in re.split(r"""&&|\|\||;(?=(?:[^"']*["'][^"']*["'])*[^"']*$)""", text[:20000]):
        if step := re.sub(r"^(sudo( -\w+)* |\w+=\S* |--\S+ )*", "", " ".join(step.split())):
            yield step


def read_apt(survey: Survey, name: str) -> Listing:
    listing = Listing(name, "apt")
    for text, place in survey.lines(name):
        _packages(listing, text.split(), place)
    return listing


def _packages(listing: Listing, names: list[str], place: Place) -> None:
    for name in names:
        if re.fullmatch(_DEBIAN, name):
            listing.system.setdefault(name, place)
        elif not re.match(r"-|\d?>|/dev/null|.*::", name):
            listing.unread(f"`{name}` is not the name of a Debian package.", place)


def _step(listing: Listing, step: str, place: Place) -> bool:
    """Learn what a command installs. True if that is all it does, and it is for apt."""
    if match := re.fullmatch(r"apt(?:-get)?(?: -\S+)* install (.*)", step):
        _packages(listing, words(match[1]), place)
        return True
    listing.reaches(step)
    if match := re.fullmatch(_PIP, step):
        options = r"(?<!\S)(-[rcif]|--[\w-]*(?:url|links|requirement|constraint|target)) +"
        for word in words(re.sub(options, r"\1=", match[1])):
            if not re.match(r"-|.*\$|\d?>[^=]|>$|/dev/null", word):
                listing.needs += pip.requirement(Listing("", ""), word, place)
    elif re.match(r"git clone|wget|curl", step) and not re.search(COMMIT, step):
        text = f"`{step}` fetches by a name, tag or branch, whose content can change."
        listing.findings.append(Finding("unpinned", text, (place,), None))
    return False


def read_script(survey: Survey, name: str) -> Listing:
    """The repository's own set-up script. It is run as it is."""
    first = survey.text(name).partition("\n")[0]
    runner = words(first[2:]) if first.startswith("#!") else ["bash"]
    listing = Listing(name, "script", commands=[[*runner, name]])
    for text, place in survey.lines(name):
        for step in _steps(text):
            _step(listing, step, place)
            if re.match(r"(\S*conda|mamba|source|\.) .*(create|activate)|uv sync|.*\bvenv ", step):
                listing.ask(
                    f"`{step}` makes or enters an environment of its own. See that the tool "
                    "is there, and put the environment's bin in `path` in recipe.toml.",
                    place,
                )
            if re.search(r"\b(install|sync|create|update)\b", step):
                named = {word.removeprefix("./") for word in words(step)}
                listing.includes |= named.intersection(survey.names)
                if tool := re.search(r"(uv) sync|(poetry) install", step):
                    listing.includes |= {*pip.PROJECT_FILES, f"{tool[1] or tool[2]}.lock"}
                elif re.search(r"pip.* \.(\[.*)?$|setup\.py", step):
                    listing.includes |= set(pip.PROJECT_FILES)
    listing.findings = [finding for finding in listing.findings if finding.kind != "unread"]
    return listing


def read_container(survey: Survey, name: str) -> Listing:
    """Its Debian packages are carried over. Its other steps are shown, not translated."""
    listing, left = Listing(name, "container"), dict[Place, None]()
    reader = _dockerfile if "file" in name.lower().rpartition("/")[2] else _definition
    for word, text, place in reader(survey, name):
        if word == "FROM":
            _base(survey, listing, text, place)
        elif word == "RUN":
            for step in _steps(text):
                if not _step(listing, step, place) and not re.fullmatch(_IDLE, step):
                    left[place] = None
        elif word == "ENV":
            listing.note(f"`{text}` is not set; add it to env in plan.toml if needed.", place)
        elif word == "VOLUME":
            survey.fact("mount", text, place)
        elif word == "ENTRY":
            survey.fact("entry", text, place)
    if left:
        listing.ask("setup.sh does not repeat these steps. Add any that it needs.", *left)
    return listing


def _base(survey: Survey, listing: Listing, image: str, place: Place) -> None:
    survey.fact("base image", image, place)
    if match := re.match(r"(?:\S*/)?python:(\d+\.\d+(?:\.\d+)?)", image):
        listing.pythons.append(needs.python(match[1], place))
    elif not re.match(r"(?:\S*/)?(debian|scratch)\b", image):
        text = f"The image is built on Debian, not on {image}: what that holds is missing"
        listing.ask(f"{text}, and package names may differ. Check `system` in recipe.toml.", place)
    if not re.search(r"@sha256:[0-9a-f]{64}$|^scratch$", image):
        text = f"The container tag {image} is no digest. It is not pulled."
        listing.findings.append(Finding("unpinned", text, (place,), None))


def _dockerfile(survey: Survey, name: str) -> Iterator[tuple[str, str, Place]]:
    values, stages, entry = dict[str, str](), set[str](), dict[str, tuple[list[str], Place]]()
    for line, place in survey.lines(name):
        word, text = [*line.split(maxsplit=1), ""][:2]
        word = word.upper()
        text = re.sub(r"\$\{?(\w+)\b\}?", lambda m: values.get(m[1], m[0]), text)
        if word == "ARG" and "=" in text:
            key, _, value = text.partition("=")
            values[key] = value.strip("\"'")[:200]
        elif word == "FROM":
            image, *rest = [w for w in text.split() if not w.startswith("--")] or [""]
            if image not in stages:
                yield word, image, place
            stages |= set(rest[1:])
        elif word in ("ENTRYPOINT", "CMD"):
            entry[word] = words(text), place
            with suppress(ValueError, RecursionError):
                if isinstance(parsed := json.loads(text), list):
                    entry[word] = list(map(str, parsed)), place
        elif word in ("RUN", "ENV", "VOLUME") and not text.startswith("DEBIAN_FRONTEND"):
            yield word, text, place
    if parts := [entry[word] for word in ("ENTRYPOINT", "CMD") if word in entry]:
        yield "ENTRY", shlex.join(word for part, _ in parts for word in part), parts[0][1]


def _definition(survey: Survey, name: str) -> Iterator[tuple[str, str, Place]]:
    section = ""
    for text, place in survey.lines(name):
        if text.startswith("%"):
            section = text.split()[0]
        elif not section and text.lower().startswith("from:"):
            yield "FROM", text[5:].strip(), place
        elif section == "%runscript" and not re.match(r"(cd|set|echo|export) ", text):
            yield "ENTRY", re.sub(r'^exec | "?\$[@*]"?$', "", text), place
        elif section in ("%post", "%environment"):
            yield "RUN" if section == "%post" else "ENV", text, place
