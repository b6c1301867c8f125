"""debian13.py [WHEEL] -- PYTEST-ARGUMENTS: run tests in Debian 13, whose Slurm is 24.11.

Run it as root from the checkout. The root folder and a virtual environment are made in the cache on
first use. WHEEL, if given, is installed into a copy of that environment.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from heldout.errors import HeldoutError, InputError
from heldout_images import tools
from heldout_node import linux
from heldout_simulate.lab import kernel, processes

PACKAGES = ("ca-certificates", "libseccomp2", "mount", "procps", "python3-venv")
# How this host reaches its package mirrors.
NETWORK = ("hosts", "resolv.conf", "pip.conf", "ssl/certs/ca-certificates.crt")
RUNTIME, DEV = Path("requirements/runtime.txt"), Path("requirements/dev.txt")
VENV = Path("/opt/venv")


def make_root(root):
    tools.announce("making a Debian 13 root folder")
    mmdebstrap = tools.program("mmdebstrap", "mmdebstrap")
    options = ["--mode=root", "--variant=apt", f"--include={','.join(PACKAGES)}"]
    tools.call(["unshare", "--mount", mmdebstrap, *options, "trixie", root], "make Debian 13")


def enter(root, scratch):
    """Make `root` this process's root, with its changes in `scratch`."""
    checkout, merged = Path.cwd(), scratch / "merged"
    linux.private_mounts()
    for name in ("upper", "work", "merged", "tmp", "var/tmp"):
        (scratch / name).mkdir(parents=True)
    layers = f"lowerdir={root},upperdir={scratch}/upper,workdir={scratch}/work"
    kernel.mount("overlay", merged, layers)
    for name in ("tmp", "var/tmp"):
        (scratch / name).chmod(0o1777)
        kernel.bind(scratch / name, merged / name)
    for name in NETWORK:
        if Path("/etc", name).exists():
            (merged / "etc" / name).unlink(missing_ok=True)
            shutil.copy(Path("/etc", name), merged / "etc" / name)
    kernel.bind(tools.apptainer().resolve().parents[1], merged / "opt/apptainer", read_only=True)
    for folder in map(Path, ("/dev", "/proc", "/sys", tools.cache(), checkout)):
        kernel.bind(folder, merged / folder.relative_to("/"))
    # Not chroot, in which the kernel makes no user namespace.
    os.chdir(merged)
    tools.call(["pivot_root", ".", "mnt"], "enter Debian 13")
    os.environ["PATH"] = f"{VENV}/bin:{tools.SYSTEM_PATH}:/opt/apptainer/bin"
    os.chdir(checkout)
    tools.call(["umount", "--lazy", "/mnt"], "leave the host's files")


def pip(*arguments):
    tools.call([VENV / "bin/pip", "install", *arguments], "install Python packages")


def make_venv(entry):
    tools.announce("installing heldout and pytest for Debian 13")
    kernel.bind(entry, VENV)
    tools.call(["/usr/bin/python3", "-m", "venv", VENV], "make a virtual environment")
    pip("--require-hashes", "--requirement", RUNTIME)
    pins = [line.split()[0] for line in DEV.read_text().splitlines() if line.startswith("pytest")]
    pip(*pins)
    pip("--no-deps", "--editable", ".")
    tools.call(["umount", VENV], "finish the virtual environment")


def inside(root, scratch, wheels, arguments):
    inputs = hashlib.sha256(RUNTIME.read_bytes() + DEV.read_bytes()).hexdigest()
    name = tools.entry_name("debian13-venv", root.name, os.getcwd(), inputs)
    copies = {Path("/tmp", wheel.name): wheel.read_bytes() for wheel in wheels}
    enter(root, scratch)
    venv = tools.cached(name, make_venv)
    shutil.rmtree(VENV, ignore_errors=True)
    shutil.copytree(venv, VENV, symlinks=True)
    for wheel, content in copies.items():
        wheel.write_bytes(content)
        pip("--no-deps", "--no-index", wheel)
    return subprocess.call([VENV / "bin/pytest", "-p", "no:cacheprovider", *arguments])


def main(arguments):
    split = arguments.index("--")
    wheels = [Path(wheel) for wheel in arguments[:split]]
    for wheel in wheels:
        if wheel.suffix != ".whl" or not wheel.is_file():
            raise InputError(f"{wheel} is not a wheel. Name one for Debian 13's Python and Slurm.")
    if os.geteuid():
        raise InputError("these tests start Slurm, which needs root. Use sudo.")
    root = tools.cached(tools.entry_name("debian13", *PACKAGES), make_root)
    with tempfile.TemporaryDirectory(prefix="heldout-debian13-", dir="/var/tmp") as scratch:
        child = partial(inside, root, Path(scratch), wheels, arguments[split + 1 :])
        if (pid := os.fork()) == 0:
            processes.live(child)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except HeldoutError as error:
        sys.exit(f"debian13: {error}")
