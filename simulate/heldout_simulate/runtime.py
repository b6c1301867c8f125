"""The simulator's runtime: plain namespaces in place of Apptainer."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from heldout import layout, sif
from heldout.errors import ReasonError
from heldout.formats import observed
from heldout.formats.plan import Blob
from heldout_node import linux
from heldout_node.runner import seccomp
from heldout_node.runner.memory import hosts
from heldout_node.runner.network import Network
from heldout_node.runner.process_runtime import ProcessRuntime
from heldout_node.runner.sandbox import RUNSCRIPT, Sandbox, User

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Not the whole of /usr: checkouts and data often live in /usr/src or /usr/local.
_SYSTEM = [
    *(f"{top}/{name}" for top in ("/usr", "") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs"),
]
_OURS = {"/dev", "/proc", "/sys"}
_EXPORT = 'while [ "$1" != -- ]; do export "$1"; shift; done; shift; exec "$@"'


def lent_paths() -> list[Path]:
    """What a folder image sees of the host, read-only."""
    python = Path(sys.executable).resolve()
    libraries = Path(sysconfig.get_path("stdlib")).parent
    found = [Path(name) for name in _SYSTEM if os.path.lexists(name)]
    return found + [p for p in (python, libraries) if not any(map(p.is_relative_to, found))]


class Namespaces(ProcessRuntime):
    def __init__(self, unsquashfs: list[Path]) -> None:
        """`unsquashfs` is that program and the folders it needs, if the plan has a SIF."""
        self._unsquashfs = unsquashfs

    def prepare(self, memory: Path, users: Mapping[str, User], *, base: bool) -> observed.Runtime:
        self._memory = memory  # a folder image needs no base, since it borrows the host's files
        return observed.Runtime(name="namespaces", version=f"Linux {os.uname().release}")

    def load(self, image: Blob, path: Path, user: User) -> None:
        """Replace a SIF by its files. The image is hostile, so that happens in a sandbox too."""
        if image.kind != "sif":
            return
        if (offset := sif.root_offset(path)) is None:
            raise ReasonError("image-unusable", "the SIF has no squashfs root")
        packed = path.rename(path.with_name("image.sif"))
        path.mkdir()
        os.chown(path, user.uid, user.gid)
        unpack = [
            "/usr/bin/timeout",
            "-sKILL",
            "1800",
            str(self._unsquashfs[0]),
            "-quiet",
            "-no-progress",
            "-no-xattrs",
            "-force",
        ]
        unpack += ["-no-exit-code", "-offset", str(offset), "-dest", "/out", "/sif"]
        sandbox = Sandbox(
            name="model",
            user=user,
            folder=path.parent,
            kind="sif",
            binds=[(packed, "/sif", False), (path, "/out", True)],
            env={},
            command=[],
            arguments=[],
            limits={"core": 0},
        )
        lent = {str(p): p for p in (*lent_paths(), *self._unsquashfs[1:])}
        command = _enter(sandbox, lent, unpack, "/", _PATH)
        result = Network(isolated=True).call(
            lambda: subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True)
        )
        packed.unlink()
        if result.returncode:
            raise ReasonError("image-unusable", result.stderr[-300:].decode(errors="replace"))

    def command(self, sandbox: Sandbox, init: list[str]) -> tuple[list[str], dict[str, str]]:
        image = sandbox.image
        if sandbox.kind == "sif":
            lent = _image_root(image)
            # The image's own scripts set variables first, and those of the plan then win.
            variables = [f"{n}={v}" for n, v in (_of_apptainer(sandbox) | sandbox.env).items()]
            program = ["/.singularity.d/actions/exec", "/bin/sh", "-c", _EXPORT, "env", *variables]
            program += ["--", *init, *(sandbox.command or [RUNSCRIPT])]
            return _enter(sandbox, lent, program, "/", _PATH), {}
        lent = {"/app": image} | {str(path): path for path in lent_paths()}
        python = sandbox.folder / "python3"
        python.unlink(missing_ok=True)
        python.symlink_to(Path(sys.executable).resolve())
        lent["/.heldout/python3"] = python
        program = [*init, *(sandbox.command or ["/app/run"])]
        return _enter(
            sandbox, lent, program, "/" if sandbox.command else "/app", f"/.heldout:{_PATH}"
        ), {}


def _of_apptainer(sandbox: Sandbox) -> dict[str, str]:
    """The variables that Apptainer would set, which some programs take as a sign of a container."""
    twice = {
        "BIND": ",".join([*(target for _, target, _ in sandbox.binds), "/dev/full"]),
        "CONTAINER": str(sandbox.image),
        "ENVIRONMENT": "/.singularity.d/env/91-environment.sh",
        "NAME": "image",
        "NO_EVAL": "1",
    }
    named = {f"{tool}_{n}": v for tool in ("APPTAINER", "SINGULARITY") for n, v in twice.items()}
    prompt = {"PS1": "Apptainer> ", "PROMPT_COMMAND": 'PS1="Apptainer> "; unset PROMPT_COMMAND'}
    return named | prompt | {"APPTAINER_APPNAME": "", "APPTAINER_COMMAND": "exec"}


def _image_root(image: Path) -> dict[str, Path]:
    """An unpacked SIF's top level. Folders that we mount into are lent piece by piece."""
    lent: dict[str, Path] = {}
    for path in image.iterdir():
        if path.name in ("etc", "var", "home", "run") and not path.is_symlink() and path.is_dir():
            lent |= {f"/{path.name}/{child.name}": child for child in path.iterdir()}
        elif path.name not in ("etc", "var", "home", "run"):
            lent[f"/{path.name}"] = path
    return {target: path for target, path in lent.items() if target not in _OURS}


def _enter(
    sandbox: Sandbox, lent: dict[str, Path], program: list[str], cwd: str, path: str
) -> list[str]:
    bound = {target for _, target, _ in sandbox.binds}
    own = {target: text for target, text in _etc(sandbox).items() if target not in bound}
    taken = {*own, *bound}
    stdlib = Path(sysconfig.get_path("stdlib"))
    order = {
        "root": str(sandbox.folder / "runtime"),
        "lent": {target: str(source) for target, source in lent.items() if target not in taken},
        "hidden": [str(stdlib / "site-packages")] if sandbox.kind == "folder" else [],
        "binds": [(str(source), target, writable) for source, target, writable in sandbox.binds],
        "files": own,
        "hostname": sandbox.name,
        "uid": sandbox.user.uid,
        "gid": sandbox.user.gid,
        "limits": sandbox.limits,
        "seccomp": seccomp.profile(memory_files=sandbox.memory_files),
        "program": [*program, *sandbox.arguments],
        "cwd": cwd,
        "env": {"HOME": layout.HOME, "PATH": path, **sandbox.env},
    }
    file = sandbox.folder / "order.json"
    file.write_text(json.dumps(order))
    script = Path(__file__).with_name("enter.py")
    return [
        sys.executable,
        "-I",
        "-S",
        str(script),
        str(Path(linux.__file__).parent.parent),
        str(file),
    ]


def _etc(sandbox: Sandbox) -> dict[str, str]:
    uid, gid = sandbox.user.uid or 1000, sandbox.user.gid or 1000
    written = {
        "/etc/passwd": f"{sandbox.name}:x:{uid}:{gid}::{layout.HOME}:/bin/sh\n",
        "/etc/group": f"heldout:x:{gid}:\n",
        "/etc/hostname": f"{sandbox.name}\n",
        "/etc/hosts": hosts(sandbox.name),
    }
    if os.path.exists("/etc/resolv.conf"):
        written["/etc/resolv.conf"] = Path("/etc/resolv.conf").read_text()
    return written
