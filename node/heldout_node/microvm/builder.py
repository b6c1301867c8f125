"""The program of a microVM's build sandbox. It runs a set-up in a guest, and freezes the guest."""

import os
import signal
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from . import folders, sparse, supervisor
from .guest import Guest
from .link import Broken

# The installers' records, from which the inventory is made. tar needs at least one file.
_RECORDS = r"""set -f; IFS='
'
exec tar -c etc/hosts $(find . -xdev -type f \( -path '*.dist-info/METADATA' -o -name '*.egg-info' \
    -o -path '*.egg-info/PKG-INFO' -o -path './var/lib/dpkg/status*' \
    -o -path '*/conda-meta/*.json' \))"""
_RECORD_BYTES, _RECORD_FILES = 1 << 30, 100_000


def _late(*_: object) -> NoReturn:
    raise Broken("did not answer within microvm.boot_seconds")


def _build(order: dict[str, Any]) -> int:
    machine, kit = supervisor.machine_of(order), order["kit"]
    machine.format_disk()
    signal.signal(signal.SIGALRM, _late)
    signal.alarm(order["boot_seconds"])
    guest = Guest.boot(machine, for_snapshot=True)
    signal.alarm(0)
    folders.send(guest, Path(kit), kit)
    guest.lend_proxy(urlsplit(os.environ["http_proxy"]).port or 0)
    env = {**os.environ, "HELDOUT_WORKDIR": order["workdir"]}
    named = "echo build >/proc/sys/kernel/hostname; echo 127.0.0.1 build harness >>etc/hosts"
    if status := guest.wait(guest.start(*supervisor.entering(order["command"], env, named))):
        return status
    guest.wait(guest.start("rm", "-rf", f".{kit}"))
    folders.fetch(guest, _RECORDS, Path("/out"), _RECORD_BYTES, _RECORD_FILES)
    guest.freeze(machine)
    for name, packed in supervisor.PACKED.items():
        sparse.pack(machine.folder / name, machine.folder / packed)
        (machine.folder / name).unlink()
    (machine.folder / "version").write_text(guest.qemu.version)
    return 0


def main() -> None:
    supervisor.obey(_build)
