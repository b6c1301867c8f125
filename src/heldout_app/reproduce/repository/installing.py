"""Which of the repository's files the set-up follows, and the commands that do so."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from heldout.errors import InputError
from heldout_app.reproduce.repository import checking, conda, imports, makefile, pip, project, shell
from heldout_app.reproduce.repository.needs import Listing, Need
from heldout_app.reproduce.repository.survey import FOLDERS, SIDE, Place, Survey, UnreadableError

Reader = Callable[[Survey, str], Listing]


def _text_list(survey: Survey, name: str) -> Listing:
    return (conda.read_list if conda.is_list(survey, name) else pip.read)(survey, name)


# What is looked for, what else `--use` may name, and who reads it.
_READERS: tuple[tuple[str, str, Reader], ...] = (
    (r"(uv|poetry)\.lock", r"(uv|poetry)\.lock", project.read_lock),
    (r"apt\.txt", r".*\bapt\.txt", shell.read_apt),
    (
        r"(Docker|Container)file(\.[\w-]+)?|Singularity|Apptainer|[\w.-]+\.def",
        r".*((Docker|Container)file|Singularity|Apptainer)[^/]*|.*\.def",
        shell.read_container,
    ),
    (r"[\w.-]*(environment|conda)[\w.-]*\.ya?ml|env\.ya?ml", r".*\.ya?ml", conda.read_yaml),
    (
        r"[\w.-]*requirements[\w.-]*\.(txt|lock)|(spec-file|explicit)\.txt|conda-linux-64\.lock",
        r".*\.(txt|lock|in)",
        _text_list,
    ),
    (
        r"(setup|install)([_-](env|deps)\w*)?\.sh|postBuild",
        r".*\.sh|.*postBuild",
        shell.read_script,
    ),
)
_UNKNOWN = (
    r"Pipfile(\.lock)?|(pdm|pixi|renv|flake|Cargo)\.lock|pylock\.toml|(Project|Manifest)\.toml"
)
_UNKNOWN += r"|DESCRIPTION|install\.R|package\.json|CMakeLists\.txt|\.gitmodules"
_ROLES = {"script": "set-up script", "container": "container definition", "apt": "apt list"}


@dataclass
class Installation:
    commands: list[list[str]] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    network: list[str] = field(default_factory=list)
    path: list[str] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)  # named by the repository, and not allowed
    needs: list[Need] = field(default_factory=list)


def work_out(survey: Survey, use: Sequence[str]) -> Installation:
    found = list(_listings(survey, use))
    used = _choose(survey, found, use)
    included = {name for listing in used for name in listing.includes}
    counted = [each for each in found if each in used or each.file in included]
    for listing in found:
        count = f" ({len(listing.needs)} listed)" if listing.needs else ""
        state = "used" if listing in counted else "not used"
        survey.fact("file", f"{listing.kind}{count}: {state}", Place(listing.file))
    for listing in counted:
        survey.findings += [each for each in listing.findings if each not in survey.findings]
        for package, place in listing.system.items():
            survey.fact("system package", package, place)
    for listing in found:
        if listing.kind == "container" and listing not in counted:
            survey.findings += [each for each in listing.findings if each.kind == "unpinned"]
    # The project's own Python range holds whichever list is followed.
    ranges = [
        n for each in found if each in counted or each.kind == "project" for n in each.pythons
    ]
    python = checking.python(survey, ranges)
    installed = [each for each in counted if each.kind != "container"]
    wanted = [need for each in installed for need in each.needs if need.applies(python.likely)]
    checking.disagreements(survey, installed, wanted)
    checking.alternatives(survey, wanted, [f for f in found if f not in installed], python.likely)
    checking.unpinned(survey, counted, wanted)
    # Until a list is chosen, any of them may be the one that provides a module.
    lists = counted if any(each.needs for each in counted) else found
    named = (name for each in lists for name in (*(need.name for need in each.needs), *each.system))
    imports.check(survey, (name.partition("=")[0] for name in named))
    result = _commands(survey, used, counted, python)
    if makefile.notice(survey):
        result.system = list(dict.fromkeys([*result.system, "make"]))
        result.network = list(dict.fromkeys(["@apt", *result.network]))
    result.needs = wanted
    return result


def _listings(survey: Survey, use: Sequence[str]) -> Iterator[Listing]:
    readers: dict[str, Reader] = {}
    if names := [name for name in pip.PROJECT_FILES if name in survey.names]:
        readers[names[0]] = lambda survey, _: project.read(survey, names)
    for pattern, _, reader in _READERS:
        folders = (*FOLDERS, "scripts/") if reader is shell.read_script else FOLDERS
        for name in survey.matching(pattern, [""] if reader is project.read_lock else folders):
            readers.setdefault(name, reader)
    for name in survey.matching(r"[^/]+\.txt", ["requirements/"]):
        readers.setdefault(name, _text_list)
    for name in use:
        fitting = [reader for _, pattern, reader in _READERS if re.fullmatch(pattern, name)]
        if name not in survey.names or not (fitting or name in readers or name in names):
            raise InputError(
                f"--use {name} names no dependency list, container definition or set-up script "
                "of the repository. Give its path from the repository's top."
            )
        if name not in names and name not in readers:
            readers[name] = fitting[0]
    for name, reader in readers.items():
        try:
            yield reader(survey, name)
        except UnreadableError as error:
            matters = name in use or not re.fullmatch(SIDE, name)
            survey.flag("unread", f"{error}.", Place(name), stops="build" if matters else None)
    for name in survey.matching(_UNKNOWN, [""]):
        text = f"{name} is a kind of file that is not read. Install what it needs in setup.sh."
        survey.flag("unread", text, Place(name), stops="build")


def _choose(survey: Survey, found: list[Listing], use: Sequence[str]) -> list[Listing]:
    used: list[Listing] = []
    for role in ("apt list", "container definition", "set-up script", "dependency list"):
        offered = [each for each in found if _ROLES.get(each.kind, "dependency list") == role]
        named = [
            each
            for each in offered
            if each.file in use or (each.kind == "project" and each.includes & set(use))
        ]
        main = [each for each in offered if not re.fullmatch(SIDE, each.file)]
        left = [
            each
            for each in main
            if each.commands or role != "dependency list"
            if not any(each.file in other.includes and other is not each for other in used)
            if not any(_covers(other, each) for other in main)
        ]
        # pip can meet a requirements file and the project's own list at once.
        together = sorted(each.kind for each in left) == ["project", "requirements"]
        if named or len(left) < 2 or together:
            used += named or left
        else:
            text = f"Which {role} counts? Resolve again with --use for each that does."
            survey.flag("choice", text, *(Place(each.file) for each in left), stops="build")
    if sum(each.kind == "conda" for each in used) > 1:
        raise InputError("--use names two conda environments, and an image has one. Choose one.")
    if not any(each.commands for each in used):
        survey.flag("note", "No dependency list or set-up script is followed.")
    return used


def _covers(first: Listing, second: Listing) -> bool:
    return second.file in first.includes and first.file not in second.includes


def _commands(
    survey: Survey, used: list[Listing], counted: list[Listing], python: checking.Python
) -> Installation:
    kinds = {each.kind for each in used}
    scripts = [each for each in used if each.kind == "script"]
    own = "\n".join(text for each in scripts for text, _ in survey.lines(each.file))
    order = ("conda", "uv", "poetry", "requirements", "project")
    steps = [c for kind in order for each in used if each.kind == kind for c in each.commands]
    if kinds & {"uv", "poetry"} and any(each.commands == [[*pip.INSTALL, "."]] for each in counted):
        steps.append([*pip.INSTALL, "--no-deps", "."])
    with_pip = bool(steps or re.search(r"\b(pip[\d.]*|uv|poetry)\b", own))
    with_conda = "conda" in kinds or not python.debian
    system = [name for each in used if each.kind != "script" for name in each.system]
    if "conda" in kinds:
        if not any(each.locked for each in used):
            steps[0] = [*(w for w in steps[0] if not re.match(r"python\b(?!-)", w)), python.spec]
    elif with_conda:
        steps.insert(0, [*conda.CREATE, python.spec, "pip"])
    elif with_pip:
        steps.insert(0, ["/usr/bin/python3", "-m", "venv", conda.PREFIX])
    if "-m venv" in own or any("venv" in step for step in steps):
        system.append("python3-venv")
    installed = [each for each in counted if each.kind != "container"]
    if "git clone" in own or any("git+" in n.text for each in installed for n in each.needs):
        system.append("git")
    wants = {
        "@apt": system or re.search(r"\bapt(-get)?\b", own),
        "@pip": with_pip,
        "@conda": with_conda or "micromamba" in own,
    }
    return Installation(
        steps + [command for each in scripts for command in each.commands],
        list(dict.fromkeys(system)),
        [name for name, wanted in wants.items() if wanted],
        [f"{conda.PREFIX}/bin"] if with_pip or with_conda else [],
        sorted({host for each in installed for host in each.hosts}),
    )
