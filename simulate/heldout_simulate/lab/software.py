"""Put Slurm, sudo, SSH, Apptainer and the node code at their usual paths, inside the lab alone."""

import os
import shutil
import stat
import sys
from dataclasses import dataclass
from pathlib import Path

from heldout_images import images, tools
from heldout_node import install
from heldout_node.settings import BASE_IMAGE
from heldout_simulate.lab import etc, kernel, layout, tpm

_SLURM = ("munge", "slurm-client", "slurmctld", "slurmd")
_PACKAGES = (*_SLURM, "iproute2", "openssh-client", "openssh-server", "sudo", "uidmap")
_ACCOUNTING = ("mariadb-server", "slurm-wlm-mysql-plugin", "slurmdbd")
_SET_UID = ("sudo", "newuidmap", "newgidmap")


@dataclass(frozen=True)
class Software:
    """Where the lab's programs are on the host."""

    packages: Path
    apptainer: Path
    node_runtime: Path
    base_image: Path
    tpm: Path | None = None  # further packages

    def overlays(self) -> dict[Path, str]:
        """The folders that the lab covers, each with its lower layers."""
        [libraries] = self.packages.glob("usr/lib/*-linux-*")
        names = ("/usr/bin", "/usr/sbin", "/usr/libexec", f"/usr/lib/{libraries.name}")
        more = {n: f"tpm{n}:" for n in names if self.tpm and (self.tpm / n[1:]).exists()}
        return {
            **{Path(name): f"packages{name}:{more.get(name, '')}{name}" for name in names},
            Path("/etc"): "/etc:packages/etc",
            Path("/usr/local/lib"): "/usr/local/lib",
        }


def fetch(accounting: bool = False, with_tpm: bool = False) -> Software:
    """Fill the cache with all that the lab needs, since it has no network once started."""
    versions = [f"{library.name} {library.version}" for library in install.libraries()]
    recipe = Path(install.__file__).read_text()
    name = tools.entry_name("node-runtime", sys.version, sys.base_prefix, recipe, *versions)
    return Software(
        packages=tools.debian((*_PACKAGES, *(_ACCOUNTING if accounting else ()))),
        apptainer=tools.apptainer().resolve(),
        node_runtime=tools.cached(name, _copy_runtime),
        base_image=images.base_image(),
        tpm=tpm.fetch() if with_tpm else None,
    )


def _copy_runtime(entry: Path) -> None:
    install.install_python(entry / "python")
    install.install_libraries(entry / "lib")


def mount(software: Software, layers: Path, bare: bool) -> None:
    """Cover the system's folders with overlays, whose changes stay in the lab's memory."""
    kernel.mount("tmpfs", layers, "mode=700")
    # Short names, because the options of an overlay cannot hold every path.
    os.chdir(layers)
    kernel.bind(software.packages, Path("packages"))
    if software.tpm:
        kernel.bind(software.tpm, Path("tpm"))
    for folder, lower in software.overlays().items():
        _overlay(folder, lower)
    _finish_packages()
    _add_apptainer(software.apptainer)
    if not bare:
        _add_node_code(software.node_runtime, software.base_image)
    open_fuse()
    os.chdir("/")


def _overlay(folder: Path, lower: str) -> None:
    upper, work = Path(f"upper{folder}"), Path(f"work{folder}")
    upper.mkdir(parents=True)
    work.mkdir(parents=True)
    kernel.mount("overlay", folder, f"lowerdir={lower},upperdir={upper},workdir={work}")


def _finish_packages() -> None:
    """Do what the packages' scripts would have done."""
    for name in _SET_UID:
        program = Path("/usr/bin", name)
        os.chown(program, 0, 0)
        program.chmod(0o4755)
    for program in list(Path("/usr/sbin").glob("slurm*-wlm")):
        _link(program.with_name(program.name.removesuffix("-wlm")), program)
    etc.write(Path("/etc/sudoers"), Path("packages/etc/sudoers").read_bytes(), 0o440)


def _add_apptainer(program: Path) -> None:
    prefix = program.parent.parent
    if prefix not in (Path("/usr"), Path("/usr/local")):
        # It may lie where the lab's accounts cannot go.
        kernel.bind(prefix, layout.APPTAINER_PREFIX, read_only=True)
        program = layout.APPTAINER_PREFIX / program.relative_to(prefix)
    if program != layout.APPTAINER:
        _link(layout.APPTAINER, program)


def _add_node_code(runtime: Path, base_image: Path) -> None:
    install.PREFIX.mkdir(exist_ok=True)
    kernel.mount("tmpfs", install.PREFIX, "mode=755")
    kernel.bind(runtime / "python", install.PREFIX / "python", read_only=True)
    shutil.copytree(runtime / "lib", install.PREFIX / "lib")
    install.install_code(install.PREFIX)
    Path(shutil.copyfile(base_image, install.PREFIX / BASE_IMAGE)).chmod(0o644)


def open_fuse() -> None:
    """Give the lab a /dev/fuse that every account can open.

    The host's may be root's alone, and Apptainer mounts images through it.
    """
    fuse = Path("/dev/fuse")
    os.mknod("fuse", stat.S_IFCHR, fuse.stat().st_rdev)
    os.chmod("fuse", 0o666)
    kernel.bind(Path("fuse"), fuse)


def _link(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)
