"""On a Slurm with cgroups: what leaves the job's gets no key, and memory files are counted."""

import pytest

from heldout_simulate.lab import layout
from heldout_simulate.lab.cgroups import Cgroups
from no_key_rig import Bench, assert_ended
from rig import SERVE, Lab

# As pam_systemd, or a site's own daemon, would move a process.
MOVE = """#!/bin/sh
for top in /sys/fs/cgroup/freezer /sys/fs/cgroup; do
    [ -e $top/cgroup.procs ] || continue
    /bin/mkdir -p $top/session.scope; echo ${1:-$PPID} >$top/session.scope/cgroup.procs
done
"""
FILLS_A_MEMORY_FILE = """
import os
def reply(body):
    file = os.memfd_create("filler")
    for _ in range(int(os.environ["MIB"])): os.write(file, bytes(1 << 20))
    return body
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cgroups")
    with Lab(folder / "home", "--cgroups") as lab:
        lab.path("/run/lab/bin/move").write_text(MOVE)
        lab.sh("chmod 755 /run/lab/bin/move")
        yield Bench(folder, lab)


def test_a_runner_that_sudo_has_moved_gets_no_key(site):
    sudoers, pam = site.lab.path(layout.SUDOERS / "heldout"), site.lab.path("/etc/pam.d/sudo")
    before = {file: file.read_text() for file in (sudoers, pam)}
    sudoers.write_text(before[sudoers].replace(", !pam_session", ""))
    pam.write_text(before[pam] + "session required pam_exec.so seteuid /run/lab/bin/move\n")
    try:
        ran = site.run(site.echo())
    finally:
        for file, text in before.items():
            file.write_text(text)
    assert_ended(site, ran, "refused", "sandbox-mismatch")
    assert "sudoers line needs !pam_session" in " ".join(ran.stderr.split())


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_that_was_moved_gets_no_key(site, version):
    site.edit_site(lambda settings: settings.update(plan_versions=[version]))
    try:
        ran = site.run_held("model", "/run/lab/bin/move $(pgrep -u 1900000000 -f /app/run)")
    finally:
        site.edit_site(lambda settings: settings.update(plan_versions=[1, 2]))
    assert_ended(site, ran, "refused", "sandbox-mismatch")
    assert "the model has left the job's cgroup" in " ".join(ran.stderr.split())


def test_memory_files_are_allowed_only_where_they_count_against_the_plans_limit(site):
    def filling(mib):
        tables = {"model": {"env": {"MIB": str(mib)}}, "resources": {"memory": "500M"}}
        return site.run(site.plan(FILLS_A_MEMORY_FILE + SERVE, **tables))

    site.lab.restart_slurm("sed -i s/=CR_CPU$/=CR_CPU_Memory/ slurm.conf")
    small, large = filling(1), filling(600)
    if Cgroups.named("any").unified:  # there the lab's Slurm can limit no memory
        assert small.result["metrics"] == large.result["metrics"] == {"accuracy": 0}
    else:
        assert small.result["metrics"] == {"accuracy": 1}, small.stderr
        assert large.ending == (3, "failed", "out-of-memory"), large.stderr
