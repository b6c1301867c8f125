"""Configure and start munge and the Slurm controller."""

import os

import psutil

from heldout import shipped
from heldout.errors import InputError
from heldout_simulate.lab import etc, layout, processes
from heldout_simulate.lab.cgroups import Cgroups
from heldout_simulate.lab.processes import system

_CONFIG = """\
ClusterName={site}
SlurmctldHost={login}
SlurmUser=root
AuthType=auth/munge
StateSaveLocation={state}/controller
SlurmdSpoolDir={state}/%n
SlurmctldPidFile={pids}/slurmctld.pid
SlurmdPidFile={pids}/slurmd-%n.pid
SlurmctldLogFile={log}/slurmctld.log
SlurmdLogFile={log}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none

ProctrackType=proctrack/{proctrack}
TaskPlugin=task/{task}
JobAcctGatherType=jobacct_gather/none

SelectType=select/cons_tres
SelectTypeParameters={counted}
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
ReturnToService=2
KillWait=5
{more_settings}
NodeName={nodes} {hardware}
{include}
PartitionName=general Nodes=ALL Default=YES State=UP
PartitionName=forced Nodes=ALL OverSubscribe=FORCE:2 State=UP
"""


def start_controller(bare: bool, more_settings: str, cgroups: Cgroups | None) -> None:
    """Write slurm.conf, which includes the shipped fragment, and start the controller."""
    hardware = system("slurmd", "-C").splitlines()[0].split(maxsplit=1)[1]
    config = _CONFIG.format(
        site=layout.SITE,
        login=layout.LOGIN,
        state=layout.SLURM_STATE,
        pids=layout.PIDS,
        log=layout.LOG,
        nodes=",".join(layout.NODES),
        hardware=hardware,
        proctrack="cgroup" if cgroups else "linuxproc",
        task="cgroup" if cgroups else "none",
        counted="CR_CPU_Memory" if cgroups else "CR_CPU",  # 24.11 limits only what it counts
        more_settings=more_settings,
        include="" if bare else "Include heldout.conf",
    )
    etc.write(layout.SLURM_CONFIG / "slurm.conf", config)
    if cgroups:
        etc.write(layout.SLURM_CONFIG / "cgroup.conf", cgroups.slurm_settings)
    if not bare:
        fragment = (shipped.SLURM_CONF / "slurm.conf").read_bytes()
        etc.write(layout.SLURM_CONFIG / "heldout.conf", fragment)
    for name in ("controller", *layout.NODES):
        (layout.SLURM_STATE / name).mkdir(parents=True)
    system("slurmctld")


def start_munge() -> None:
    """Start munged with a new key."""
    # The host may have a key of its own, and a folder that munged would not accept.
    private = layout.MUNGE / "private"
    private.mkdir(parents=True)
    private.chmod(0o700)
    etc.write(private / "key", os.urandom(128), 0o600)
    system(
        "munged",
        f"--key-file={private}/key",
        f"--seed-file={private}/seed",
        f"--pid-file={layout.PIDS}/munged.pid",
        f"--log-file={layout.LOG}/munged.log",
    )


def wait_for_nodes() -> None:
    """Return once every node takes jobs. Raises InputError at once if a daemon has ended."""

    def idle() -> bool:
        found = (process.info for process in psutil.process_iter(["name", "status"]))
        running = [info["name"] for info in found if info["status"] != psutil.STATUS_ZOMBIE]
        for daemon, count in (("slurmctld", 1), ("slurmd", len(layout.NODES))):
            if running.count(daemon) < count:
                raise InputError(f"{daemon} ended as soon as it had started.")
        return system("sinfo", "--noheader", "--format=%T").split() == ["idle"]

    if not processes.wait_until(idle):
        raise InputError("Slurm's nodes did not come up.")
