"""A compute node that is a virtual machine: QEMU with OVMF, swtpm, a stock kernel and cgroup v2.

Its only network card is on the lab's bridge. Root on the login node finds these in /run/machine:

    arguments    the kernel's command line, which /run/lab/bin/reboot reads again
    ram          all of the machine's memory, as a file
    own/         what the machine gets at each boot, and the event log that it leaves
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.trust import Boot
from heldout_images import machines
from heldout_node import tpm_tools
from heldout_simulate.lab import etc, layout, machine_guest, network, processes, site, slurm, tpm
from heldout_simulate.lab.processes import system

_NODE = layout.MACHINE_NODE
_OWN = layout.MACHINE / "own"
_COMMAND = layout.MACHINE / "qemu.json"
_PID = layout.MACHINE / "qemu.pid"
_CONSOLE = layout.LOG / f"console-{_NODE}.log"
_ARGUMENTS = "console=ttyS0 quiet panic=-1 init_on_free=1"
_BOOT_SECONDS = 900

_SSHD = """\
HostKey /lab/own/host
AuthorizedKeysFile /lab/own/root.pub
AuthenticationMethods publickey
StrictModes no
DisableForwarding yes
"""
_ON = f"""\
#!/bin/bash
# on NODE COMMAND...: run a command as root on the compute node.
[ "$1" = {_NODE} ] || {{ echo "this lab's only node is {_NODE}" >&2; exit 2; }}
shift
exec ssh -F none -i {layout.MACHINE}/root -o BatchMode=yes -o KexAlgorithms=curve25519-sha256 \\
    -o UserKnownHostsFile={layout.MACHINE}/known_hosts root@{_NODE} "${{*@Q}}"
"""


@dataclass(frozen=True)
class Machine:
    """What the machine is made from. `trust` is given the event log of its first boot."""

    qemu: list[str]
    firmware: Path
    kernel: Path
    initrd: Path
    trust: Callable[[Path], Boot]

    @classmethod
    def fetch(cls, trust: Callable[[Path], Boot]) -> "Machine":
        """Fill the cache with all that the machine needs."""
        if not Path("/dev/net/tun").exists():
            raise InputError("--machine needs /dev/net/tun. Load the kernel's module tun.")
        kernel = machines.kernel()
        initrd = machine_guest.initrd(kernel)
        return cls(machines.qemu(), machines.firmware(), kernel.image, initrd, trust)


def start(machine: Machine, site_key: PrivateKey, maker: tpm.Maker) -> None:
    """Enrol the machine and boot it. That boot becomes the known good one."""
    layout.MACHINE.mkdir(0o700)
    _OWN.mkdir(0o700)
    tpm.manufacture(layout.MACHINE / "tpm", maker)
    site.write_identity(_NODE, site_key, _OWN / "config")
    with tpm.running(layout.MACHINE / "tpm") as tcti:
        site.enrol_tpm(tcti, site_key, _OWN / "config", named=tpm_tools.DEFAULT_TCTI)
        tpm_tools.call(tcti, layout.MACHINE, "shutdown --clear")
    _prepare_ssh()
    shutil.copy(slurm.MUNGE_KEY, _OWN / "munge.key")
    etc.write(_OWN / "start", machine_guest.start_script())
    etc.write(layout.MACHINE / "arguments", f"{_ARGUMENTS}\n")
    etc.write(_COMMAND, json.dumps(_qemu_command(machine)))
    again = shlex.join([sys.executable, "-m", __name__])
    etc.write(layout.BIN / "reboot", f"#!/bin/sh\nexec {again}\n", 0o755)
    network.add_tap(_NODE)
    _power_on()
    site.list_boot(machine.trust(_OWN / "event-log"))


def _prepare_ssh() -> None:
    for key in (_OWN / "host", layout.MACHINE / "root"):
        system("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", key)
    shutil.copy(layout.MACHINE / "root.pub", _OWN)
    etc.write(layout.MACHINE / "known_hosts", f"{_NODE} {(_OWN / 'host.pub').read_text()}")
    etc.write(_OWN / "sshd_config", _SSHD)
    etc.add_account("sshd", "sshd's unprivileged half", "/run/sshd", "/usr/sbin/nologin")
    etc.write(layout.BIN / "on", _ON, 0o755)


def _qemu_command(machine: Machine) -> list[str]:
    size, here = f"{layout.MACHINE_MEMORY >> 20}M", layout.MACHINE
    flash = f"if=pflash,format=raw,file={machine.firmware}"
    command = [
        *machine.qemu,
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
        *("-machine", "q35,memory-backend=ram", "-accel", "tcg", "-cpu", "qemu64,+rdrand"),
        *("-m", size, "-smp", "1", "-serial", f"file:{_CONSOLE}"),
        *("-object", f"memory-backend-file,id=ram,size={size},mem-path={here}/ram,share=on"),
        *("-drive", f"{flash}/OVMF_CODE_4M.fd,readonly=on"),
        *("-drive", f"{flash}/OVMF_VARS_4M.fd,snapshot=on"),
        *("-kernel", str(machine.kernel), "-initrd", str(machine.initrd)),
        *("-chardev", f"socket,id=swtpm,path={here}/tpm/socket"),
        *("-tpmdev", "emulator,id=tpm,chardev=swtpm", "-device", "tpm-tis,tpmdev=tpm"),
        *("-netdev", f"tap,id=net,ifname={_NODE},script=no,downscript=no"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-daemonize", "-pidfile", str(_PID)),
    ]
    shared = {
        "usr": "/usr,readonly=on",
        "etc": "/etc,readonly=on",
        "own": _OWN,
        "lab": layout.SHARED,
    }
    for tag, path in shared.items():
        options = f"mount_tag={tag},security_model=passthrough,multidevs=remap"
        command += ["-virtfs", f"local,path={path},{options}"]
    return command


def _power_on() -> None:
    """Boot with empty memory, and return once the machine has started slurmd."""
    for left in (layout.MACHINE / "ram", _OWN / "up"):
        left.unlink(missing_ok=True)
    state = layout.MACHINE / "tpm"
    system(
        *("swtpm", "socket", "--tpm2", "--tpmstate", f"dir={state}", "--terminate", "--daemon"),
        *("--ctrl", f"type=unixio,path={state}/socket", "--pid", f"file={state}/pid"),
    )
    arguments = (layout.MACHINE / "arguments").read_text().strip()
    system(*json.loads(_COMMAND.read_text()), "-append", arguments)
    processes.wait_until(lambda: (_OWN / "up").exists() or not _running(_PID), _BOOT_SECONDS)
    if not (_OWN / "up").exists():
        raise InputError(f"the machine did not boot. See {_CONSOLE}.")


def _running(pid_file: Path) -> psutil.Process | None:
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(pid_file.read_text()))
        return None if process.status() == psutil.STATUS_ZOMBIE else process
    return None


def _stop(pid_file: Path) -> None:
    with suppress(psutil.NoSuchProcess):
        if process := _running(pid_file):
            process.terminate()
    if not processes.wait_until(lambda: not _running(pid_file)):
        raise InputError(f"the process in {pid_file} did not end.")


def reboot() -> None:
    """Cut the machine's power and boot it again. The trust file stays as it is."""
    if os.geteuid() or not _COMMAND.exists():
        raise InputError("run this as root, inside `heldout lab --machine`.")
    _stop(_PID)
    _stop(layout.MACHINE / "tpm/pid")
    _power_on()
    slurm.wait_for_nodes(local=0)


if __name__ == "__main__":
    try:
        reboot()
    except (InputError, OSError) as error:
        sys.exit(f"cannot reboot the machine: {error}")
