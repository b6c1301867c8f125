"""pyproject.toml, setup.cfg, setup.py (parsed, never run), and the locks of uv and Poetry."""

import ast
import configparser
import re
import warnings
from typing import Any

from packaging.utils import canonicalize_name

from heldout_app.reproduce.repository import needs, pip
from heldout_app.reproduce.repository.needs import COMMIT, Listing, Need
from heldout_app.reproduce.repository.survey import (
    Finder,
    Place,
    Survey,
    UnreadableError,
    listed,
    table,
)

TOOLS, EXPORTED = "/tmp/tools/bin", "/tmp/locked.txt"
_MAX_SETUP_CHARACTERS = 256 << 10  # a syntax tree takes hundreds of times its text
_MAX_SETUP_LINE = 8 << 10  # configparser takes time in the square of a line's length


def read(survey: Survey, names: list[str]) -> Listing:
    listing = Listing(names[0], "project", includes=set(names))
    readers = {"pyproject.toml": _pyproject, "setup.cfg": _setup_cfg, "setup.py": _setup_py}
    installable = [readers[name](survey, listing) for name in names]
    if listing.needs:
        listing.file = listing.needs[0].place.file
    if any(installable):
        listing.commands = [[*pip.INSTALL, "."]]
    elif listing.needs:
        listing.commands = [[*pip.INSTALL, *(need.text for need in listing.needs)]]
    return listing


def _quoted(text: str) -> str:
    return f"[\"']{re.escape(text)}[\"']"


def _pyproject(survey: Survey, listing: Listing) -> bool:
    name = "pyproject.toml"
    whole, find = survey.toml(name), Finder(survey, name)
    project, poetry = table(whole, "project"), table(whole, "tool", "poetry")
    if isinstance(wanted := project.get("requires-python"), str):
        listing.pythons.append(needs.python(wanted, find(r"^\s*requires-python")))
    find(r"^\s*dependencies\s*=")
    for text in listed(project.get("dependencies"), str, f"dependencies in {name}"):
        listing.needs += pip.requirement(listing, text, find(_quoted(text)))
    if "dependencies" in listed(project.get("dynamic"), str, f"dynamic in {name}"):
        listing.note("The dependencies are computed when the project is built.", find("^dynamic"))
    find(r"^\[tool\.poetry\.dependencies")
    for package, wanted in table(poetry, "dependencies").items():
        place = find(rf"^\s*[\"']?{re.escape(package)}[\"']?\s*=")
        if package == "python":
            listing.pythons.append(needs.python(_poetry_versions(wanted), place))
        elif not table(wanted).get("optional"):
            listing.needs.append(_poetry_need(listing, package, wanted, place))
    if extras := table(project, "optional-dependencies") or table(poetry, "extras"):
        place = find(r"optional-dependencies|poetry\.extras")
        listing.note(f"These extras are not installed: {', '.join(extras)}.", place)
    for keys in (("uv", "index"), ("poetry", "source")):
        for index in listed(
            table(whole, "tool", keys[0]).get(keys[1]), dict, f"an index in {name}"
        ):
            if isinstance(url := index.get("url"), str):
                text = f"Some packages come from {url}, which setup.sh does not ask."
                listing.ask(
                    f"{text} Accept that, or add the index and allow it.", find(_quoted(url))
                )
                listing.reaches(url)
    for script in table(project, "scripts") | table(poetry, "scripts"):
        survey.fact("entry", script, find(rf"^\s*[\"']?{re.escape(script)}[\"']?\s*=.*:"))
    return "build-system" in whole and poetry.get("package-mode") is not False


def _poetry_versions(wanted: Any) -> str:
    text = wanted.get("version", "*") if isinstance(wanted, dict) else wanted
    if not isinstance(text, str) or text == "*":
        return ""
    if match := re.fullmatch(r"([\^~]) ?(\d{1,9}(?:\.\d{1,9})*)", text):
        parts = [int(part) for part in match[2].split(".")]
        at = min(1, len(parts) - 1)
        if match[1] == "^":
            at = next((i for i, part in enumerate(parts) if part), len(parts) - 1)
        return f">={match[2]},<{'.'.join(map(str, [*parts[:at], parts[at] + 1]))}"
    return f"=={text}" if text[:1].isdigit() else text


def _poetry_need(listing: Listing, package: str, wanted: Any, place: Place) -> Need:
    name, details = canonicalize_name(package), table(wanted)
    if isinstance(url := details.get("git") or details.get("url"), str):
        listing.reaches(url)
        ref = str(details.get("rev") or details.get("tag") or details.get("branch") or "HEAD")
        return Need(name, f"{package} @ {url}@{ref}", None, bool(re.fullmatch(COMMIT, ref)), place)
    text = _poetry_versions(wanted)
    versions = needs.specifiers(text)
    return Need(name, package + text, versions, needs.exact(versions), place)


def _setup_text(survey: Survey, name: str) -> str:
    text = survey.text(name)
    if len(text) > _MAX_SETUP_CHARACTERS:
        raise UnreadableError(f"{name} is longer than {_MAX_SETUP_CHARACTERS:,} characters")
    if max(map(len, text.split("\n"))) > _MAX_SETUP_LINE:
        raise UnreadableError(f"{name} has a line of over {_MAX_SETUP_LINE:,} characters")
    return text


def _setup_cfg(survey: Survey, listing: Listing) -> bool:
    parser, find = configparser.ConfigParser(interpolation=None), Finder(survey, "setup.cfg")
    try:
        parser.read_string(_setup_text(survey, "setup.cfg"), "setup.cfg")
    except configparser.Error as error:
        raise UnreadableError(f"setup.cfg is not valid: {error}") from None
    if wanted := parser.get("options", "python_requires", fallback=""):
        listing.pythons.append(needs.python(wanted, find("^python_requires")))
    start = find("^install_requires")
    for text in parser.get("options", "install_requires", fallback="").split("\n"):
        if text.startswith("file:"):
            listing.note("The dependencies are computed when the project is built.", start)
        elif text := text.partition(" #")[0].strip():
            listing.needs += pip.requirement(listing, text, find(re.escape(text)))
    return parser.has_section("options")


def _setup_py(survey: Survey, listing: Listing) -> bool:
    source = _setup_text(survey, "setup.py")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnreadableError(f"setup.py is not Python 3: {error}") from None
    nodes = list(ast.walk(tree))
    uses = [node.id for node in nodes if isinstance(node, ast.Name)]
    # A name that is set once and used once cannot have been changed in between.
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name) and uses.count(target.id) == 2
    }
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg in ("install_requires", "python_requires"):
            value = node.value
            value = constants.get(value.id, value) if isinstance(value, ast.Name) else value
            for item in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
                place = Place("setup.py", item.lineno)
                if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                    listing.note(f"{node.arg} is computed, so it was not read.", place)
                elif node.arg == "python_requires":
                    listing.pythons.append(needs.python(item.value, place))
                else:
                    listing.needs += pip.requirement(listing, item.value, place)
    return True


def read_lock(survey: Survey, name: str) -> Listing:
    """The lock is exported to pip, which takes the same files from this machine's index."""
    tool = name.removesuffix(".lock")
    listing = Listing(name, tool, includes=set(pip.PROJECT_FILES), locked=True)
    whole, find = survey.toml(name), Finder(survey, name)
    wanted = whole.get("requires-python") or table(whole, "metadata").get("python-versions")
    if isinstance(wanted, str) and (wanted := _poetry_versions(wanted)):
        key = "^requires-python" if tool == "uv" else r"^\[metadata\]"
        listing.pythons.append(needs.python(wanted, find(key)))
    for package in listed(whole.get("package"), dict, f"package in {name}"):
        called, source = str(package.get("name")), table(package, "source")
        if {"virtual", "editable"} & set(source):
            continue
        text = f"=={package.get('version')}"
        place = find(f"^name = {_quoted(called)}")
        if "git" in source or source.get("type") == "git":
            listing.system["git"] = place
            listing.reaches(str(source.get("git") or source.get("url")))
        versions = needs.specifiers(text)
        listing.needs.append(
            Need(canonicalize_name(called), called + text, versions, True, place, locked=True)
        )
    export = {
        "uv": ["--frozen", "--no-dev", "--no-emit-project", "--quiet", "--python", "python"],
        "poetry": [],
    }[tool]
    # pip refuses a mixture of hashed requirements and git addresses.
    if listing.hosts:
        export.append("--no-hashes" if tool == "uv" else "--without-hashes")
    listing.commands = [
        ["/usr/bin/python3", "-m", "venv", "/tmp/tools"],
        [f"{TOOLS}/pip", "install", tool, *(["poetry-plugin-export"] if tool == "poetry" else [])],
        [f"{TOOLS}/{tool}", "export", *export, "-o", EXPORTED],
        [*pip.INSTALL, "--no-deps", "-r", EXPORTED],
    ]
    return listing
