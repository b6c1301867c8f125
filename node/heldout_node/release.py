"""The release digest: one SHA-256 over every file of a node's install.

It is the digest of what `sha256sum` prints for those files, so anybody can compute it again.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import heldout
import heldout_node
from heldout import files
from heldout.encoding import sha256

LISTING = "release.sha256"  # in an install: the listing as it was built. No digest covers it


def listing(top: Path) -> bytes:
    """A `DIGEST  ./PATH` line for each file under `top`, in the order of the paths' bytes."""
    return _listed(top, _names(top))


def running(state: Path) -> str:
    """The digest of the install that this code is part of, or else of its own source files.

    Hashing takes a while, so the digest is kept in `state` for as long as no file changes.
    """
    top = Path(heldout.__file__).parents[2]
    if not (top / "python/bin/python3").exists():
        return _of_source()
    names, kept = _names(top), state / "release"
    found = ((name, os.stat(f"{top}/{name}")) for name in names)
    times = sha256(repr([(n, s.st_ino, s.st_size, s.st_ctime_ns) for n, s in found]).encode())
    with suppress(OSError):
        if (said := kept.read_text()).startswith(times):
            return said.removeprefix(times)
    digest = sha256(_listed(top, names))
    with suppress(OSError):
        files.write(kept, f"{times}{digest}".encode())
    return digest


def _names(top: Path) -> list[str]:
    found = []
    for folder, _, names in os.walk(top, followlinks=True):
        found += [f".{folder.removeprefix(str(top))}/{name}" for name in names]
    return sorted(set(found) - {f"./{LISTING}"}, key=os.fsencode)


def _listed(top: Path, names: list[str]) -> bytes:
    def line(name: str) -> str:
        with open(f"{top}/{name}", "rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n"

    return os.fsencode("".join(map(line, names)))


def _of_source() -> str:
    """For the simulator, which has no install."""
    lines = []
    for package in (Path(heldout.__file__).parent, Path(heldout_node.__file__).parent):
        lines.append(_listed(package, [name for name in _names(package) if _is_source(name)]))
    return sha256(b"".join(lines))


def _is_source(name: str) -> bool:
    return name.endswith(".py") and not name.startswith("./share/")
