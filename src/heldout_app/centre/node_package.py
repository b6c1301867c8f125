"""Builds the node's code as a deb and an rpm, whose bytes depend only on what goes into them."""

import json
import os
import platform
import shutil
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from heldout import shipped
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout_app.centre import base_image
from heldout_app.output_paths import check_folder_output
from heldout_app.reproduce.image_build import inventory
from heldout_images import tools
from heldout_node import install
from heldout_node.settings import BASE_IMAGE

NAME = "heldout-node"
SBOM = "sbom.cdx.json"
_SUMMARY = "The code that a compute node runs for heldout, with its own Python"
_TIME = 1_700_000_000  # of every file, since the real times would differ between builds
_DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64el"}
_SCRIPTS = shipped.SLURM_CONF / "package"


@dataclass(frozen=True)
class Built:
    release: str  # the digest that a node with this package signs
    files: list[Path]


def build(folder: Path, base: Path | None) -> Built:
    """Make `folder` with both packages and their SBOM, whole or not at all."""
    check_folder_output(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="heldout-package-") as scratch,
        install.replacing(folder.resolve()) as staged,
    ):
        root = Path(scratch, "root")
        code = root / install.PACKAGED.relative_to("/")
        code.mkdir(parents=True)
        staged.mkdir()
        digest = fill(code, base)[0]
        version = metadata.version("heldout"), digest[:12]
        shutil.copyfile(code / SBOM, staged / SBOM)
        _rpm(_settled(root), Path(scratch, "rpm"), *version, staged)
        _deb(root, *version, staged)
        names = sorted(path.name for path in staged.iterdir())
    return Built(digest, [folder / name for name in names])


def fill(code: Path, base: Path | None) -> tuple[str, list[int]]:
    """Write a whole install. Returns its release digest, and the versions of plan that it runs."""
    install.install(code)
    versions = base_image.add(code, base)
    (code / SBOM).write_text(json.dumps(_sbom(code), indent=1) + "\n")
    (code / SBOM).chmod(0o644)
    return install.write_listing(code), versions


def _sbom(code: Path) -> dict[str, object]:
    """The libraries by their own records, the interpreter, and the base image by its digest."""
    found = inventory.of(code)
    python = {"type": "platform", "name": "CPython", "version": platform.python_version()}
    found["components"].append(python | {"purl": f"pkg:generic/python@{python['version']}"})
    if (code / BASE_IMAGE).exists():
        digest = {"alg": "SHA-256", "content": sha256((code / BASE_IMAGE).read_bytes())}
        found["components"].append({"type": "container", "name": BASE_IMAGE, "hashes": [digest]})
    ours = {"type": "application", "name": NAME, "version": metadata.version("heldout")}
    return found | {"metadata": {"component": ours}}


def _settled(root: Path) -> Path:
    """Give every file one time, and every folder one mode."""
    for path in (root, *root.rglob("*")):
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o755)
        os.utime(path, (_TIME, _TIME), follow_symlinks=False)
    return root


def _call(command: list[str | Path], purpose: str, **variables: str) -> None:
    fixed = {"SOURCE_DATE_EPOCH": str(_TIME), "PATH": tools.search_path(), "LC_ALL": "C"}
    tools.call(command, purpose, env=fixed | variables)


def _deb(root: Path, version: str, build: str, folder: Path) -> None:
    if not (architecture := _DEBIAN_ARCHITECTURES.get(platform.machine())):
        raise InputError(f"no package is made for {platform.machine()}. Use `site render --code`.")
    fields = {
        "Package": NAME,
        "Version": f"{version}+{build}",
        "Architecture": architecture,
        "Maintainer": "The heldout project",
        "Depends": f"libc6 (>= {platform.libc_ver()[1]}), libseccomp2",
        "Recommends": "sudo, uidmap",
        "Suggests": "tpm2-tools",
        "Description": _SUMMARY,
    }
    (control := root / "DEBIAN").mkdir()
    (control / "control").write_text("".join(f"{key}: {value}\n" for key, value in fields.items()))
    (control / "control").chmod(0o644)
    for name, script in {"preinst": "before-change", "prerm": "before-removal"}.items():
        Path(shutil.copyfile(_SCRIPTS / script, control / name)).chmod(0o755)
    deb = folder / f"{NAME}_{fields['Version']}_{architecture}.deb"
    options = ["--root-owner-group", "-Zgzip", "-z1", "--build"]
    _call([tools.program("dpkg-deb", "dpkg"), *options, _settled(root), deb], "build the deb")


def _rpm(root: Path, work: Path, version: str, build: str, folder: Path) -> None:
    scripts = {"pre": "before-change", "preun": "before-removal"}
    spec = [f"Name: {NAME}", f"Version: {version}+{build}", "Release: 1", f"Summary: {_SUMMARY}"]
    spec += ["License: Apache-2.0", "AutoReqProv: no", "Requires: libseccomp, shadow-utils, sudo"]
    spec += [f"Requires: glibc >= {platform.libc_ver()[1]}", "%description", _SUMMARY]
    for section, script in scripts.items():
        spec += [f"%{section}", (_SCRIPTS / script).read_text()]
    spec += ["%files", "%defattr(-,root,root,-)", str(install.PACKAGED), ""]
    work.mkdir()
    (work / "node.spec").write_text("\n".join(spec))
    # rpmbuild removes the root that it is given.
    shutil.copytree(root, work / "root", symlinks=True, copy_function=os.link)
    macros = {
        "_topdir": work,
        "_dbpath": work / "db",
        "_rpmdir": folder,
        "_build_name_fmt": "%%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
        "_buildhost": "heldout",
        "_build_id_links": "none",
        "_binary_payload": "w1.gzdio",
        "use_source_date_epoch_as_buildtime": 1,
        "clamp_mtime_to_source_date_epoch": 1,
    }
    defined = [f"--define={name} {value}" for name, value in macros.items()]
    command, variables = rpm_program("rpmbuild")
    options = ["--quiet", "-bb", f"--buildroot={work / 'root'}", *defined, str(work / "node.spec")]
    _call([command, *options], "build the rpm", HOME=str(work), **variables)


def rpm_program(name: str) -> tuple[Path, dict[str, str]]:
    """One of rpm's programs, and the variables that it needs if it had to be fetched."""
    if shutil.which(name):
        return tools.program(name, "rpm"), {}
    root = tools.debian(["rpm"])
    settings = {"RPM_CONFIGDIR": str(root / "usr/lib/rpm")}
    if (magic := root / "usr/lib/file/magic.mgc").exists():
        settings["MAGIC"] = str(magic)
    return tools.program(name, "rpm"), settings
