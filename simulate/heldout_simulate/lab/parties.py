"""Adds the four parties' users to a running lab, with a `heldout` and an sshd for them."""

import importlib.util
import os
import pwd
import shutil
import sys
from pathlib import Path

import click

from heldout.errors import InputError
from heldout_simulate.lab import etc, kernel, layout, processes
from heldout_simulate.lab.processes import system

_HOMES = layout.SHARED / "home"
_SOFTWARE = layout.SHARED / "software"
_SSH = layout.SHARED / "ssh"
_SSHD_PID = layout.PIDS / "sshd.pid"
_PACKAGES = (
    "heldout",
    "heldout_app",
    "heldout_cli",
    "heldout_control",
    "heldout_images",
    "heldout_node",
    "heldout_simulate",
)

_HELDOUT = f"""\
#!/bin/sh
exec {layout.PYTHON}/bin/python3 -I -S -c 'import sys
sys.path += ["{_SOFTWARE}/ours", "{_SOFTWARE}/libraries"]
from heldout_cli.main import main
main()' "$@"
"""
_AS = f"""\
#!/bin/sh
# as USER COMMAND...: run a command as one of the parties, or as the submitting account.
user=$1
shift
cd "{_HOMES}/$user" || exit 2
exec setpriv --reuid "$user" --regid "$user" --clear-groups \\
    env -i HOME="$PWD" USER="$user" LANG=C.UTF-8 PATH={layout.BIN}:/usr/bin:/bin "$@"
"""
_SERVER = f"""\
ListenAddress {layout.LOGIN_ADDRESS}
HostKey {_SSH}/host
PidFile {_SSHD_PID}
AuthorizedKeysFile {_SSH}/authorized
AllowUsers {layout.JOB_ACCOUNT}
AuthenticationMethods publickey
DisableForwarding yes
Banner {_SSH}/banner
"""
_CLIENT = f"""\
Host {layout.SSH_HOST}
    HostName {layout.LOGIN_ADDRESS}
    User {layout.JOB_ACCOUNT}
    ProxyCommand none
"""


def add() -> None:
    """Add the parties' users, their homes and an sshd to the running lab, unless it has them."""
    if os.geteuid() or not layout.PIDS.is_dir():
        raise InputError("run this as root, inside `heldout lab`.")
    if _HOMES.exists():
        return
    os.umask(0o022)
    _HOMES.mkdir()
    installed = layout.JOB_ACCOUNT in (user.pw_name for user in pwd.getpwall())
    for name in (*layout.PARTIES, *[layout.JOB_ACCOUNT] * installed):
        (_HOMES / name).mkdir(0o700)
    for name in layout.PARTIES:
        etc.add_account(name, f"The {name}", str(_HOMES / name), "/bin/sh")
    _add_command()
    if installed:
        _start_sshd()
    for home in _HOMES.iterdir():
        system("chown", "-R", f"{home.name}:{home.name}", home)


def _add_command() -> None:
    """Our Python and our code may lie in a home that only root can enter."""
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        shutil.copytree(Path(spec.origin).parent, _SOFTWARE / "ours" / name)
    system("chmod", "-R", "go=rX", _SOFTWARE)
    kernel.bind(Path(click.__file__).parent.parent, _SOFTWARE / "libraries", read_only=True)
    etc.write(layout.BIN / "heldout", _HELDOUT, 0o755)
    etc.write(layout.BIN / "as", _AS, 0o755)


def _new_key(path: Path) -> str:
    path.parent.mkdir(exist_ok=True)
    system("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", path)
    return path.with_suffix(".pub").read_text()


def _start_sshd() -> None:
    host_key, authorized = _new_key(_SSH / "host"), ""
    for name in ("operator", "evaluator", "provider"):
        folder = _HOMES / name / ".ssh"
        authorized += _new_key(folder / "id_ed25519")
        etc.write(folder / "config", _CLIENT)
        etc.write(folder / "known_hosts", f"{layout.LOGIN_ADDRESS} {host_key}")
    etc.write(_SSH / "authorized", authorized)
    etc.write(_SSH / "banner", "This is heldout's lab. Nothing here lasts.\n")
    etc.write(_SSH / "sshd_config", _SERVER)
    etc.add_account("sshd", "sshd's unprivileged half", "/run/sshd", "/usr/sbin/nologin")
    Path("/run/sshd").mkdir()
    system("/usr/sbin/sshd", "-f", _SSH / "sshd_config", "-E", layout.LOG / "sshd.log")
    if not processes.wait_until(_SSHD_PID.exists):
        raise InputError(f"sshd did not start. See {layout.LOG}/sshd.log.")


if __name__ == "__main__":
    try:
        add()
    except (InputError, OSError) as error:
        sys.exit(f"cannot add the parties: {error}")
