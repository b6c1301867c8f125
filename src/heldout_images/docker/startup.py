"""Adds what a run needs to an image: mount points, a shell, and the scripts that start it."""

import json
import platform
import posixpath
import re
import shlex
import struct

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_images import tools
from heldout_images.docker.manifests import Settings
from heldout_images.docker.tars import reading
from heldout_images.docker.tree import File, Folder, Tree

# A run mounts over the first ones in every container, so nothing in them would be seen.
_COVERED = ("dev", "proc", "sys", "tmp", "var/tmp", "home/heldout")
_MOUNT_POINTS = ("data", "inputs", "out", "run/heldout", "etc")
# Where an image may well keep files, and what becomes of them.
_LOST = {
    **dict.fromkeys(("tmp", "var/tmp", "home/heldout"), "are left out, as a run has its own there"),
    "inputs": "are hidden if the image is offered or given inputs",
    **dict.fromkeys(("data", "out"), "are hidden if the image is a harness"),
}
_ETC = {
    "passwd": "root:x:0:0:root:/root:/bin/sh\n",
    "group": "root:x:0:\n",
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "hostname": "",
    "resolv.conf": "",
}
# Names that are the run's, the runtime's or the shell's, and names that a shell cannot hold.
_NOT_THE_IMAGES = re.compile(
    r"HOME|PWD|IFS|OPTIND|PPID|E?UID|GID|SHELLOPTS|BASHOPTS|BASH_VERSINFO"
    r"|(HELDOUT_|APPTAINER|SINGULARITY|SING_USER_|__).*|[0-9].*|.*[^A-Za-z0-9_].*|",
    re.DOTALL,
)
_ELF_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le", 22: "s390x", 243: "riscv64"}

# Apptainer reads env/*.sh in order, and sets the plan's variables right after 99-base.sh.
_LIBRARIES = """\
# Apptainer puts a GPU's libraries here.
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
"""
# The simulator starts with this script, and has set the plan's variables beforehand.
_EXEC = f"""\
#!/bin/sh
[ "$PATH" != {tools.SYSTEM_PATH} ] || unset PATH
__given=$(export -p)
for __script in /.singularity.d/env/*.sh; do
    [ "$__script" != /.singularity.d/env/99-base.sh ] || eval "$__given"
    . "$__script"
done
exec "$@"
"""
_NO_PROGRAM = "echo 'The image has no entry point. Give the plan a command.' >&2; exit 2"


def furnish(tree: Tree, settings: Settings, labels: dict[str, str]) -> list[str]:
    """Make the tree into a SIF's root. Return what the user should know of the changes."""
    variables = {"PATH": tools.SYSTEM_PATH}
    variables |= dict(line.split("=", 1) for line in settings.env if "=" in line)
    left_out = list(filter(_NOT_THE_IMAGES.fullmatch, variables))
    workdir = posixpath.normpath("/" + (settings.workdir or "").lstrip("/"))
    entrypoint = [] if settings.entrypoint == [""] else settings.entrypoint

    notes = _make_mount_points(tree)
    tree.folder(workdir)  # Docker makes it too
    if any(workdir.startswith(f"/{covered}/") for covered in _COVERED):
        notes.append(f"a run will not find the working folder {workdir}. Give the plan a workdir")
    if left_out:
        notes.append(f"these variables cannot be set, and are left out: {', '.join(left_out)}")
    if not _is_program(tree, "/bin/sh"):
        _add_shell(tree)
        notes.append("the image has no /bin/sh, so a small one is added")
    _check_machine(tree, "/bin/sh")
    if not (command := [*entrypoint, *settings.cmd]):
        notes.append("the image has no entry point, so a plan must give it a command")
    elif program := _which(tree, command[0], variables["PATH"], workdir):
        _check_machine(tree, program)
    else:
        notes.append(f"the entry point {command[0]} is not an executable file of the image")

    exports = (f"export {n}={shlex.quote(v)}\n" for n, v in variables.items() if n not in left_out)
    scripts = {
        "env/10-image.sh": "".join(exports),
        "env/99-base.sh": _LIBRARIES,
        "env/99-workdir.sh": _default_workdir(workdir),
        "actions/exec": _EXEC,
        "runscript": _runscript(entrypoint, settings.cmd, workdir),
        "labels.json": json.dumps(labels, indent=1),
    }
    tree.root.entries[".singularity.d"] = Folder({"libs": Folder()})
    for name, text in scripts.items():
        folder, last = posixpath.split(f"/.singularity.d/{name}")
        tree.folder(folder).entries[last] = File(text.encode(), executable=True)
    return [printable(note) for note in notes]


def _default_workdir(workdir: str) -> str:
    """A container's PID 1 enters this folder, so that a plan's `command` starts there too."""
    return f'[ -n "${{HELDOUT_WORKDIR-}}" ] || export HELDOUT_WORKDIR={shlex.quote(workdir)}\n'


def _runscript(entrypoint: list[str], cmd: list[str], workdir: str) -> str:
    """As in Docker, arguments replace CMD and follow ENTRYPOINT."""
    # Plain Apptainer, or an older node, has not entered the folder. A plan's own is left alone.
    folder = shlex.quote(workdir)
    lines = ["#!/bin/sh", f'[ "${{HELDOUT_WORKDIR:-}}" != {folder} ] || cd {folder} || exit']
    lines.append(f'[ "$#" -gt 0 ] || set -- {shlex.join(cmd)}')
    if not entrypoint:
        lines.append(f'[ "$#" -gt 0 ] || {{ {_NO_PROGRAM}; }}')
    return "\n".join([*lines, f'exec {shlex.join(entrypoint)} "$@"', ""])


def _make_mount_points(tree: Tree) -> list[str]:
    """Through a link, a mount would land somewhere else, and the broker would refuse the run."""
    notes = []
    for path in (*_COVERED, *_MOUNT_POINTS):
        folder, steps = tree.root, path.split("/")
        for depth, step in enumerate(steps, 1):
            if not isinstance(found := folder.entries.get(step), Folder):
                if found:
                    notes.append(f"/{'/'.join(steps[:depth])} is replaced by an empty folder")
                found = folder.entries[step] = Folder()
            folder = found
        if path in _LOST and _has_file(folder):
            notes.append(f"the files in /{path} {_LOST[path]}. Move any that are needed")
        if path in _COVERED:
            folder.entries.clear()
        if path.endswith("tmp"):
            folder.mode = 0o1777
    for name, default in _ETC.items():
        found = tree.find(f"/etc/{name}")
        kept = found if isinstance(found, File) and found.size else File(default.encode())
        tree.folder("/etc").entries[name] = kept
    return notes


def _has_file(folder: Folder) -> bool:
    unseen = list(folder.entries.values())
    while unseen:
        if not isinstance(node := unseen.pop(), Folder):
            return True
        unseen += node.entries.values()
    return False


def _add_shell(tree: Tree) -> None:
    """Add the dash of Debian's initramfs, which has a C library of its own under a unique name.

    A static bash would load the image's name-service modules, which are for another C library.
    BusyBox prefers its own commands to the image's, and mksh holds a descriptor that is refused.
    """
    debian = tools.debian(["klibc-utils", "libklibc"]) / "usr/lib"
    tree.folder("/bin").entries["sh"] = File(
        (debian / "klibc/bin/sh").read_bytes(), executable=True
    )
    for library in debian.glob("klibc-*.so"):
        for folder in ("/lib", "/usr/lib"):  # Debian's releases differ in where it is sought
            tree.folder(folder).entries[library.name] = File(library.read_bytes(), executable=True)


def _is_program(tree: Tree, path: str) -> bool:
    return isinstance(found := tree.find(path), File) and found.executable


def _which(tree: Tree, program: str, search_path: str, workdir: str) -> str | None:
    folders = [""] if "/" in program else search_path.split(":")
    paths = (posixpath.join(workdir, folder, program) for folder in folders)
    return next((path for path in paths if _is_program(tree, path)), None)


def _check_machine(tree: Tree, path: str) -> None:
    """An image that was cross-built by mistake names one architecture and holds another."""
    if not isinstance(found := tree.find(path), File):
        return
    with reading(f"the file {path!r}"), found.open() as file:
        start = file.read(20)
    if len(start) == 20 and start.startswith(b"\x7fELF"):
        [number] = struct.unpack_from("<H" if start[5] == 1 else ">H", start, 18)
        if (machine := _ELF_MACHINES.get(number, platform.machine())) != platform.machine():
            raise InputError(
                f"the image's {printable(path)} is a program for {machine}, and this machine is "
                f"{platform.machine()}. Ask the vendor for a build for {platform.machine()}."
            )
