"""Starts QEMU. A plan chooses sizes, a kernel and an image, and no other argument."""

import ctypes
import json
import mmap
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .link import Broken

PROGRAM = "bin/qemu"  # in the site's tools
KERNEL, MODULES = "vmlinuz", "modules"  # in a kernel's folder
MEMORY, DISK, STATE = "memory", "disk", "state"  # in a guest's folder
DEVICES = ("virtio-blk-device", "virtio-blk-device", "virtio-serial-device", "virtserialport")
# x86-64-v2. With `enforce`, a host that lacks one of these features refuses.
CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+lahf-lm,-svm,enforce"
_GUESTS_CODE = ("__init__.py", "agent.py", "link.py")
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_HEADER = "header"
_SET_THP_DISABLE = 41
_RDTSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl rdx, 32; or rax, rdx; ret


@dataclass(frozen=True)
class Machine:
    tools: Path
    kernel: Path
    folder: Path  # of its memory and its disk
    image: Path
    offset: int  # this and the next are of the squashfs within the image
    size: int | None
    memory: int
    disk: int
    cpus: int
    kvm: bool = False

    def program(self, name: str) -> list[str]:
        """The words that start one of the tools, with their own libraries."""
        libraries = self.tools / "lib"
        loader = libraries / "ld-linux-x86-64.so.2"
        return [str(loader), "--library-path", str(libraries), str(self.tools / name)]

    def arguments(self, *, fork: bool, console: int, port: int, monitor: int) -> list[str]:
        """A fork maps the memory and opens the disk copy-on-write, and so changes neither."""
        size = f",size={self.size}" if self.size else ""
        memory = f"size={self.memory},mem-path={self.folder / MEMORY}"
        drive = "if=none,format=raw,file.locking=off"
        disk = f"file={self.folder / DISK},cache=unsafe,discard=unmap"
        if fork:
            disk, drive_of_disk = f"{disk},snapshot=on", "if=none,format=raw"
        else:
            drive_of_disk = drive
        backends = (",drive=image", ",drive=disk", ",max_ports=2", ",chardev=port,nr=1")
        sockets = {"console": console, "port": port, "monitor": monitor}
        options = [
            ("-machine", "microvm,memory-backend=ram,rtc=on"),
            ("-accel", "kvm" if self.kvm else "tcg,tb-size=256"),
            ("-cpu", CPU),
            ("-smp", str(self.cpus)),
            ("-m", f"{self.memory}B"),
            ("-object", f"memory-backend-file,id=ram,{memory},share={'off' if fork else 'on'}"),
            ("-L", str(self.tools / "share")),
            ("-display", "none"),
            ("-nic", "none"),
            ("-sandbox", _SANDBOX),
            ("-global", "virtio-mmio.force-legacy=false"),
            *(("-chardev", f"socket,id={name},fd={fd}") for name, fd in sockets.items()),
            ("-serial", "chardev:console"),
            ("-mon", "monitor,mode=control"),
            (
                "-drive",
                f"id=image,{drive},readonly=on,file={self.image},offset={self.offset}{size}",
            ),
            ("-drive", f"id=disk,{drive_of_disk},{disk}"),
            *(("-device", "".join(pair)) for pair in zip(DEVICES, backends, strict=True)),
            ("-kernel", str(self.folder / _HEADER if fork else self.kernel / KERNEL)),
        ]
        flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
        return [*self.program(PROGRAM), *flags, *(word for pair in options for word in pair)]

    def write_header(self) -> None:
        """A fork needs the ROM that comes with -kernel, but not QEMU's copy of a whole kernel."""
        with (self.kernel / KERNEL).open("rb") as file:
            (self.folder / _HEADER).write_bytes(file.read(1 << 18))

    def format_disk(self) -> None:
        with (self.folder / DISK).open("wb") as disk:
            disk.truncate(self.disk)
        options = ["-qF", "-t", "ext4", "-m0", "-O", "^has_journal", "-E", "lazy_itable_init=1"]
        subprocess.run([*self.program("bin/mke2fs"), *options, disk.name], env={}, check=True)

    def boot_arguments(self, *, clear_freed: bool) -> list[str]:
        """Write the initramfs: the site's programs, our code, and the kernel's modules."""
        tree, ours = self.folder / "initramfs", Path(__file__).parent
        (tree / "microvm").mkdir(parents=True)
        Path(shutil.copyfile(ours / "init.sh", tree / "init")).chmod(0o755)
        for name in _GUESTS_CODE:
            shutil.copyfile(ours / name, tree / "microvm" / name)
        if (self.kernel / MODULES).is_dir():
            shutil.copytree(self.kernel / MODULES, tree / MODULES, symlinks=True)
        initrd = Path(shutil.copyfile(self.tools / "guest.cpio", self.folder / "initrd"))
        with initrd.open("ab") as file:
            names = b"\n".join(bytes(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
            pack = [str(self.tools / "bin/busybox"), "cpio", "-o", "-H", "newc", "-R", "0:0"]
            subprocess.run(pack, input=names, cwd=tree, stdout=file, check=True)
        shutil.rmtree(tree)
        words = "console=ttyS0 quiet loglevel=3 panic=-1 reboot=t cryptomgr.notests no_timer_check"
        words += f" init_on_free={clear_freed:d}"
        if not self.kvm:  # on a busy host, the guest would fail to measure this
            words += f" tsc_early_khz={_counter_khz()} tsc=reliable"
        return ["-initrd", str(initrd), "-append", words]


def _counter_khz() -> int:
    """The rate of the CPU's time-stamp counter, which an emulated guest reads as its own."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(_RDTSC)
    counter = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    def reading() -> tuple[int, int, int]:
        """The one of several that was least disturbed."""
        tries = ((time.monotonic_ns(), counter(), time.monotonic_ns()) for _ in range(20))
        return min(tries, key=lambda found: found[2] - found[0])

    first = reading()
    time.sleep(0.03)
    last = reading()
    return (last[1] - first[1]) * 1_000_000 // (last[0] - first[0])


class Qemu:
    """A running QEMU, with our ends of its console, its serial port and its monitor."""

    def __init__(self, machine: Machine, more: list[str], *, fork: bool) -> None:
        pairs = {name: socket.socketpair() for name in ("console", "port", "monitor")}
        theirs = {name: pair[1].fileno() for name, pair in pairs.items()}
        # Each fork would round what it has touched up to pages of 2 MiB.
        ctypes.CDLL(None).prctl(_SET_THP_DISABLE, fork and not machine.kvm, 0, 0, 0)
        self.process = subprocess.Popen(
            [*machine.arguments(fork=fork, **theirs), *more],
            env={"QEMU_MODULE_DIR": str(machine.tools / "lib"), "TMPDIR": str(machine.folder)},
            stdin=subprocess.DEVNULL,
            pass_fds=list(theirs.values()),
        )
        for pair in pairs.values():
            pair[1].close()
        self.console, self.port, self._monitor = (pair[0] for pair in pairs.values())
        self._replies = self._monitor.makefile("rb")
        self._migration = ""
        try:
            number = self._next()["QMP"]["version"]["qemu"]
            self.version = "{major}.{minor}.{micro}".format(**number)
            self._ask("qmp_capabilities")
        except Broken:
            self.close()
            raise

    def migrate(self, state: Path, *, incoming: bool) -> None:
        """Save or load all but the memory, which lies in its own file."""
        if not incoming:
            self._ask("stop")
        chosen = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]
        self._ask("migrate-set-capabilities", capabilities=chosen)
        with state.open("rb" if incoming else "wb") as file:
            self._ask("getfd", file.fileno(), fdname="state")
        self._ask("migrate-incoming" if incoming else "migrate", uri="fd:state")
        while self._migration not in ("completed", "failed"):
            self._next()
        if self._migration == "failed":
            raise Broken("could not be saved or restored")
        if incoming:
            self._ask("cont")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for end in (self._replies, self._monitor, self.console, self.port):
            end.close()

    def _ask(self, command: str, *descriptors: int, **arguments: object) -> None:
        request = json.dumps({"execute": command, "arguments": arguments}).encode()
        try:
            socket.send_fds(self._monitor, [request], descriptors)
        except OSError:
            raise Broken("has stopped") from None
        while "return" not in (reply := self._next()):
            if "error" in reply:
                raise Broken(f"was refused by QEMU: {reply['error']['desc']}")

    def _next(self) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = json.loads(self._replies.readline())
        except (OSError, ValueError):
            raise Broken("has stopped") from None
        if reply.get("event") == "MIGRATION":
            self._migration = reply["data"]["status"]
        return reply


def can_use_kvm() -> bool:
    return os.access("/dev/kvm", os.R_OK | os.W_OK)
