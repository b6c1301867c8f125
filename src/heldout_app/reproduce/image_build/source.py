"""Which files make up a repository, and how they differ from its commit.

A repository's own configuration can make `git status` and `git diff` run programs. So git only
lists names here, and we hash the files ourselves.
"""

import hashlib
import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from heldout import files
from heldout.errors import InputError

LINK, PROGRAM, PLAIN, _SUBMODULE = "120000", "100755", "100644", "160000"


class State(NamedTuple):
    revision: str | None  # None unless the folder is the top of a git repository with a commit
    changes: str | None  # a digest of all that differs from the revision; None if nothing does


class Member(NamedTuple):
    mode: str  # as git writes it
    sha256: str
    blob: str  # git's name for the content


def state(folder: Path, exclude: Sequence[str] = ()) -> State:
    """Files that git ignores, and those under `exclude`, do not count and are never built in."""
    return survey(folder, exclude)[0]


def survey(folder: Path, exclude: Sequence[str] = ()) -> tuple[State, dict[str, Member]]:
    if not folder.is_dir():
        raise InputError(f"the source {folder} is not a folder. Check the path.")
    folder = folder.resolve()

    def wanted(name: str) -> bool:
        return not any(map(PurePosixPath(name).is_relative_to, exclude))

    try:
        revision = _revision(folder)
        committed: dict[str, tuple[str, str]] = {}
        names = set(_tracked(folder, revision, "", committed) if revision else _walk(folder, ""))
        kind = "sha256" if len(revision or "") == 64 else "sha1"
        seen = {name: _member(folder, name, kind) for name in sorted(filter(wanted, names))}
    except OSError as error:
        raise InputError(f"cannot read the source {folder}: {error}. Make it readable.") from None
    members = {name: member for name, member in seen.items() if member}
    changed = [
        (name, member and (member.mode, member.sha256))
        for name, member in seen.items()
        if committed.get(name) != (member and (member.mode, member.blob))
    ]
    digest = hashlib.sha256(ascii(changed).encode()).hexdigest() if changed else None
    return State(revision, digest), members


def _git(folder: Path, *arguments: str) -> list[str]:
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    env |= {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_OPTIONAL_LOCKS": "0"}
    places = [f"--git-dir={folder}/.git", f"--work-tree={folder}"]
    command = ["git", *places, "-c", "core.fsmonitor=false", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True)
    if done.stderr and done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:]
        raise InputError(f"git cannot read {folder}: {said!r}. Clone it again.")
    return [os.fsdecode(line) for line in done.stdout.split(b"\0") if line]


def _revision(folder: Path) -> str | None:
    if not (folder / ".git").exists():
        return None
    return "".join(_git(folder, "rev-parse", "--quiet", "--verify", "HEAD")).strip() or None


def _tracked(
    top: Path, revision: str, prefix: str, committed: dict[str, tuple[str, str]]
) -> Iterator[str]:
    folder = top / prefix
    names = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    modules = {}
    for line in _git(folder, "ls-tree", "-r", "-z", revision):
        facts, name = line.split("\t", 1)
        mode, _, blob = facts.split()
        names.append(name)
        if mode == _SUBMODULE:
            modules[name] = blob
        else:
            committed[prefix + name] = mode, blob
    for name in set(names):
        path = folder / name
        if not path.is_relative_to(top) or {"..", ".git"} & set(PurePosixPath(name).parts):
            raise InputError(f"git lists {name!r}, which is no file of {folder}. Clone it again.")
        if not path.is_dir() or path.resolve() != path:
            yield prefix + name
        elif name in modules and _revision(path) == modules[name]:
            yield from _tracked(top, modules[name], f"{prefix}{name}/", committed)
        else:
            yield prefix + name
            yield from _walk(top, f"{prefix}{name.rstrip('/')}/")


def _walk(top: Path, prefix: str) -> Iterator[str]:
    for entry in list(os.scandir(top / prefix)):
        if entry.name in (".git", "__pycache__"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(top, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def _member(folder: Path, name: str, kind: str) -> Member | None:
    """A link is its text, and what lies behind a link is not there."""
    path = folder / name
    if os.path.realpath(path.parent) != str(path.parent) or not os.path.lexists(path):
        return None
    found = path.lstat()
    if stat.S_ISDIR(found.st_mode):
        return None
    ours, gits = hashlib.sha256(), hashlib.new(kind, b"blob %d\0" % found.st_size)
    for block in content(path):
        ours.update(block)
        gits.update(block)
    mode = LINK if stat.S_ISLNK(found.st_mode) else PROGRAM if found.st_mode & 0o100 else PLAIN
    return Member(mode, ours.hexdigest(), gits.hexdigest())


def content(path: Path) -> Iterator[bytes]:
    if path.is_symlink():
        yield os.fsencode(os.readlink(path))
        return
    with files.open_regular(path) as file:
        while block := file.read(1 << 20):
            yield block
