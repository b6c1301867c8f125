"""Configure and start munge and the Slurm controller."""

import os

import psutil

from heldout import shipped
from heldout.errors import InputError
from heldout_simulate.lab import etc, layout, processes
from heldout_simulate.lab.cgroups import Cgroups
from heldout_simulate.lab.processes import system

MUNGE_KEY = layout.MUNGE / "private/key"

# Slurm's own limits, raised for an emulated node.
_PATIENT = "MessageTimeout=100\nBatchStartTimeout=600\nTCPTimeout=30\n"
_MACHINE_CGROUPS = """\
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainCores=yes
ConstrainDevices=yes
ConstrainRAMSpace=yes
"""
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


def start_controller(
    bare: bool, more_settings: str, cgroups: Cgroups | None, machine: bool = False
) -> None:
    """Write slurm.conf, which includes the shipped fragment, and start the controller."""
    if machine:
        nodes, confining = [layout.MACHINE_NODE], _MACHINE_CGROUPS
        hardware = f"CPUs=1 RealMemory={(layout.MACHINE_MEMORY >> 20) * 7 // 8}"
        more_settings += _PATIENT
    else:
        nodes, confining = list(layout.NODES), cgroups.slurm_settings if cgroups else ""
        hardware = system("slurmd", "-C").splitlines()[0].split(maxsplit=1)[1]
    config = _CONFIG.format(
        site=layout.SITE,
        login=layout.LOGIN,
        state=layout.SLURM_STATE,
        pids=layout.PIDS,
        log=layout.LOG,
        nodes=",".join(nodes),
        hardware=hardware,
        proctrack="cgroup" if confining else "linuxproc",
        task="cgroup" if confining else "none",
        counted="CR_CPU_Memory" if confining else "CR_CPU",  # 24.11 limits only what it counts
        more_settings=more_settings,
        include="" if bare else "Include heldout.conf",
    )
    etc.write(layout.SLURM_CONFIG / "slurm.conf", config)
    if confining:
        etc.write(layout.SLURM_CONFIG / "cgroup.conf", confining)
    if not bare:
        fragment = (shipped.SLURM_CONF / "slurm.conf").read_bytes()
        etc.write(layout.SLURM_CONFIG / "heldout.conf", fragment)
    for name in ("controller", *layout.NODES):
        (layout.SLURM_STATE / name).mkdir(parents=True)
    system("slurmctld")


def start_munge() -> None:
    """Start munged with a new key."""
    # The host may have a key of its own, and a folder that munged would not accept.
    private = MUNGE_KEY.parent
    private.mkdir(parents=True)
    private.chmod(0o700)
    etc.write(MUNGE_KEY, os.urandom(128), 0o600)
    system(
        "munged",
        f"--key-file={MUNGE_KEY}",
        f"--seed-file={private}/seed",
        f"--pid-file={layout.PIDS}/munged.pid",
        f"--log-file={layout.LOG}/munged.log",
    )


def wait_for_nodes(local: int = len(layout.NODES)) -> None:
    """Return once every node takes jobs. Raises InputError at once if a daemon has ended.

    `local` is how many of the nodes have their slurmd among our processes.
    """

    def idle() -> bool:
        found = (process.info for process in psutil.process_iter(["name", "status"]))
        running = [info["name"] for info in found if info["status"] != psutil.STATUS_ZOMBIE]
        for daemon, count in (("slurmctld", 1), ("slurmd", local)):
            if running.count(daemon) < count:
                raise InputError(f"{daemon} ended as soon as it had started.")
        return system("sinfo", "--noheader", "--format=%T").split() == ["idle"]

    if not processes.wait_until(idle):
        raise InputError("Slurm's nodes did not come up.")
