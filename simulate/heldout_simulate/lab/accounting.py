"""Start MariaDB and slurmdbd on the login node."""

from pathlib import Path

from heldout.errors import InputError
from heldout_simulate.lab import etc, layout, processes
from heldout_simulate.lab.processes import system

SLURM_CONF = f"""\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={layout.LOGIN}
"""
_SLURMDBD_CONF = f"""\
DbdHost={layout.LOGIN}
SlurmUser=root
AuthType=auth/munge
PidFile={layout.PIDS}/slurmdbd.pid
LogFile={layout.LOG}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
"""
_SOCKET = Path("/run/mysqld/mysqld.sock")  # where the client library looks


def start(packages: Path) -> None:
    """Return once slurmdbd listens. Munge must be running."""
    _SOCKET.parent.mkdir(mode=0o700)
    options = [
        "--no-defaults",
        f"--basedir={packages}/usr",
        f"--datadir={_SOCKET.parent}/data",
        "--user=root",
        "--innodb-log-file-size=16M",
    ]
    system("mariadb-install-db", *options, "--force", "--skip-test-db")
    options += [f"--socket={_SOCKET}", "--skip-networking", f"--log-error={layout.LOG}/mariadb.log"]
    system("sh", "-c", 'mariadbd "$@" >/dev/null 2>&1 &', "sh", *options)
    _await("MariaDB", "mariadb-admin", "--no-defaults", f"--socket={_SOCKET}", "ping")
    etc.write(layout.SLURM_CONFIG / "slurmdbd.conf", _SLURMDBD_CONF, 0o600)
    system("slurmdbd")
    _await("slurmdbd", "sh", "-c", "ss -Hltn sport 6819 | grep -q .")


def _await(daemon: str, *question: str) -> None:
    def answers() -> bool:
        try:
            system(*question)
        except InputError:
            return False
        return True

    if not processes.wait_until(answers):
        raise InputError(f"{daemon} did not come up.")
