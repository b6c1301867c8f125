"""The lab: a throw-away Slurm cluster, with slurm-conf/ installed, in namespaces of its own.

`launch` stays on the host. Its child is process 1 of the login node (`login`), and that one's
children are process 1 of each compute node (`nodes`). When the login node's process 1 ends, the
kernel ends every other process of the lab and drops its mounts and its network.

Inside, /run/lab is shared by all nodes:

    bin/on NODE COMMAND...   runs a command as root on a compute node
    bin/parties              adds three users and an sshd, as below
    log/                     the daemons' logs
    pids/NAME.pid            munged, slurmctld, n1, n2; slurmd-n1 and -n2 hold pids on their nodes
    spool/                   the site's spool
    site.toml                the site, for root or heldout-job on the login node
    site-ssh.toml            the same site, reached by `ssh centre`
    site-trust.toml          the site's entry, to append to a trust.toml

With --machine, n1 is a virtual machine (`machine`), there is no n2, and bin/reboot boots n1 again.

Run as root, `bin/parties` adds the unprivileged users provider, evaluator, operator and auditor,
each with a private home folder in /run/lab/home, and a `heldout` that they can run wherever ours is
installed. It starts an sshd on the lab's network (pids/sshd.pid), where `ssh centre` takes all but
the auditor to the submitting account, heldout-job. Then `bin/as USER COMMAND...` runs a command
as one of those five, in that user's home folder, with none of the caller's environment:

    /run/lab/bin/parties
    /run/lab/bin/as operator sh -ec 'heldout init
        cp /run/lab/site-ssh.toml .heldout/site.toml
        cat /run/lab/site-trust.toml >>.heldout/trust.toml'
    /run/lab/bin/as operator heldout courier
"""

from heldout_simulate.lab.launch import run

__all__ = ["run"]
