"""Write the lab's /etc: accounts, host names and sudoers. /etc is an overlay by now."""

import grp
import itertools
import pwd
import shlex
from pathlib import Path

from heldout import shipped
from heldout_simulate.lab import kernel, layout

_FIRST_ID = 61000


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Replace a file. It may be a link, and writing through one could reach the host."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch(mode)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def configure(bare: bool) -> None:
    """Add a bystander, the lab's hosts and, unless `bare`, what slurm-conf/ asks for."""
    for folder in (*(() if bare else [layout.CONFIG]), layout.SLURM_CONFIG, layout.SUDOERS):
        # On a cluster's host these can be links to shared folders, which we must not write.
        if folder.is_symlink():
            folder.unlink()
        folder.mkdir(exist_ok=True)
        kernel.mount("tmpfs", folder, "mode=755")
    if not bare:
        _add_ours()
    add_account(layout.BYSTANDER, "Another user of the cluster", "/", "/bin/sh")
    hosts = {"localhost": "127.0.0.1", layout.LOGIN: layout.LOGIN_ADDRESS, **layout.NODES}
    hosts[layout.PROBE_NAME] = layout.LOGIN_ADDRESS
    write(Path("/etc/hosts"), "".join(f"{address} {name}\n" for name, address in hosts.items()))
    write(Path("/etc/resolv.conf"), "nameserver 127.0.0.1\n")


def _add_ours() -> None:
    for line in shipped_lines("sysusers.conf"):
        _, name, _, comment, home, shell = shlex.split(line)
        add_account(name, comment, home, shell)
    [subordinate_range] = shipped_lines("subuid")
    for name in ("subuid", "subgid"):
        _set_entry(name, subordinate_range)
    write(layout.SUDOERS / "heldout", (shipped.SLURM_CONF / "sudoers").read_bytes(), 0o440)


def proc_options() -> str:
    """Return the shipped options for a node's /proc, but for those that are flags of the mount."""
    [line] = shipped_lines("fstab")
    options = ",".join(option for option in line.split()[3].split(",") if "=" in option)
    return options.replace("GID", str(pwd.getpwnam(layout.RUNNER_ACCOUNT).pw_gid))


def shipped_lines(name: str) -> list[str]:
    """Return the lines of a file in slurm-conf/ that are not comments."""
    lines = (shipped.SLURM_CONF / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def add_account(name: str, comment: str, home: str, shell: str) -> None:
    """Add an account with no password, and a group of the same name and number."""
    taken = {user.pw_uid for user in pwd.getpwall()} | {group.gr_gid for group in grp.getgrall()}
    number = next(number for number in itertools.count(_FIRST_ID) if number not in taken)
    _set_entry("passwd", f"{name}:x:{number}:{number}:{comment}:{home}:{shell}")
    _set_entry("group", f"{name}:x:{number}:")
    _set_entry("shadow", f"{name}:*:::::::", 0o600)


def _set_entry(table: str, entry: str, mode: int = 0o644) -> None:
    path = Path("/etc", table)
    name = entry.encode().split(b":")[0]
    lines = path.read_bytes().splitlines() if path.exists() else []
    others = [line for line in lines if line.split(b":")[0] != name]
    write(path, b"\n".join([*others, entry.encode(), b""]), mode)
