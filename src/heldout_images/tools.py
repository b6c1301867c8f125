"""Programs that we fetch on first use, and the cache that holds them.

Nothing is installed on the host. A cache entry is a folder that is filled under another name and
then renamed, so an entry that exists is complete.
"""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from heldout.errors import InputError
from heldout.formats.base import printable

SYSTEM_CACHE = Path("/var/cache/heldout")
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_APPTAINER_HELPERS = ("mksquashfs", "unsquashfs", "squashfuse", "squashfuse_ll", "fuse-overlayfs")


def cache() -> Path:
    """Return the folder where new entries of the cache go."""
    if chosen := os.environ.get("HELDOUT_CACHE"):
        return Path(chosen).absolute()
    return SYSTEM_CACHE if os.geteuid() == 0 else Path.home() / ".cache" / "heldout"


def entry_name(kind: str, *inputs: str) -> str:
    """Name an entry after its inputs and this host, since a home may serve several hosts."""
    host = (platform.machine(), *platform.libc_ver())
    return f"{kind}-{hashlib.sha256(repr((host, inputs)).encode()).hexdigest()[:24]}"


def cached(name: str, fill: Callable[[Path], None], *, private: bool = False) -> Path:
    """Return the entry of this name. If there is none, `fill` makes it in an empty folder."""
    entry = cache() / name
    for found in (entry, SYSTEM_CACHE / name):
        if os.access(found, os.R_OK | os.X_OK):
            return found
    try:
        if not entry.parent.is_dir():
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.parent.chmod(0o755)
        with open(entry.with_name(f".{name}.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                _make_entry(entry, fill, private)
    except OSError as error:
        raise InputError(
            f"cannot add {name} to the cache {entry.parent}: {error}. "
            "Set HELDOUT_CACHE to a folder that you can write and that has room."
        ) from error
    return entry


def _make_entry(entry: Path, fill: Callable[[Path], None], private: bool) -> None:
    prefix = f".{entry.name}.partial-"
    for interrupted in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        staged = Path(scratch, "entry")
        staged.mkdir()
        fill(staged)
        modes = "u+rwX,go=" if private else "u+rwX,go=rX"
        # No set-uid program may lie in the cache, where the host's updates would miss it.
        call(["chmod", "-R", f"{modes},a-s", staged], "set the modes of a cache entry")
        staged.rename(entry)


def call(
    command: Sequence[str | Path],
    purpose: str,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> str:
    """Run a set-up program and return its output, or write that to the file `output`.

    `purpose` completes "cannot ...".
    """
    if env is None:
        env = {**os.environ, "PATH": search_path()}
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            umask=0o022,
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise InputError(f"cannot {purpose}: {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise failure(command[0], purpose, done.stderr.strip() or done.stdout or "")
    return done.stdout or ""


def failure(program: str | Path, purpose: str, said: str) -> InputError:
    """The error for a program that failed, with the end of what it said."""
    end = "\n".join(map(printable, said.strip().splitlines()[-8:]))
    return InputError(f"cannot {purpose}: {Path(program).name} said:\n{end}")


def search_path() -> str:
    """Return the caller's PATH, followed by the usual folders."""
    return os.pathsep.join(filter(None, [os.environ.get("PATH"), SYSTEM_PATH]))


def announce(what: str) -> None:
    """Say why this first use takes longer."""
    print(f"heldout: {what} (once, into {cache()})", file=sys.stderr, flush=True)


def apptainer() -> Path:
    """Find Apptainer on PATH, or else fetch conda-forge's build into the cache."""
    if found := shutil.which("apptainer"):
        return Path(found).absolute()
    return cached(entry_name("apptainer"), _install_apptainer) / "bin" / "apptainer"


def conda(package: str) -> Path:
    """Return a prefix in the cache that holds this package of conda-forge's."""
    return cached(entry_name("conda", package), partial(_install_conda, package))


def _install_apptainer(prefix: Path) -> None:
    _install_conda("apptainer>=1.3", prefix)
    _add_helpers(prefix)


def _install_conda(package: str, prefix: Path) -> None:
    name = re.split(r"[<=>]", package)[0].capitalize()
    found = (shutil.which(tool, path=search_path()) for tool in ("micromamba", "mamba", "conda"))
    installer = next(filter(None, found), None)
    if installer is None:
        raise InputError(
            f"{name} is not on PATH, and there is no micromamba, mamba or conda to fetch it "
            f"with. Install {name}, or one of those, and try again."
        )
    announce(f"installing {name} from conda-forge")
    prefix.rmdir()
    channel = ["--override-channels", "--channel", "conda-forge"]
    call(
        [installer, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package],
        f"install {name}",
        env={**os.environ, "CONDA_PKGS_DIRS": str(prefix.with_name("downloads"))},
    )


def _add_helpers(prefix: Path) -> None:
    """Link Apptainer's helpers where it looks first, so that it finds them whatever PATH is."""
    private = prefix / "libexec/apptainer"
    (private / "lib").mkdir(exist_ok=True)
    # It asks ldd about them, which looks for their libraries beside the links.
    libraries = [f"lib/{library.name}" for library in prefix.glob("lib/*.so.*")]
    for name in [*(f"bin/{helper}" for helper in _APPTAINER_HELPERS), *libraries]:
        if not (private / name).exists():
            (private / name).symlink_to(f"../../../{name}")


def debian(packages: Sequence[str]) -> Path:
    """Return a root folder with these packages and the dependencies that the host lacks."""

    def fill(root: Path) -> None:
        announce(f"unpacking Debian's {', '.join(packages)}")
        unpack_debian(packages, root, standalone=False)

    return cached(entry_name("debian", *sorted(packages)), fill)


def program(name: str, package: str) -> Path:
    """Find a program on PATH, or else fetch this Debian package for it."""
    if found := shutil.which(name):
        return Path(found).absolute()
    root = debian([package])
    found = shutil.which(name, path=f"{root}/usr/bin{os.pathsep}{root}/usr/sbin")
    if found is None:
        raise InputError(f"Debian's package {package} has no program {name}. Put one on PATH.")
    libraries = os.pathsep.join(map(str, root.glob("usr/lib/*-linux-*")))
    if not libraries:
        return Path(found)
    line = f'LD_LIBRARY_PATH={shlex.quote(libraries)} exec {shlex.quote(found)} "$@"'

    def fill(folder: Path) -> None:
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)

    return cached(entry_name("launcher", line), fill) / name


def unpack_debian(
    packages: Sequence[str], root: Path, *, standalone: bool, keep: Path | None = None
) -> None:
    """Unpack packages under `root`, with a merged /usr. None of their scripts is run.

    With `standalone`, the dependencies that the host already has are unpacked too, and each
    package is noted in var/lib/dpkg/status.d. The packages' own files go to the folder `keep`.
    """
    if not shutil.which("apt-get", path=search_path()):
        raise InputError(
            f"cannot fetch {', '.join(packages)}: this host has no apt-get. Use a Debian host."
        )
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(prefix="heldout-apt-") as scratch:
        archive = Path(scratch, "files.tar")
        for package in _download(packages, Path(scratch), standalone):
            # `dpkg-deb --extract` would replace the links above with folders.
            script = 'dpkg-deb --fsys-tarfile "$1" >"$2"'
            call(["sh", "-c", script, "sh", package, archive], f"read {package.name}")
            options = ["--keep-directory-symlink", "--no-same-owner", "--no-same-permissions"]
            call(["tar", "-xf", archive, *options], f"unpack {package.name}", cwd=root)
            if standalone:
                notes = root / "var/lib/dpkg/status.d"
                notes.mkdir(parents=True, exist_ok=True)
                fields = call(["dpkg-deb", "--field", package], f"read {package.name}")
                (notes / package.name.partition("_")[0]).write_text(fields)
            if keep:
                shutil.move(package, keep)


def _download(packages: Sequence[str], scratch: Path, standalone: bool) -> list[Path]:
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    # Keep the host's sources and proxies, but not the hooks by which an update changes the host.
    hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
    (scratch / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
    settings = {
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::extended_states": scratch / "extended_states",
        "Dir::Cache": scratch,
        "Dir::Cache::Archives": scratch / "archives",
        "Dir::Log": scratch,
        "Debug::NoLocking": "true",
        "Acquire::Languages": "none",
        "Acquire::Retries": "3",
    }
    if standalone:
        (scratch / "status").touch()
        settings["Dir::State::status"] = scratch / "status"
    scratch.chmod(0o755)  # As root, apt downloads under an account of its own.
    apt = ["apt-get", "--quiet", "--yes", "--config-file", str(scratch / "apt.conf")]
    apt += [f"--option={name}={value}" for name, value in settings.items()]
    purpose = f"download {', '.join(packages)} (check the network and the host's apt sources)"
    call([*apt, "update"], purpose)
    only = ["--download-only", "--reinstall", "--no-install-recommends"]
    call([*apt, "install", *only, "--", *packages], purpose)
    return sorted(scratch.glob("archives/*.deb"))
