"""Whom a rendered partition admits and which nodes a site lists, as real Slurm has it."""

import re

import pytest

from heldout_app.centre import host_list
from rig import Desk, Lab, until

SITE = """version = 1
site = "lab"
spool = "/run/lab/spool"
users = ["heldout-job", "ann"]
node.runner_id = 64900
slurm.nodes = "n[1-2]"
"""
ACCOUNTS = """printf '%s:x:%s:%s::/:/bin/sh\\n' ann 64001 64000 bob 64002 64000 >>/etc/passwd
printf '%s:*:::::::\\n' ann bob >>/etc/shadow
printf '%s\\n' physics:x:64000: evals:x:64003:heldout-job,ann >>/etc/group"""
USERS = ("heldout-job", "ann", "bob", "other")


def runs_a_job(lab, user):
    """Slurm 22.05 refuses a stranger's job. Slurm 24.11 queues it, and never starts it."""
    tried = lab.attempt("cd /; sbatch --parsable -o /dev/null -p heldout --wrap=true", user=user)
    if tried.returncode:
        assert "group not permitted" in tried.stderr
        return False
    ask = f"squeue --noheader --all --states=all --job={tried.stdout.strip()} --format='%T %r'"
    return until(lambda: re.search("COMPLETED|not in group", lab.sh(ask)))[0] == "COMPLETED"


def test_the_partition_admits_the_users_groups_and_render_says_who_else_is_in_them(tmp_path):
    with Lab(tmp_path / "home") as lab:
        lab.sh(ACCOUNTS)

        def rendered(more):
            (tmp_path / "centre.toml").write_text(SITE + more)
            done = Desk(tmp_path, lab).heldout("site", "render", "centre.toml", "-o", "out")
            assert done.returncode == 0, done.stderr
            lab.restart_slurm(f"cp {tmp_path}/out/slurm.conf heldout.conf")
            return {user for user in USERS if runs_a_job(lab, user)}, done.stderr

        assert rendered('slurm.groups = ["evals"]') == ({"heldout-job", "ann"}, "")
        admitted, said = rendered('slurm.groups = ["heldout-job"]')
        assert (admitted, "Slurm will refuse ann" in said) == ({"heldout-job"}, True)
        admitted, said = rendered("")
        assert admitted == {"heldout-job", "ann", "bob"}
        assert "admit heldout-job, physics, and so also bob. " in said


@pytest.mark.parametrize("hosts", ["n[1-2,08-10],big1", "r[1-2]n[9-11]", "n1[0-1],n[001]"])
def test_a_host_list_holds_the_nodes_that_slurm_finds_in_it(lab, hosts):
    listed = set(lab.sh(f"scontrol show hostnames '{hosts}'").split())
    numbers = [str(number).zfill(width) for number in range(13) for width in (1, 2, 3)]
    stems = ("", "n", "n1", "big", "r1n", "r2n", "r3n", "r01n")
    tried = {stem + number + end for stem in stems for number in numbers for end in ("", "x")}
    assert {name for name in tried if host_list.contains(hosts, name)} == listed
    assert all(host_list.contains("ALL", name) for name in tried)
