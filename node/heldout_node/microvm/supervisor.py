"""The program of a microVM's container. It starts the guest, and runs the plan's program in it.

Its order is /machine/order.json. The plan's command and variables reach only the guest. It tells
the runner on standard input once the guest is up, and then waits there for the word to go on.
"""

import json
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import folders, qemu, sparse
from .guest import Guest
from .link import Broken

MACHINE = Path("/machine")
ORDER = "order.json"
PACKED = {name: f"{name}.sparse" for name in (qemu.MEMORY, qemu.DISK, qemu.STATE)}
STOPPED = 125  # our exit status if the guest failed, and not its program
_STATE_BYTES = 16 << 20
# The image's own scripts set variables first, and those of the plan then win.
_ENTER = (
    'while [ "$1" != -- ]; do export "$1"; shift; done; shift; '
    '[ -z "$HELDOUT_WORKDIR" ] || cd "$HELDOUT_WORKDIR" || exit 1; exec "$@"'
)
_ACTION = "/.singularity.d/actions/exec"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def machine_of(order: dict[str, Any]) -> qemu.Machine:
    paths = {name: Path(order[name]) for name in ("tools", "kernel", "folder", "image")}
    sizes = {name: order[name] for name in ("offset", "size", "memory", "disk", "cpus")}
    return qemu.Machine(**paths, **sizes)  # type: ignore[arg-type]


def thaw(machine: qemu.Machine, extents: Mapping[str, Sequence[int]]) -> None:
    """Unpack the snapshot that the image holds at these places, into the machine's folder."""
    sizes = {qemu.MEMORY: machine.memory, qemu.DISK: machine.disk, qemu.STATE: _STATE_BYTES}
    for name, size in sizes.items():
        start, length = extents[name]
        try:
            sparse.unpack(machine.image, start, length, machine.folder / name, size)
        except ValueError as error:
            raise Broken(f"has a snapshot whose {name} is damaged: {error}") from None
        if name != qemu.STATE:
            os.truncate(machine.folder / name, size)
    machine.write_header()


def fork(machine: qemu.Machine, log: int = 1) -> Guest:
    """Start a fresh copy of the thawed snapshot, or boot its disk if QEMU cannot restore it."""
    try:
        guest = Guest.restore(machine, log)
    except Broken:
        os.write(log, b"heldout: QEMU cannot restore the memory, so the disk boots cold\n")
        (machine.folder / qemu.MEMORY).unlink()
        return Guest.boot(machine, log)
    guest.refresh()
    return guest


def entering(command: list[str], env: dict[str, str], first: str = ":") -> list[str]:
    """BusyBox's words for running the script `first`, and then a command of the image."""
    words = [*(f"{name}={value}" for name, value in env.items()), "--", *command]
    action = f"$([ ! -e .{_ACTION} ] || echo {_ACTION})"
    script = f'{first}\nexport PATH={_PATH}; exec /bin/busybox chroot . {action} /bin/sh -c "$@"'
    return ["sh", "-ec", script, "sh", _ENTER, "init", *words]


def _start(order: dict[str, Any]) -> Guest:
    machine = machine_of(order)
    # A snapshot is made under emulation, and is most surely restored under it.
    kvm = order["kvm"] and qemu.can_use_kvm() and not (order["snapshot"] and order["emulation"])
    if not (kvm or order["emulation"]):
        raise Broken("cannot use /dev/kvm, and the site allows no emulation")
    machine = replace(machine, kvm=kvm)
    if order["snapshot"]:
        thaw(machine, order["snapshot"])
        return fork(machine)
    machine.format_disk()
    return Guest.boot(machine)


def _settings(order: dict[str, Any]) -> str:
    name = shlex.quote(order["name"])
    steps = [f"echo {name} >/proc/sys/kernel/hostname", f"ulimit -n {order['open_files']}"]
    if not order["snapshot"]:  # whose set-up may have written its own
        steps.append(f"rm -f etc/hosts; echo 127.0.0.1 localhost {name} >etc/hosts")
    if order["fixed_addresses"]:
        steps.append("echo 0 >/proc/sys/kernel/randomize_va_space")
    for place in (f"/proc/self/cwd{target}" for target in order["folders"]):
        steps.append(f"mount -o bind {place} {place}; mount -o remount,bind,ro {place} {place}")
    return "\n".join([*steps, *(["rm -rf out; mkdir out"] if order["out"] else [])])


def _run(order: dict[str, Any]) -> int:
    guest = _start(order)
    os.write(0, guest.qemu.version.encode())
    guest.idle_until(0)
    if not os.read(0, 1):
        return STOPPED
    for target, source in order["folders"].items():
        folders.send(guest, Path(source), target)
    if order["proxy"]:
        guest.lend_proxy(order["proxy"])
    program = guest.start(*entering(order["command"], order["env"], _settings(order)))
    if order["port"]:
        guest.serve(order["port"], program)
    status = guest.wait(program)
    if order["out"]:
        folders.fetch(guest, "exec tar -c -C out .", Path("/out"), *order["out"])
    return status


def obey(work: Callable[[dict[str, Any]], int]) -> None:
    """Do `work` with the order, and exit with its status."""
    try:
        status = work(json.loads((MACHINE / ORDER).read_text()))
    except Broken as error:
        print(f"heldout: the guest {error}", file=sys.stderr, flush=True)
        status = STOPPED
    os._exit(status)  # the container's end takes QEMU with it


def main() -> None:
    obey(_run)
