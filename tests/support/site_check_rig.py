"""Gives `heldout site check` in a lab, and looks for what it left behind."""

import json
import os

from heldout_simulate.lab import layout
from rig import Lab, until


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


def lab_on_one_cpu(home):
    """Start a lab in which `contain_jobs` works every time.

    Slurm binds a job's mount namespace to a file, which Linux allows only if its id is higher than
    the node's. Linux 6.18 hands out ids by CPU, so both must be made on the same one.
    """
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        return Lab(home)
    finally:
        os.sched_setaffinity(0, cpus)


def contain_jobs(lab, flags="Contain", options=""):
    """Restart Slurm with job_container/tmpfs, which gives each job mounts of its own."""
    lab.restart_slurm(f"""
        sed -i '/^JobContainerType=/d; /^PrologFlags=/d' slurm.conf
        printf 'JobContainerType=job_container/tmpfs\\nPrologFlags={flags}\\n' >>slurm.conf
        printf '%s\\n' AutoBasePath=true BasePath=/var/tmp/containers {options} >job_container.conf
    """)
