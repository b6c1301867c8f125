"""The centre's guide, followed on a lab with nothing installed. The tests run in order."""

import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

from centre_rig import BIN, DESK, SHARED, as_admin, look, prepare, step
from heldout import shipped
from heldout_images import images
from heldout_node import relay
from rig import Lab, until

STATE = "/run/heldout"
# A site's own hook notes what it finds of ours, and fails on request.
OWN = """#!/bin/sh
echo "${0##*/}" $(cd /run/heldout && /bin/ls -d jobs/* runs/*) >>/run/lab/log/own.$SLURM_JOB_ID
[ ! -e "/run/lab/fail-${0##*/}" ]
"""
# Stands in for a run's runner: it claims the job, and leaves data.
CLAIM = "cd /run/heldout/runs/{}/memory; touch run.sha256; echo secret >item"
OURS = f"--comment=heldout:{'0' * 32} --partition=heldout"
WAIT = "until [ -e /run/lab/go ]; do sleep 0.05; done"


class Centre(Lab):
    def submit(self, options="", script="true", user="other"):
        sbatch = f"sbatch --parsable -o /dev/null -w n1 {options} --wrap={shlex.quote(script)}"
        return self.sh(f"cd /; {sbatch}", user=user)

    def finish(self, job):
        until(lambda: job not in self.sh("squeue -h -o %i").split())
        return self.own(job)

    def own(self, job):
        return self.sh(f"cat /run/lab/log/own.{job}").splitlines()

    def state(self):
        return self.sh("sinfo -h -n n1 -p general -o %T")

    def hook(self, name, job, more=""):
        return self.attempt(f"SLURM_JOB_ID={job} {more} {BIN}/{name}", "n1")

    def prepare_run(self, job):
        """Our prolog, as Slurm calls it for a run."""
        user = "SLURM_JOB_USER=operator SLURM_JOB_UID=$(id -u operator) SLURM_JOB_GID=1"
        self.hook(
            "prolog",
            job,
            f"{user} SLURM_JOB_PARTITION=heldout SLURM_JOB_COMMENT=heldout:{'0' * 32}",
        )
        return self.sh(f"ls {STATE}/runs/{job}", "n1").split()

    def hold(self, options, user):
        self.sh("rm -f /run/lab/go")
        started = f"touch /tmp/started.$SLURM_JOB_ID; {WAIT}"
        job = self.submit(options, started, user)
        until(lambda: self.attempt(f"test -e /tmp/started.{job}", "n1").returncode == 0)
        return job

    def release(self, job):
        self.sh("touch /run/lab/go")
        return self.finish(job)


@pytest.fixture(scope="module")
def centre(tmp_path_factory):
    images.cached_build(shipped.EXAMPLES / "digits/model")
    images.cached_build(shipped.EXAMPLES / "digits/harness")
    images.cached_build(Path(relay.__file__).parent)
    with Centre(tmp_path_factory.mktemp("bare"), "--bare") as lab:
        prepare(lab, prologs=[f"{DESK}/pro"], epilogs=[f"{DESK}/epi-*"])
        for name in ("pro", "epi-a", "epi-b"):
            lab.path(f"{DESK}/{name}").write_text(OWN)
            lab.path(f"{DESK}/{name}").chmod(0o755)
        lab.before = look(lab)
        for number in (2, 3, 4):
            as_admin(lab, step(number))
        until(lambda: lab.sh("sinfo -h -p heldout -o %T") == "idle")
        yield lab


def test_the_guide_leads_to_a_verified_centre_run(centre):
    quick = "echo poll_seconds=0.25 >>.heldout/site.toml"
    script = step(5).replace("heldout site check", f"{quick}; heldout site check")
    said = centre.sh(f"/run/lab/bin/as operator sh -ec {shlex.quote(script)}")
    assert "example-centre" in said
    assert "accuracy" in said
    assert "Level: centre" in said
    assert "Proven: " in said
    assert "network-switches (" not in said
    assert centre.sh(f"cut -d' ' -f5 {DESK}/requests | sort -u | wc -l") == "2"
    assert centre.sh("find /etc/heldout -name node.key -type f", "n1") == ""
    assert centre.attempt("cat /etc/heldout/node.key", "n1", "heldout-run").returncode == 1


def test_without_hidepid_the_acceptance_run_is_refused(centre):
    (command,) = (line for line in step(5).splitlines() if line.startswith("heldout demo"))

    def remount(mode):
        for node in ("n1", "n2"):
            centre.sh(f"mount -o remount,hidepid={mode} /proc", node)

    remount(0)
    done = centre.attempt(f"/run/lab/bin/as operator {command}")
    remount(2)
    assert (done.returncode, "node-processes-visible" in done.stderr) == (3, True)


def test_root_looks_for_no_library_where_the_original_python_lies(centre):
    python = centre.path("/usr/local/lib/heldout/python")
    binaries = [python / "bin/python3", *python.rglob("*.so*")]
    original = f"{sysconfig.get_config_var('LIBDIR')}\0".encode()
    searching = [path.name for path in binaries if original in path.read_bytes()]
    assert not searching or original.startswith(b"/usr/")


def test_installing_and_enrolling_again_change_nothing(centre):
    install = f"ssh n1 heldout site install {SHARED}/heldout/rendered"
    assert as_admin(centre, install) == "Nothing to change."
    assert as_admin(centre, "ssh n2 heldout site enrol") == as_admin(centre, "tail -1 requests")
    refused = as_admin(centre, f"chmod o+w epi-a; {install} 2>&1 || true; chmod o-w epi-a")
    assert "epi-a (uid 0, -rwxr-xrwx) can be changed by another user" in refused


BREAKAGES = {
    "code": "mount -t tmpfs none /usr/local/lib/heldout/lib",
    "python": "mount -t tmpfs none /usr/local/lib/heldout/python",
    "launcher": f"mount --bind /dev/null {BIN}/node",
    "policy": "mount --bind /etc/passwd /etc/heldout/policy.toml",
    "key": f"mount -t tmpfs none {STATE}/identity",
    "accounts": "mount --bind /dev/null /etc/subuid",
    "full": f"mount -t tmpfs -o nr_inodes=1 none {STATE}",
    "read-only": f"mount -t tmpfs -o ro none {STATE}",
}


@pytest.mark.parametrize("broken", BREAKAGES)
def test_nothing_broken_fails_a_hook_even_with_our_comment(centre, broken):
    """Each in a mount namespace of its own, for a stranger and for one who may submit."""
    job = "SLURM_JOB_ID=900 SLURM_JOB_PARTITION=heldout SLURM_JOB_UID=1 SLURM_JOB_GID=1"
    script = f"{BREAKAGES[broken]}; export {job} SLURM_JOB_COMMENT=heldout:{'0' * 32}\n"
    for user in ("other", "operator"):
        script += f"export SLURM_JOB_USER={user}; {BIN}/prolog; {BIN}/epilog\n"
    centre.sh(f"unshare --mount sh -ec {shlex.quote(script)}", "n1")
    assert [line.split()[0] for line in centre.own(900)][-6:] == ["pro", "epi-b", "epi-a"] * 2


def test_with_only_the_two_scripts_left_slurm_drains_nothing(centre):
    hide = f"cp {BIN}/prolog {BIN}/epilog /tmp; mount -t tmpfs none /usr/local/lib/heldout"
    centre.sh(f"{hide}; mkdir {BIN}; cp /tmp/prolog /tmp/epilog {BIN}", "n1")
    centre.sh(f"mount -t tmpfs none /etc/heldout; mount -t tmpfs -o ro none {STATE}", "n1")
    job = centre.submit(OURS, user="operator")
    assert centre.finish(job) == ["pro", "epi-b", "epi-a"]
    centre.sh(f"umount /usr/local/lib/heldout /etc/heldout {STATE}", "n1")
    assert "JobState=COMPLETED" in centre.sh(f"scontrol show job {job}")
    assert centre.state() == "idle"


def test_a_live_run_is_spared_and_wiped_before_the_sites_epilog_fails(centre):
    job = centre.hold(OURS, "operator")
    centre.sh(CLAIM.format(job), "n1")
    assert [centre.hook(name, 901).returncode for name in ("prolog", "epilog")] == [0, 0]
    assert centre.sh(f"cd {STATE}/runs/{job}; cat memory/item overlap.901", "n1") == "secret"
    refused = centre.attempt(f"{BIN}/node uninstall", "n1")
    assert (refused.returncode, f"job {job} has node memory" in refused.stderr) == (1, True)
    centre.sh("touch /run/lab/fail-epi-b")
    assert centre.release(job) == [f"pro jobs/{job} runs/{job}", "epi-b"]
    until(lambda: centre.state() == "drained")
    centre.sh("rm /run/lab/fail-epi-b; scontrol update NodeName=n1 State=RESUME")


def test_a_user_on_the_node_cannot_keep_node_memory_busy(centre):
    job = centre.hold(OURS, "operator")
    program = f"""import contextlib, os, sys
with contextlib.suppress(PermissionError):
    os.open("{STATE}/runs/{job}/memory", os.O_PATH)
print(flush=True)
sys.stdin.read()"""
    # The user's own mount namespace has a copy of the mount, too.
    user = ["/run/lab/bin/on", "n1", "sudo", "-n", "-u", "other", "unshare", "-r", "--mount"]
    command = [*centre.enter, *user, "/run/lab/python/bin/python3", "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"\n"
        centre.release(job)
    assert (centre.sh(f"ls {STATE}/runs", "n1"), centre.state()) == ("", "idle")


def test_what_a_skipped_epilog_left_is_wiped_before_the_next_job(centre):
    centre.prepare_run(902)
    centre.hook("prolog", 903)
    centre.hook("epilog", 903)
    assert "902" in centre.sh(f"ls {STATE}/runs", "n1")  # its step may be about to start
    centre.sh(CLAIM.format(902), "n1")
    job = centre.submit()
    assert centre.finish(job)[0] == f"pro jobs/{job}"
    assert "heldout-902" not in centre.sh("cat /proc/mounts", "n1")


def test_the_timers_commands_wipe_an_idle_node_and_spare_a_run_that_may_start(centre):
    unit = "/etc/systemd/system/timers.target.wants/heldout-sweep.timer"
    timer = f"test -f {unit}; sed -n 's/^ExecStart=//p' /etc/systemd/system/heldout-sweep.service"
    assert "memory" in centre.prepare_run(9100)
    assert centre.sh(f"{timer} | sh -e; ls {STATE}/runs", "n1") == "9100"
    centre.sh(CLAIM.format(9100), "n1")
    assert centre.sh(f"{timer} | sh -e; ls {STATE}/runs | grep -c 9100 || :", "n1") == "0"
    centre.sh(f"rm -rf {STATE}/undelivered", "n1")


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_any_later_job_delivers_a_receipt_that_the_node_kept(centre, hook):
    spool = f"{SHARED}/heldout/spool"
    run_folder = f"{spool}/runs/{'0' * 32}"
    centre.sh(f"mkdir -p {run_folder}", user="operator")
    centre.prepare_run(910)
    centre.sh(f"{CLAIM.format(910)}; mount -t tmpfs absent {spool}", "n1")
    assert centre.hook("prolog", 911).returncode == 0  # which wipes after the skipped epilog
    centre.sh(f"umount {spool}; test ! -e {STATE}/runs/910 -a ! -e {run_folder}/receipt.json", "n1")
    assert centre.hook(hook, 911).returncode == 0
    assert centre.sh(f"stat -c %U {run_folder}/receipt.json; rm -r {run_folder}") == "operator"
    assert centre.sh(f"rm -f {STATE}/jobs/911; ls -A {STATE}/undelivered", "n1") == ""


def test_only_an_old_marker_with_no_step_is_dropped(centre):
    old = centre.hold("", "other")
    centre.sh(f"cd {STATE}/jobs; touch 904; touch -d '15 days ago' 905 {old}", "n1")
    overlaps = {name for name in centre.prepare_run(906) if name.startswith("overlap")}
    assert overlaps == {"overlap.904", f"overlap.{old}"}
    centre.hook("epilog", 906)
    centre.sh(f"cd {STATE}/jobs; rm 904 {old}", "n1")  # as if there had been no room for it
    assert f"overlap.{old}" in centre.prepare_run(907)
    centre.hook("epilog", 907)
    centre.release(old)


def test_an_overlap_that_cannot_be_noted_costs_the_run_its_receipt(centre):
    script = f"""mount -t tmpfs -o nr_inodes=5 none {STATE}; mkdir -p {STATE}/jobs {STATE}/runs/908
        touch {STATE}/runs/908/prolog.json; SLURM_JOB_ID=909 {BIN}/prolog; ls {STATE}/runs/908"""
    assert centre.sh(f"unshare --mount sh -ec {shlex.quote(script)}", "n1") == ""


def test_uninstalling_leaves_the_nodes_as_they_were(centre):
    early = centre.attempt(f"{SHARED}/heldout/rendered/node uninstall", "n1")
    assert "heldout.conf still names our hooks" in early.stderr
    assert look(centre) != centre.before
    as_admin(centre, step(6))
    assert look(centre) == centre.before
    job = centre.submit()
    until(lambda: "JobState=COMPLETED" in centre.sh(f"scontrol show job {job}"))
