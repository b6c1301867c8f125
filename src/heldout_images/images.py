"""Build SIF images: the base from containers/base.def, and a folder on top of it.

The base's file system is compressed once and kept without /app. A build appends /app to a copy of
it, so it runs nothing from the folder and needs neither privileges nor a network. Python
packages belong under /usr, so a build with requirements unpacks the base and compresses it again.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from heldout import shipped
from heldout.errors import InputError
from heldout_images import tools

_SIF_ARCHITECTURES = {"x86_64": "2", "aarch64": "4", "ppc64le": "6", "s390x": "11"}
# Several times faster than the default, gzip, both to build and to start from.
_COMPRESSION = ("-comp", "zstd", "-Xcompression-level", "3")
_PACKING = ("-all-root", "-no-xattrs", "-no-progress", "-exit-on-error", "-mem", "128M")
_TRUNK = "without-app.squashfs"


@dataclass(frozen=True)
class _Member:
    """One file, folder or link, as it will be under /app."""

    path: Path
    mode: int
    link: str = ""


def base_image() -> Path:
    """Return the path of the base image, which is built on first use."""
    definition = (shipped.CONTAINERS / "base.def").read_text()
    name = tools.entry_name("base", definition, *_COMPRESSION)
    return tools.cached(name, lambda entry: _build_base(definition, entry)) / "base.sif"


def base_trunk() -> Path:
    """Return the path of the base's packed file system, without /app."""
    return base_image().with_name(_TRUNK)


def base_packages() -> list[str]:
    """List the Debian packages that base.def names."""
    definition = (shipped.CONTAINERS / "base.def").read_text()
    return str(re.findall(r"^ +debian\.packages (.+)$", definition, re.MULTILINE)[0]).split()


def unpack(trunk: Path, root: Path) -> None:
    """Unpack a squashfs file into the new folder `root`."""
    options = ["-no-xattrs", "-no-progress", "-d", root.name, str(trunk)]
    program = _squashfs_tool("unsquashfs")
    tools.call([program, *options], "unpack the base image", cwd=root.parent, env={})


def pack(root: Path, trunk: Path) -> None:
    """Pack the folder `root` into a squashfs file."""
    _mksquashfs(root.parent, root.name, str(trunk.absolute()), *_COMPRESSION)


def pack_tar(write: Callable[[IO[bytes]], None], trunk: Path) -> None:
    """Pack the tar stream that `write` produces into a squashfs file, without unpacking it."""
    program = _squashfs_tool("mksquashfs")
    command = [str(program), "-", str(trunk), "-tar", "-root-mode", "755", *_COMPRESSION, *_PACKING]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env={}, stdin=subprocess.PIPE, stdout=log, stderr=log)
        assert process.stdin
        # If mksquashfs stops reading, its status and its log say why.
        with suppress(BrokenPipeError), process:
            write(process.stdin)
        if process.wait():
            log.seek(0)
            raise tools.failure(program, "compress the image", log.read().decode(errors="replace"))


def freeze(root: Path, attachments: dict[str, bytes]) -> Path:
    """Make a SIF of a whole root folder, beside it, with named data objects. Return its path."""
    scratch = root.parent
    pack(root, scratch / "squashfs")
    return sif_of_squashfs(scratch, attachments)


def build(folder: Path, output: Path, *, requirements: Path | None = None) -> None:
    """Write an image that holds `folder` at /app and starts its `run`.

    pip installs `requirements` into it, and so may run their code here, as the caller.
    """
    if requirements is not None and not requirements.is_file():
        raise InputError(f"there is no file {requirements}. Name a pip requirements file.")
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name the image's file, such as model.sif.")
    try:
        # An earlier image of the folder may lie inside it.
        earlier = output.parent.resolve() / output.name
        members = [item for item in _members(folder) if folder.resolve() / item.path != earlier]
        _build(folder, members, output, requirements)
    except OSError as error:
        raise InputError(
            f"cannot build {output}: {error}. "
            "Check that the folder is readable, and that the image's folder is writable."
        ) from error


def cached_build(folder: Path) -> Path:
    """Return an image of `folder` from the cache, built again if the folder or the base changed."""
    try:
        members = _members(folder)
        contents = [_describe(folder, member) for member in members]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}. Make it readable.") from error
    name = tools.entry_name("image", base_image().parent.name, *contents)
    ours = any(map(folder.resolve().is_relative_to, (shipped.CONTAINERS, shipped.EXAMPLES)))
    # Root's cache is open to all, and somebody else's model or harness is not ours to publish.
    entry = tools.cached(
        name, lambda staged: _build(folder, members, staged / "image.sif"), private=not ours
    )
    return entry / "image.sif"


def _members(folder: Path) -> list[_Member]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a folder with an executable `run`.")
    members = list(_walk(folder.resolve(), Path()))
    run = folder / "run"
    if not run.is_file():
        raise InputError(f"{folder} has no file `run`. Add the program that starts the image.")
    if not run.stat().st_mode & 0o111:
        raise InputError(f"{run} is not executable. Run `chmod +x` on it.")
    return members


def _walk(root: Path, inside: Path) -> Iterator[_Member]:
    for name in sorted(set(os.listdir(root / inside)) - {"__pycache__"}):
        path = inside / name
        mode = (root / path).lstat().st_mode
        if stat.S_ISLNK(mode):
            yield _Member(path, stat.S_IFLNK, _link_within(root, root / path))
        elif stat.S_ISDIR(mode):
            yield _Member(path, stat.S_IFDIR | 0o755)
            yield from _walk(root, path)
        elif stat.S_ISREG(mode):
            yield _Member(path, stat.S_IFREG | (0o755 if mode & 0o111 else 0o644))
        else:
            raise InputError(f"{root / path} is not a file, a folder or a link. Remove it.")


def _link_within(root: Path, link: Path) -> str:
    """The link's target, written so that it holds wherever the folder is."""
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(root):
        raise InputError(
            f"the link {link} leads out of the folder, to {target}. "
            "Remove it, or replace it with a copy if that belongs in the image."
        )
    return os.path.relpath(target, link.parent)


def _describe(folder: Path, member: _Member) -> str:
    if not stat.S_ISREG(member.mode):
        return repr(member)
    with open(folder / member.path, "rb") as file:
        return f"{member!r} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _build(
    folder: Path, members: list[_Member], output: Path, requirements: Path | None = None
) -> None:
    if not output.parent.is_dir():
        raise InputError(f"there is no folder {output.parent} to write the image in. Make it.")
    trunk = base_trunk()
    # Beside the output, since /tmp is often too small for a model.
    with tempfile.TemporaryDirectory(prefix=".heldout-build-", dir=output.parent) as scratch:
        app = Path(scratch, "app")
        for member in [_Member(Path(), stat.S_IFDIR | 0o755), *members]:
            _copy(member, folder / member.path, app / member.path)
        if requirements is not None:
            trunk = _with_packages(trunk, requirements, Path(scratch).resolve())
        _assemble(trunk, Path(scratch)).replace(output)


def _with_packages(trunk: Path, requirements: Path, scratch: Path) -> Path:
    """A file system like `trunk`, with the packages under /usr/local."""
    root = scratch / "root"
    unpack(trunk, root)
    python = root / "usr/bin/python3"
    packages = root / "usr/local/lib" / python.resolve().name / "dist-packages"
    _pip_install(requirements, python, packages, scratch)
    (root / "usr/local/bin").mkdir(parents=True, exist_ok=True)
    for script in list(packages.glob("bin/*")):
        if script.is_file():
            _move_script(script, root / "usr/local/bin", python)
    tools.call(["chmod", "-R", "u+rwX,go=rX,a-s", root / "usr/local"], "set the packages' modes")
    pack(root, scratch / _TRUNK)
    shutil.rmtree(root)
    return scratch / _TRUNK


def _pip_install(requirements: Path, python: Path, packages: Path, scratch: Path) -> None:
    """Run pip under the base's own Python, so that it picks and compiles files for that one."""
    if importlib.util.find_spec("pip") is None:
        raise InputError(f"requirements need pip. Run `{sys.executable} -m ensurepip`.")
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {"PATH": tools.search_path(), "TMPDIR": str(scratch)}
    pip: list[str | Path] = [sys.executable, "-P", "-m", "pip", "--python", python, "install"]
    pip += ["--no-input", "--no-user", "--target", packages, "--requirement", requirements]
    tools.call(pip, f"install {requirements} with pip", env=environment)


def _move_script(script: Path, folder: Path, python: Path) -> None:
    """pip wrote into the script where Python lay during the build."""
    content = script.read_bytes()
    if content.startswith(b"#!"):
        script.write_bytes(content.replace(os.fsencode(python), b"/usr/bin/python3"))
    script.rename(folder / script.name)


def _copy(member: _Member, source: Path, copy: Path) -> None:
    if stat.S_ISLNK(member.mode):
        copy.symlink_to(member.link)
        return
    if stat.S_ISDIR(member.mode):
        copy.mkdir()
    else:
        shutil.copyfile(source, copy)
    copy.chmod(stat.S_IMODE(member.mode))


def _assemble(trunk: Path, scratch: Path) -> Path:
    """Make a SIF in `scratch` from the base's file system and the folder `scratch`/app."""
    shutil.copyfile(trunk, scratch / "squashfs")
    _mksquashfs(scratch, "app", "squashfs", "-keep-as-directory", "-no-recovery")
    shutil.rmtree(scratch / "app")
    return sif_of_squashfs(scratch, {})


def sif_of_squashfs(
    scratch: Path, attachments: dict[str, bytes], files: Sequence[str] = ()
) -> Path:
    """Make a SIF in `scratch` of the file `scratch`/squashfs, with named data objects.

    `files` are further data objects, which lie in `scratch` already.
    """
    architecture = _SIF_ARCHITECTURES.get(platform.machine())
    if architecture is None:
        raise InputError(f"cannot build on {platform.machine()}. Use `apptainer build` there.")
    primary_squashfs = ["--datatype=4", "--parttype=2", "--partfs=1", f"--partarch={architecture}"]
    _apptainer(scratch, "sif", "new", "image.sif")
    _apptainer(scratch, "sif", "add", "--groupid=1", *primary_squashfs, "image.sif", "squashfs")
    for name, content in attachments.items():
        (scratch / name).write_bytes(content)
    for name in (*attachments, *files):
        generic = ["--groupid=1", "--datatype=7", f"--filename={name}"]
        _apptainer(scratch, "sif", "add", *generic, "image.sif", name)
    image = scratch / "image.sif"
    with open(image, "rb") as file:
        os.fsync(file.fileno())
    return image


def _build_base(definition: str, entry: Path) -> None:
    tools.apptainer()
    tools.announce("building the base image from Debian's packages")
    with tempfile.TemporaryDirectory(prefix="heldout-base-") as name:
        scratch = Path(name)
        tools.unpack_debian(base_packages(), scratch / "debian", standalone=True)
        (scratch / "base.def").write_text(definition)
        # Root in a plain user namespace is enough, and leaves files that the caller can remove.
        plain = ["--ignore-subuid", "--ignore-fakeroot-command"]
        _apptainer(scratch, "build", *plain, "--sandbox", "root", "base.def")
        (scratch / "root").chmod(0o755)
        (scratch / "root/app").rename(scratch / "app")
        pack(scratch / "root", entry / _TRUNK)
        shutil.move(_assemble(entry / _TRUNK, scratch), entry / "base.sif")


def _apptainer(scratch: Path, *arguments: str) -> None:
    # The caller's APPTAINER_* variables must not shape the image.
    environment = {"PATH": tools.SYSTEM_PATH, "APPTAINER_DISABLE_CACHE": "1"}
    for name in ("HOME", "APPTAINER_CONFIGDIR", "APPTAINER_TMPDIR"):
        environment[name] = str(scratch.absolute())
    tools.call([tools.apptainer(), *arguments], "build the image", cwd=scratch, env=environment)


def _squashfs_tool(name: str) -> Path:
    beside = tools.apptainer().resolve().parent.parent / "libexec/apptainer/bin" / name
    return beside if beside.exists() else tools.program(name, "squashfs-tools")


def _mksquashfs(scratch: Path, *arguments: str) -> None:
    program = _squashfs_tool("mksquashfs")
    tools.call([program, *arguments, *_PACKING], "compress the image", cwd=scratch, env={})
