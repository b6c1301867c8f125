"""Lay out /usr/local/lib/heldout, the code that a compute node runs.

Everything is copied, the interpreter too: ours may lie in a home that no other account can enter,
and root must not run code that its owner can change.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import heldout
from heldout import files, shipped
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_node import release

PREFIX = Path("/usr/local/lib/heldout")
PACKAGED = Path("/opt/heldout-node")  # where a package puts it all; PREFIX is then a link
_REQUIRED = ("cryptography", "jsonschema", "psutil", "pydantic", "pyroute2", "rfc8785")
_UNUSED = (
    "*-packages",
    "config-*",
    "ensurepip",
    "idlelib",
    "lib2to3",
    "test",
    "__pycache__",
    "pydoc_data",
    "tkinter",
    "turtledemo",
)
_LIBPYTHON = "libpython.so"  # after $ORIGIN/, no longer than the name that it replaces
_SCRIPTS = ("prolog", "epilog", "bin/node", "bin/runner", "bin/job", "bin/setup")
_OF_THIS_MACHINE = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")  # pip's notes


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a path at which to make a folder, which then replaces this one whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".heldout-", dir=folder.parent) as scratch:
        yield (staged := Path(scratch, "new"))
        if os.path.lexists(folder):
            folder.rename(Path(scratch, "old"))
        staged.rename(folder)


def install(prefix: Path) -> None:
    """Write the whole layout into a new folder."""
    install_python(prefix / "python")
    install_libraries(prefix / "lib")
    install_code(prefix)


def write_listing(prefix: Path) -> str:
    """Note what a finished install holds, so that it can be verified. Returns its digest."""
    files.write(prefix / release.LISTING, listed := release.listing(prefix), 0o644)
    return sha256(listed)


def install_python(folder: Path) -> None:
    """Copy the running interpreter, as `folder`/bin/python3, and its standard library."""
    standard = Path(sysconfig.get_path("stdlib"))
    lib = folder / sys.platlibdir
    shutil.copytree(
        standard,
        lib / standard.name,
        ignore=shutil.ignore_patterns(*_UNUSED),
        ignore_dangling_symlinks=True,
    )
    if sys.base_prefix != "/usr":  # There, they are all of the system's libraries.
        for library in standard.parent.glob("*.so*"):
            shutil.copy(library, lib, follow_symlinks=False)
    install_interpreter(folder)
    for binary in (*lib.glob("*.so*"), *lib.glob("*/lib-dynload/*.so")):
        _relocate(binary, lib)
    _compile(lib / standard.name)
    _open_to_all(folder)


def install_interpreter(folder: Path) -> None:
    """Copy the running program as `folder`/bin/python3, with the libpython that it may need.

    A program that names no folder for that library, as RHEL's does not, would look for it among
    the node's own. So the copy is made to name the library by a path.
    """
    program = folder / "bin/python3"
    program.parent.mkdir()
    program.write_bytes(Path(sys.executable).read_bytes())
    program.chmod(0o755)
    _relocate(program, folder / sys.platlibdir)
    code = program.read_bytes()
    needed = re.search(rb"(?<=\0)libpython3[\w.]+\.so\.1\.0(?=\0)", code)
    loaded = re.search(r" (/.*/libpython3[\w.]+)$", Path("/proc/self/maps").read_text(), re.M)
    if not (needed and loaded):
        return
    if b"$ORIGIN" in code and (folder / sys.platlibdir / needed[0].decode()).exists():
        return
    shutil.copy(loaded[1], program.with_name(_LIBPYTHON))
    path = f"$ORIGIN/{_LIBPYTHON}".encode().ljust(len(needed[0]), b"\0")
    program.write_bytes(code[: needed.start()] + path + code[needed.end() :])


def _relocate(binary: Path, lib: Path) -> None:
    """Point its search path, if that is the original's folder, at the copy's.

    Otherwise the original's owner could put a library there for root to load.
    """
    old = f"{sysconfig.get_config_var('LIBDIR')}\0".encode()
    new = f"$ORIGIN/{os.path.relpath(lib, binary.parent)}\0".encode()
    if sys.base_prefix != "/usr" and len(new) <= len(old) and not binary.is_symlink():
        binary.chmod(0o755)
        binary.write_bytes(binary.read_bytes().replace(old, new.ljust(len(old), b"\0")))


def libraries() -> list[importlib.metadata.Distribution]:
    """List the installed distributions that the node code needs, with their dependencies."""
    found: dict[str, importlib.metadata.Distribution] = {}
    wanted = list(_REQUIRED)
    while wanted:
        name, _, condition = wanted.pop().partition(";")
        try:
            library = importlib.metadata.distribution(re.split(r"[^\w.-]", name)[0])
        except importlib.metadata.PackageNotFoundError:
            if condition:
                continue
            raise InputError(f"{name} is not installed. Install heldout again.") from None
        if library.name not in found:
            found[library.name] = library
            wanted += [line for line in library.requires or [] if "extra ==" not in line]
    return [found[name] for name in sorted(found)]


def install_libraries(folder: Path) -> None:
    """Copy `libraries()` into `folder`."""
    for library in libraries():
        if not library.files:
            raise InputError(f"{library.name} does not list its files. Install it with pip.")
        for name in _importable(library.files):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(name.locate(), folder / name)
    _compile(folder)
    _open_to_all(folder)


def _importable(
    names: Iterable[importlib.metadata.PackagePath],
) -> list[importlib.metadata.PackagePath]:
    return [n for n in names if not {"..", "__pycache__", *_OF_THIS_MACHINE} & set(n.parts)]


def install_code(prefix: Path) -> None:
    """Copy our two packages into `prefix`/lib, and the scripts of slurm-conf/ into `prefix`/bin."""
    for package in (Path(heldout.__file__).parent, Path(__file__).parent):
        copy = prefix / "lib" / package.name
        shutil.copytree(package, copy, ignore=shutil.ignore_patterns("share", "__pycache__"))
        _compile(copy)
        _open_to_all(copy)
    (prefix / "bin").mkdir()
    for script in _SCRIPTS:
        Path(shutil.copy(shipped.SLURM_CONF / script, prefix / "bin")).chmod(0o755)
    for folder in (prefix, prefix / "bin", prefix / "lib"):
        folder.chmod(0o755)


def _compile(folder: Path) -> None:
    """In one process, and with no time or folder in the result, so that its bytes never vary."""
    command = [sys.executable, "-I", "-S", "-B", "-m", "compileall", "-q", "-s", str(folder.parent)]
    command += ["--invalidation-mode=checked-hash", str(folder)]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def _open_to_all(folder: Path) -> None:
    subprocess.run(["chmod", "-R", "u+w,go=rX", folder], check=True)
