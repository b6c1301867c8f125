"""Gives `heldout site check` in a lab, and looks for what it left behind."""

import json

from heldout_simulate.lab import layout
from rig import until


def by_id(result):
    return result, {found["id"]: found for found in result["checks"]}


def check(desk, *options):
    done = desk.heldout("site", "check", "--json", *options)
    assert done.returncode == 0, done.stderr
    return by_id(json.loads(done.stdout))


def nothing_left(lab):
    until(lambda: lab.sh("squeue --noheader") == "")
    spool = lab.path(layout.SPOOL)
    return not [*spool.glob(".heldout-check-*"), *spool.glob("runs/*")]


def contain_jobs(lab, flags="Contain", options=""):
    """Restart Slurm with job_container/tmpfs, which gives each job mounts of its own."""
    lab.restart_slurm(f"""
        sed -i '/^JobContainerType=/d; /^PrologFlags=/d' slurm.conf
        printf 'JobContainerType=job_container/tmpfs\\nPrologFlags={flags}\\n' >>slurm.conf
        printf '%s\\n' AutoBasePath=true BasePath=/var/tmp/containers {options} >job_container.conf
    """)
