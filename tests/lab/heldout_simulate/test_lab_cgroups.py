"""A run on a Slurm that confines jobs with cgroups, and whose sudo would undo that."""

import re
from pathlib import Path

import psutil

from no_key_rig import HELD, Bench
from rig import Lab

# Imitates pam_systemd, which puts the process that opens a session into the session's cgroup.
MOVE = """#!/bin/sh
for top in /sys/fs/cgroup/freezer /sys/fs/cgroup/memory /sys/fs/cgroup; do
    [ -e $top/cgroup.procs ] || continue
    /bin/mkdir -p $top/session.scope; echo $PPID >$top/session.scope/cgroup.procs
done
"""
RUNNERS_IDS = range(1_900_000_000, 1_900_000_003)


def cgroups(pid):
    """A process's cgroups, by controller, as the host sees them."""
    return dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().split())


def test_the_runner_and_every_container_stay_in_the_jobs_cgroup(tmp_path):
    with Lab(tmp_path / "home", "--cgroups") as lab:
        lab.path("/run/lab/bin/move").write_text(MOVE)
        lab.sh("""chmod 755 /run/lab/bin/move
            echo session required pam_exec.so seteuid /run/lab/bin/move >>/etc/pam.d/sudo""")
        assert "/session.scope" in lab.sh("sudo -n -u other cat /proc/self/cgroup", "n1")
        runner = int(lab.sh("id -u heldout-run"))
        bench, seen = Bench(tmp_path, lab), []

        def look(process):
            node, memory = bench.held("harness")
            for found in psutil.Process(int(lab.init)).children(recursive=True):
                if (uid := found.uids().real) == runner or uid in RUNNERS_IDS:
                    seen.append((uid, cgroups(found.pid)))
            lab.sh(f"rm {memory}/harness/tmp/held", node)

        ran = bench.run(bench.echo(harness=HELD), look)
        assert ran.ending == (0, "succeeded", None), ran.stderr
        assert bench.verify(ran.bundle)[0] == 0
        assert {uid for uid, _ in seen} == {runner, *RUNNERS_IDS}
        job, ours = ran.record["job"], cgroups("self")
        confining = ["freezer", "cpuset", "memory", "devices"] if "freezer" in ours else [""]
        for controller in confining:
            [path] = {found[controller] for _, found in seen}
            below = f"/(heldout-lab-\\w+)/{job['node']}/.*/job_{job['id']}/step_batch(/.*)?"
            nested = re.fullmatch(re.escape(ours[controller].rstrip("/")) + below, path)
            assert nested, path
            assert made(controller, nested[1]).is_dir()
    assert not any(made(controller, nested[1]).exists() for controller in confining)


def made(controller, name):
    return Path(f"/sys/fs/cgroup/{controller}{cgroups('self')[controller]}", name)
