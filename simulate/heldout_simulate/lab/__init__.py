"""The lab: a throw-away Slurm cluster, with slurm-conf/ installed, in namespaces of its own.

`launch` stays on the host. Its child is process 1 of the login node (`login`), and that one's
children are process 1 of each compute node (`nodes`). When the login node's process 1 ends, the
kernel ends every other process of the lab and drops its mounts and its network.

Inside, /run/lab is shared by all nodes:

    bin/on NODE COMMAND...   runs a command as root on a compute node
    log/                     the daemons' logs
    pids/NAME.pid            munged, slurmctld, n1, n2; slurmd-n1 and -n2 hold pids on their nodes
    spool/                   the site's spool
"""

from heldout_simulate.lab.launch import run

__all__ = ["run"]
