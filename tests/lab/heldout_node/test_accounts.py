"""In the lab, no account but root reads a run's secrets, and only its job gets a signature."""

import secrets
import subprocess

import pytest

from heldout import spool
from heldout_simulate.lab import layout
from heldout_simulate.lab.layout import BYSTANDER, JOB_ACCOUNT, RUNNER_ACCOUNT
from no_key_rig import HELD, HOLD, Bench
from rig import CLIENT, SERVE, Lab, until

RUNNER = f"{layout.PREFIX}/bin/runner"
SUDO = f"sudo -n -u {RUNNER_ACCOUNT} {RUNNER}"
NODE = "n1"
OUTSIDE = "the runner was not started by job"

TELLING_MODEL = """
import subprocess
def reply(body):
    subprocess.Popen(["sh", "-c", "sleep 600; exit", body])
    return body
"""
WAITING_HARNESS = CLIENT + "call(open('/data/items.txt', 'rb').read())\n" + HOLD + "score(1)"
# A batch script that runs each script that the test leaves in its folder.
OBEY = "while sleep 0.02; do [ -e next ] && { sh next >out 2>err; echo $? >status; rm next; }; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Our jobs may share a node here, so that two can stand side by side."""
    with Lab(tmp_path_factory.mktemp("accounts")) as lab:
        lab.sh("""sed -i 's/"heldout",/"heldout", "forced",/' /etc/heldout/policy.toml""", NODE)
        yield lab


class Job:
    """A job of the submitting account, which the prolog has prepared."""

    def __init__(self, lab):
        nonce = secrets.token_hex(16)
        folder = spool.run_folder(layout.SPOOL, nonce)
        self.lab, self.folder = lab, lab.path(folder)
        options = f"--partition=forced --nodelist={NODE} --comment={spool.COMMENT_PREFIX}{nonce}"
        submit = f"mkdir -p {folder}; cd {folder}; sbatch --parsable {options} --wrap '{OBEY}'"
        self.id = lab.sh(submit, user=JOB_ACCOUNT)
        self.start_runner = f"{SUDO} {self.id} </dev/null"
        assert self.attempt("true").returncode == 0

    def attempt(self, script):
        (self.folder / "draft").write_text(script)
        (self.folder / "draft").chmod(0o644)
        (self.folder / "draft").rename(self.folder / "next")
        until(lambda: not (self.folder / "next").exists())
        status, out, err = (
            (self.folder / name).read_text(errors="replace") for name in ("status", "out", "err")
        )
        return subprocess.CompletedProcess(script, int(status), out, err)

    def claim(self):
        """None until a runner takes the job's key; then the digest of what it signed."""
        done = self.lab.attempt(f"cat /run/heldout/runs/{self.id}/memory/run.sha256", NODE)
        return None if done.returncode else done.stdout


@pytest.fixture(scope="module")
def job(cluster):
    """No runner has claimed this job, and none may."""
    return Job(cluster)


def assert_refused(done, words):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_during_a_run_only_root_sees_the_data_the_key_and_the_models_command_line(tmp_path, lab):
    bench, canary = Bench(tmp_path, lab), secrets.token_hex(16)

    def look(process):
        node, memory = bench.held("harness")
        try:
            files = {f"{memory}/harness/data/items.txt": canary, f"{memory}/job.key": "PRIVATE KEY"}
            for file, secret in files.items():
                assert secret in lab.sh(f"cat {file}", node)
                for user in (JOB_ACCOUNT, BYSTANDER):
                    assert_refused(lab.attempt(f"cat {file}", node, user), "Permission denied")
            processes = "cat /proc/[0-9]*/cmdline || true"
            assert canary in lab.sh(processes, node)
            for user in (JOB_ACCOUNT, BYSTANDER):
                listed = lab.sh(processes, node, user)
                assert processes in listed
                assert canary not in listed
            job_id = memory.split("/")[-2]
            assert_refused(lab.attempt(f"{SUDO} {job_id}", node, JOB_ACCOUNT), OUTSIDE)
        finally:
            lab.sh(f"rm {memory}/harness/tmp/held", node)

    plan = bench.plan(TELLING_MODEL + SERVE, WAITING_HARNESS, bench.seal(text=canary), harness=HELD)
    ran = bench.run(plan, look)
    assert ran.ending == (0, "succeeded", None), ran.stderr


@pytest.mark.parametrize(
    ("user", "script", "words"),
    [
        (JOB_ACCOUNT, SUDO + " {id}", OUTSIDE),
        (JOB_ACCOUNT, "SLURM_JOB_ID={id} " + f"{layout.PREFIX}/bin/job {'0' * 32}", OUTSIDE),
        # Its parent has the name of Slurm's daemon, but is not root's.
        (JOB_ACCOUNT, f"echo '{SUDO} {{id}}; exit' | bash -c 'exec -a \"{{title}}\" sh'", OUTSIDE),
        # Its parent has that name and is set-uid root.
        (JOB_ACCOUNT, f"bash -c 'exec -a \"{{title}}\" {SUDO} {{id}}'", OUTSIDE),
        (JOB_ACCOUNT, SUDO + " 999", "the prolog has not prepared job 999"),
        (JOB_ACCOUNT, SUDO + " ../runs/{id}", "not a job id"),
        (BYSTANDER, SUDO + " {id}", "a password is required"),
        (BYSTANDER, RUNNER + " {id}", "belongs to another account"),
    ],
    ids=["sudo", "batch-script", "renamed-shell", "renamed-sudo", "unknown", "path", "rule", "own"],
)
def test_from_outside_the_job_the_runner_signs_nothing(job, user, script, words):
    script = script.format(id=job.id, title=f"slurmstepd: [{job.id}.batch]")
    assert_refused(job.lab.attempt(script, NODE, user), words)
    assert job.claim() is None


def test_a_second_submitting_account_gets_no_signature_for_the_firsts_job(job):
    rule = layout.SUDOERS / "second"
    job.lab.sh(f"sed -n 's/^{JOB_ACCOUNT} /{BYSTANDER} /p' {layout.SUDOERS}/heldout >{rule}")
    done = job.lab.attempt(job.start_runner, NODE, BYSTANDER)
    job.lab.sh(f"rm {rule}")
    assert_refused(done, "belongs to another account")
    assert job.claim() is None


def test_a_runner_that_cannot_see_its_ancestors_refuses_and_says_what_to_change(job):
    group = job.lab.sh(f"id -g {RUNNER_ACCOUNT}")
    job.lab.sh("mount -o remount,gid=1 /proc", NODE)
    done = job.attempt(job.start_runner)
    job.lab.sh(f"mount -o remount,gid={group} /proc", NODE)
    assert_refused(done, "the group that /proc is mounted with")
    assert job.claim() is None


def test_a_job_gets_one_signature_and_none_for_its_neighbour(job):
    second = Job(job.lab)
    assert_refused(second.attempt(job.start_runner), OUTSIDE)
    assert (job.claim(), second.claim()) == (None, None)

    # Given no plan, its own runner signs for a failed run.
    assert "payloadType" in second.attempt(second.start_runner).stdout
    signed = second.claim()
    assert len(bytes.fromhex(signed)) == 32
    assert_refused(second.attempt(second.start_runner), "the runner has already run")
    assert second.claim() == signed
