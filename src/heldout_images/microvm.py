"""What a site needs for microVMs, made from Debian's packages, and a kernel in the form they boot.

The tools are one folder that needs nothing of its host:

bin/, lib/, share/  QEMU, mke2fs and BusyBox, with their libraries and ROMs
guest.cpio          BusyBox and a bare Python, for the guest's initramfs
base.sif            the guest's root, if its image is only a folder
kernel/             the default kernel
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from heldout import linux_image, sif
from heldout.errors import InputError
from heldout_images import images, machines, tools

DEFAULT_KERNEL = "linux-image-cloud-amd64"  # which boots several times faster than the stock one
# In a lab, which has no network, a line written to the first makes its host fetch the tools.
FETCH_PIPES = Path("/run/lab/fetch-microvm"), Path("/run/lab/fetched-microvm")
_DRIVERS = ["virtio_mmio", "virtio_blk", "virtio_console", "squashfs", "overlay", "ext4"]
_DRIVERS += ["crc32c_generic"]  # which ext4 needs, although no index says so
_ROMS = ("bios-microvm.bin", "linuxboot_dma.bin", "pvh.bin", "kvmvapic.bin")
_LAYOUT = "1"  # raise it when the folder's contents change


def tools_path() -> Path:
    """Where the tools are, or will be once they are fetched."""
    name = tools.entry_name("microvm", _LAYOUT)
    return (tools.SYSTEM_CACHE if (tools.SYSTEM_CACHE / name).exists() else tools.cache()) / name


def site_tools() -> Path:
    """Return the folder of tools, which is made on first use."""
    ask, answer = FETCH_PIPES
    if not tools_path().exists() and ask.is_fifo() and os.access(ask, os.W_OK):
        tools.announce("fetching QEMU and a kernel")
        ask.write_text("\n")
        said = answer.read_text()
        if not tools_path().exists():
            raise InputError(f"the lab's host could not fetch QEMU and a kernel: {said[-1000:]}")
    return tools.cached(tools_path().name, _fill)


def kernel(given: Path | None) -> Path:
    """Return a folder with `vmlinuz` and, in the order of loading, the `modules` that a boot needs.

    `given` is a kernel with those drivers built in, or the root of an unpacked kernel package.
    """
    if given is None:
        return site_tools() / "kernel"
    files = _boot_files(unpacked(given)) if given.is_dir() else {"vmlinuz": _checked(given)}
    name = tools.entry_name("boot", *(f"{n} {sif.digest_of(f)}" for n, f in files.items()))
    return tools.cached(name, lambda entry: _copy(files, entry), private=True) / "kernel"


def unpacked(root: Path) -> machines.Kernel:
    """The one kernel under this root folder."""
    found = list(root.glob("boot/vmlinuz-*"))
    if len(found) != 1:
        raise InputError(
            f"the kernel's folder {root} must hold one boot/vmlinuz-VERSION, with its "
            "lib/modules/VERSION. Unpack a kernel's package there with `dpkg-deb -x`."
        )
    version = found[0].name.removeprefix("vmlinuz-")
    modules = root / "lib/modules" / version
    if not all((modules / name).is_file() for name in ("modules.dep", "modules.builtin")):
        raise InputError(f"{modules} has no index. Run `depmod -b {root} {version}`.")
    whole = machines.Kernel(_checked(found[0]), modules)
    # The folder may be somebody else's, and what it names goes to the site.
    for path in (whole.image, modules, *whole.load_order(_DRIVERS)):
        if not (Path(os.path.realpath(path)).is_relative_to(root.resolve()) and path.exists()):
            raise InputError(
                f"the kernel's folder {root} names {path}, which is not within it. Unpack the "
                f"package again, and run `depmod -b {root} {version}`."
            )
    return whole


def _checked(image: Path) -> Path:
    if not image.is_file():
        raise InputError(f"the kernel {image} does not exist. Check the path.")
    if not linux_image.is_bzimage(image):
        raise InputError(f"{image} is not a Linux kernel for x86. Name a bzImage.")
    return image


def _boot_files(found: machines.Kernel) -> dict[str, Path]:
    modules = enumerate(found.load_order(_DRIVERS))
    return {"vmlinuz": found.image} | {f"modules/{n:02}-{file.name}": file for n, file in modules}


def _copy(files: dict[str, Path], entry: Path, within: str = "kernel") -> None:
    for name, source in files.items():
        (entry / within / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, entry / within / name)


def _fill(entry: Path) -> None:
    qemu, e2fs = machines.qemu_root(), tools.debian(["e2fsprogs"])
    programs = {
        "bin/qemu": qemu / "usr/bin/qemu-system-x86_64",
        "bin/mke2fs": e2fs / "sbin/mke2fs",
    }
    files = programs | {"bin/busybox": machines.busybox(), "base.sif": images.base_image()}
    for root, program in zip((qemu, e2fs), programs.values(), strict=True):
        files |= {f"lib/{library.name}": library for library in _libraries(program, root)}
    files |= {f"lib/{m.name}": m for m in qemu.glob("usr/lib/*/qemu/accel-tcg-x86_64.so")}
    files |= {f"share/{name}": min(qemu.glob(f"usr/share/*/{name}")) for name in _ROMS}
    _copy(files, entry, ".")
    _copy(_boot_files(machines.kernel(DEFAULT_KERNEL)), entry)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        _write_initramfs(Path(scratch), entry / "guest.cpio")


def _libraries(program: Path, root: Path) -> list[Path]:
    """All that it loads: from `root` where that has it, and otherwise from this host."""
    env = {"PATH": tools.SYSTEM_PATH, "LD_LIBRARY_PATH": f"{root}/usr/lib/x86_64-linux-gnu"}
    listed = tools.call(["ldd", program], f"list the libraries of {program.name}", env=env)
    return [Path(path) for path in re.findall(r"(/\S+) \(0x", listed)]


def _write_initramfs(scratch: Path, output: Path) -> None:
    images.unpack(images.base_trunk(), base := scratch / "base")
    python = (base / "usr/bin/python3").resolve()
    files = {"bin/busybox": machines.busybox(), "usr/bin/python3": python}
    files |= {f"lib/{library.name}": library for library in _libraries(python, base)}
    files["lib64/ld-linux-x86-64.so.2"] = base / "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2"
    del files["lib/ld-linux-x86-64.so.2"]
    standard = base / "usr/lib" / python.name
    needed = ["os.py"]  # by which Python finds its library
    for name in ("__init__", "aliases", "utf_8", "ascii"):
        needed += [f"encodings/{name}.py", f"encodings/__pycache__/{name}.*.pyc"]
    for path in (path for pattern in needed for path in standard.glob(pattern)):
        files[str(path.relative_to(base))] = path
    _copy(files, scratch, "guest")
    (scratch / "guest" / standard.relative_to(base) / "lib-dynload").mkdir()
    pack = 'find . | "$0" cpio -o -H newc -R 0:0'
    with output.open("wb") as file:
        command = ["sh", "-c", pack, str(machines.busybox())]
        tools.call(command, "pack the initramfs", cwd=scratch / "guest", output=file)


if __name__ == "__main__":
    try:
        site_tools()
    except InputError as error:
        sys.exit(str(error))
