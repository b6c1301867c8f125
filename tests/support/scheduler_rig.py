"""One set of tests for every Slurm driver, and a way to call a driver inside a lab."""

import secrets
import subprocess
from pathlib import PurePosixPath

import pytest

from heldout.formats.plan import Resources
from heldout_control.scheduler.base import JobRequest, Rejected
from heldout_control.site import SlurmSettings
from heldout_simulate.lab import layout
from rig import until

JOB = "/run/lab/held-job"


class InLab:
    """The transport's `run`, as the submitting account on a lab's login node."""

    def __init__(self, lab, *variables):
        self.enter = [*lab.enter, "sudo", "-n", "-u", layout.JOB_ACCOUNT, "env", *variables]

    def run(self, command, stdin=""):
        return subprocess.run(
            [*self.enter, *command], input=stdin, capture_output=True, text=True, timeout=60
        )


def connect(driver, lab, *variables, **settings):
    """Its jobs print their environment, and run until `let_go`."""
    lab.path(JOB).write_text(
        f"#!/bin/sh\n/usr/bin/env\ncd {layout.SPOOL}\n"
        'until [ -e "$1.go" ]; do /bin/sleep 0.05; done\nread -r status <"$1.go"; exit $status\n'
    )
    lab.path(JOB).chmod(0o755)
    settings = {"partition": "general", "job_script": JOB} | settings
    return driver(InLab(lab, "OURS_ALONE=1", *variables), SlurmSettings(**settings))


def submit(scheduler, **resources):
    nonce = secrets.token_hex(16)
    log = PurePosixPath(layout.SPOOL, f"{nonce}%j.log")
    scheduler.submit(JobRequest(nonce, 61, Resources(**resources), log, False))
    return nonce


def let_go(lab, nonce, status=0):
    lab.sh(f"cd {layout.SPOOL}; echo {status} >{nonce}.new; mv {nonce}.new {nonce}.go")


def reach(scheduler, nonce, state):
    until(lambda: scheduler.observe([nonce])[nonce].state == state)
    return scheduler.describe(scheduler.observe([nonce])[nonce].id, nonce)


class SchedulerTests:
    """A subclass names the `driver`."""

    @pytest.fixture
    def scheduler(self, lab):
        return connect(self.driver, lab)

    def test_a_job_runs_alone_once_and_ends_with_its_status(self, lab, scheduler):
        nonce = submit(scheduler, memory=2**27 + 1)
        job = reach(scheduler, nonce, "RUNNING")
        assert (job.partition, job.exclusive, job.exit_code) == ("general", True, None)
        assert (job.node in layout.NODES, job.sharing) == (True, "OverSubscribe=NO")
        asked = {"Requeue=0", "TimeLimit=00:02:00", "MinMemoryNode=129M", "WorkDir=/"}
        asked.add(f"Comment=heldout:{nonce}")
        assert asked <= set(lab.sh(f"scontrol show job {job.id}").split())
        with pytest.raises(OSError, match="no longer this run's"):
            scheduler.describe(job.id, "0" * 32)
        let_go(lab, nonce, 7)
        assert reach(scheduler, nonce, "FAILED").exit_code == "7:0"
        log = lab.path(layout.SPOOL / f"{nonce}%j.log").read_text()
        assert f"SLURM_JOB_ID={job.id}\n" in log
        assert "OURS_ALONE" not in log
        assert scheduler.recall(job.id, nonce) is None  # this lab keeps no accounts

    def test_a_site_that_counts_memory_by_the_cpu_gets_no_request_for_the_node(self, lab):
        scheduler = connect(self.driver, lab, options=["--mem-per-cpu=100M"])
        nonce = submit(scheduler, memory=150 << 20)
        job = reach(scheduler, nonce, "RUNNING")
        said = set(lab.sh(f"scontrol show job {job.id}").split())
        let_go(lab, nonce)
        assert {"MinMemoryCPU=100M", "CPUs/Task=2"} <= said
        reach(scheduler, nonce, "COMPLETED")

    def test_cancel_ends_one_job_and_a_shared_one_is_called_shared(self, lab, scheduler):
        sharing = connect(self.driver, lab, partition="forced")
        doomed, spared = submit(scheduler), submit(sharing)
        reach(scheduler, doomed, "RUNNING")
        assert not reach(scheduler, spared, "RUNNING").exclusive
        scheduler.cancel(doomed)
        reach(scheduler, doomed, "CANCELLED")
        scheduler.cancel(doomed)
        let_go(lab, spared)
        assert reach(scheduler, spared, "COMPLETED").exit_code == "0:0"

    def test_a_name_borne_by_another_user_or_a_later_job_is_not_ours(self, lab, scheduler):
        nonce = secrets.token_hex(16)
        held = f"sbatch --parsable --hold --chdir=/ --job-name=heldout-{nonce} --wrap=true"
        foreign = lab.sh(held, user=layout.BYSTANDER)
        assert scheduler.observe([nonce]) == {}
        first, _ = (lab.sh(held, user=layout.JOB_ACCOUNT) for _ in range(2))
        [status] = scheduler.observe([nonce, "0" * 32]).values()
        assert (status.id, status.state, status.reason) == (first, "PENDING", "JobHeldUser")
        assert scheduler.describe(first, nonce).node is None
        scheduler.cancel(nonce)
        assert lab.sh(f"squeue --noheader --name=heldout-{nonce} --format=%i") == foreign
        lab.sh(f"scancel {foreign}")

    def test_refusals_come_in_slurms_words(self, scheduler):
        with pytest.raises(Rejected, match="Invalid generic resource"):
            submit(scheduler, gpus=1)
        with pytest.raises(OSError, match="Invalid job id"):
            scheduler.describe("999999", "0" * 32)

    def test_a_silent_controller_is_no_refusal_and_no_empty_queue(self, lab):
        conf = "/run/lab/silent.conf"
        lab.sh(f"""sed /^Include/d /etc/slurm/slurm.conf >{conf}
            printf 'SlurmctldPort=6830\\nMessageTimeout=1\\n' >>{conf}""")
        scheduler = connect(self.driver, lab, f"SLURM_CONF={conf}")
        for call in (lambda: submit(scheduler), lambda: scheduler.observe(["0" * 32])):
            with pytest.raises(OSError, match="Unable to contact"):
                call()

    def test_the_configuration_names_the_release(self, lab, scheduler):
        release = lab.sh("scontrol --version").split()[1]
        assert f"SLURM_VERSION = {release}\n".encode() in scheduler.configuration()
