"""The lab and slurm-conf/, with real Slurm, sudo and Apptainer. These tests need root."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from heldout import shipped
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout_images import images
from heldout_node import install
from heldout_simulate import lab
from rig import Lab, entering, until

LAUNCH = """import sys, pathlib, heldout_simulate.lab as lab
home = pathlib.Path(sys.argv[1])
sys.exit(lab.run(sys.argv[2:], home / "site.toml", home / "site.key"))"""
BIN = "/usr/local/lib/heldout/bin"

# These tests are about what surrounds the node code, so this takes its place in one lab.
RECORDER = """import json, os, sys
def main():
    if sys.argv[1] == "runner":
        os.execv("/bin/sh", ["sh", "/run/lab/runner.sh"])
    if sys.argv[1] == "sweep":
        return 0
    if sys.argv[1] == "job":
        return print(json.dumps([sys.argv[2:], sys.path]))
    job = os.environ["SLURM_JOB_ID"]
    with open(f"/run/lab/log/calls.{job}", "a") as calls:
        print(sys.argv[1], os.environ["SLURM_JOB_COMMENT"], file=calls)
    os.makedirs(f"/run/heldout/runs/{job}", exist_ok=True)
    return int(sys.argv[1] == "epilog" and os.environ["SLURM_JOB_COMMENT"] == "heldout:dirty")
"""


def launcher(home, *command):
    home.mkdir(exist_ok=True)
    (home / "site.toml").write_text("outside")
    (home / "site.key").write_bytes(PrivateKey.generate().pem())
    return [sys.executable, "-c", LAUNCH, str(home), *command]


def descendants(pid):
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):  # it ended after its parent listed it
        return []
    return [found for child in children for found in (int(child), *descendants(child))]


def is_running(pid):
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def host_state():
    tables = ("passwd", "group", "shadow", "subuid", "subgid", "hosts", "hostname", "sudoers")
    files = [*(Path("/etc", name) for name in tables), Path("/proc/self/mounts")]
    places = ("/run/lab", "/run/heldout", "/etc/heldout", "/usr/bin/sbatch", install.PREFIX)
    return {
        "files": [path.read_bytes() for path in files if path.exists()],
        "places": [os.path.exists(place) for place in places],
        "interfaces": sorted(os.listdir("/sys/class/net")),
        "routes": Path("/proc/net/route").read_text(),
        "name": os.uname().nodename,
        "fuse": os.stat("/dev/fuse").st_mode,
    }


class Running(Lab):
    """A lab started without the command line, and with a first command of the test's choosing."""

    def __init__(self, home, script="echo ready; exec cat"):
        self.home = home
        command = launcher(home, "sh", "-c", script)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)
        assert self.process.stdout.readline() == "ready\n"
        # The launcher's children are the remover of its scratch folder, then process 1.
        remover, self.init = descendants(self.process.pid)[:2]
        self.scratch = Path(Path(f"/proc/{remover}/cmdline").read_text().split("\0")[-2])
        self.enter = entering(self.init)

    def submit(self, options, script, user="heldout-job"):
        output = "/run/lab/spool/%j.out" if user == "heldout-job" else "/dev/null"
        sbatch = f"sbatch --parsable --output={output} {options} --wrap={shlex.quote(script)}"
        return self.sh(sbatch, user=user)

    def finish(self, job):
        until(lambda: job not in self.sh("squeue --noheader --format=%i").split())
        return self.sh(f"scontrol show job {job}")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Running(tmp_path_factory.mktemp("home")) as running:
        running.path(f"{install.PREFIX}/lib/heldout_node/__main__.py").write_text(RECORDER)
        yield running


def test_the_shipped_files_are_the_ones_installed(cluster):
    installed = {
        "slurm.conf": "/etc/slurm/heldout.conf",
        "sudoers": "/etc/sudoers.d/heldout",
        **{name: f"{BIN}/{name}" for name in ("prolog", "epilog")},
        **{f"bin/{name}": f"{BIN}/{name}" for name in ("node", "runner", "job")},
    }
    for name, place in installed.items():
        assert cluster.path(place).read_bytes() == (shipped.SLURM_CONF / name).read_bytes()
    assert cluster.sh("sinfo --noheader --format='%R %h %N'").splitlines() == [
        "heldout EXCLUSIVE n[1-2]",
        "general NO n[1-2]",
        "forced FORCE:2 n[1-2]",
    ]


def test_the_home_points_at_the_lab_only_inside_it(cluster):
    site = tomllib.loads(cluster.sh(f"cat {cluster.home}/site.toml"))
    assert (site["kind"], site["slurm"]["submit_as"]) == ("lab", "heldout-job")
    assert (cluster.home / "site.toml").read_text() == "outside"
    policy = cluster.sh(f"cat {site['policy']}")
    assert policy == cluster.sh("cat /etc/heldout/policy.toml", "n2")
    ours = tomllib.loads(policy)
    theirs = tomllib.loads((shipped.SLURM_CONF / "policy.toml").read_text())
    assert {key for key in theirs if ours[key] != theirs[key]} == {"site", "spool", "probes"}


def test_each_node_has_its_own_namespaces_key_and_folders(cluster):
    script = "for n in net mnt pid uts ipc; do readlink /proc/1/ns/$n; done; uname -n"
    seen = [cluster.sh(script, node).split() for node in (None, "n1", "n2")]
    assert len({name for names in seen for name in names}) == 18
    assert len({cluster.sh("cksum /etc/heldout/node.key", node) for node in ("n1", "n2")}) == 2
    assert cluster.attempt("cat /etc/heldout/node.key", "n1", "heldout-run").returncode == 1
    cluster.sh("touch /tmp/mine /run/heldout/mine /run/lab/ours", "n1")
    cluster.sh("test -e /run/lab/ours -a ! -e /tmp/mine -a ! -e /run/heldout/mine", "n2")


def test_only_the_runner_sees_other_users_processes(cluster):
    users = ("heldout-run", "heldout-job", "other")
    statuses = [cluster.attempt("test -e /proc/1", "n1", user).returncode for user in users]
    assert statuses == [0, 1, 1]


def test_the_probes_targets_answer_a_node(cluster):
    program = """import socket, tomllib
probes = tomllib.load(open("/etc/heldout/policy.toml", "rb"))["probes"]
def target(name):
    host, port = probes[name].split(":")
    assert socket.gethostbyname(host) == socket.gethostbyname("login")
    return host, int(port)
socket.create_connection(target("address"), 5)
socket.create_connection(target("name"), 5)
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.sendto(b"id" + bytes(10), target("resolver"))
print(resolver.recv(2))"""
    python = f"{install.PREFIX}/python/bin/python3"
    assert cluster.sh(f"{python} -c {shlex.quote(program)}", "n2", "other") == "b'id'"


def test_a_job_runs_an_image_as_a_subordinate_uid_of_the_runner(cluster, tmp_path):
    (tmp_path / "run").write_text("#!/bin/sh\necho hello from $PWD; touch /out/made\n")
    (tmp_path / "run").chmod(0o700)
    images.build(tmp_path, tmp_path / "image.sif")
    cluster.sh(f"install -m 644 {tmp_path}/image.sif /run/lab/spool")
    cluster.path("/run/lab/runner.sh").write_text("""set -e
        id -un; cd /tmp; cat >image.sif; mkdir -m 777 out
        echo part:x:7:7::/tmp:/bin/sh >passwd; echo part:x:7: >group
        echo root:x:0:0::/:/bin/sh >>passwd; echo root:x:0: >>group
        unshare --map-auto --map-root-user --mount --net sh -ec '
            mount --bind passwd /etc/passwd; mount --bind group /etc/group
            setpriv --reuid 7 --regid 7 --clear-groups env -i /usr/bin/apptainer --quiet \\
                run --containall --bind /tmp/out:/out image.sif'
        stat -c %u out/made""")
    runner = f"sudo -n -u heldout-run {BIN}/runner $SLURM_JOB_ID </run/lab/spool/image.sif"
    job = cluster.submit("--partition=heldout", runner)
    report = cluster.finish(job)
    output = cluster.sh(f"cat /run/lab/spool/{job}.out")
    assert output.splitlines() == ["heldout-run", "hello from /app", "1900000006"]
    assert "JobState=COMPLETED" in report


@pytest.mark.parametrize(
    ("user", "command"),
    [
        ("other", f"-u heldout-run {BIN}/runner 1"),
        ("heldout-job", f"-u root {BIN}/runner 1"),
        ("heldout-job", f"-u heldout-run {BIN}/node job"),
        ("heldout-job", f"-u heldout-run LD_PRELOAD=x {BIN}/runner 1"),
    ],
)
def test_sudo_allows_nothing_else(cluster, user, command):
    done = cluster.attempt(f"sudo -n {command}", "n1", user)
    assert (done.returncode, done.stderr[:5]) == (1, "sudo:")


def test_sudo_opens_no_pam_session_for_the_runner(cluster):
    cluster.path("/run/lab/runner.sh").write_text("id -un")
    note = "session required pam_exec.so /usr/bin/touch /tmp/session"
    script = f"""cp /etc/pam.d/sudo /tmp/pam; echo '{note}' >>/tmp/pam
        mount --bind /tmp/pam /etc/pam.d/sudo
        setpriv --reuid heldout-job --regid heldout-job --clear-groups \\
            sudo -n -u heldout-run {BIN}/runner 1
        test ! -e /tmp/session; sudo -n -u other true; rm /tmp/session"""
    assert cluster.sh(f"unshare --mount sh -ec {shlex.quote(script)}", "n1") == "heldout-run"


def test_the_node_code_imports_only_from_its_own_folders(cluster):
    output = cluster.sh(f"cd /tmp; PYTHONPATH=. PYTHONHOME=. {BIN}/job 'a b'", "n1", "other")
    arguments, search_path = json.loads(output)
    assert arguments == ["a b"]
    assert all(Path(folder).is_relative_to(install.PREFIX) for folder in search_path)


def test_other_jobs_leave_marks_and_get_no_prolog_or_epilog_of_ours(cluster):
    wait = "until [ -e /run/lab/go ]; do sleep 0.1; done"
    ours = cluster.submit("--nodelist=n1 --comment=heldout:00ff", wait)
    until(cluster.path(f"/run/lab/spool/{ours}.out").exists)
    theirs = cluster.submit("--nodelist=n1 --comment=not-heldout:", "true", "other")
    assert "JobState=COMPLETED" in cluster.finish(theirs)
    assert cluster.sh("ls /run/heldout/jobs", "n1") == ours
    assert cluster.sh(f"ls /run/heldout/runs/{ours}", "n1") == f"overlap.{theirs}"
    cluster.sh("touch /run/lab/go")
    cluster.finish(ours)
    assert cluster.sh("ls /run/heldout/jobs", "n1") == ""
    calls = cluster.sh(f"cat /run/lab/log/calls.{ours}")
    assert calls.splitlines() == ["prolog heldout:00ff", "epilog heldout:00ff"]
    assert not cluster.path(f"/run/lab/log/calls.{theirs}").exists()


def test_the_scripts_do_not_fail_another_job_when_they_cannot_write(cluster):
    script = f"export SLURM_JOB_ID=999; {BIN}/prolog; {BIN}/epilog"
    done = cluster.attempt(script, "n2", "other")
    assert (done.returncode, "Permission denied" in done.stderr) == (0, True)


def test_a_failed_epilog_drains_the_node(cluster):
    report = cluster.finish(cluster.submit("--nodelist=n2 --comment=heldout:dirty", "true"))
    assert "JobState=COMPLETED" in report
    until(lambda: cluster.sh("sinfo --noheader --nodes=n2 --format=%T") == "drained")
    assert cluster.sh("ls /run/heldout/jobs", "n2") == ""
    cluster.sh("scontrol update NodeName=n2 State=RESUME")


def test_the_controller_can_be_restarted(cluster):
    pid = cluster.sh("cat /run/lab/pids/slurmctld.pid")
    cluster.sh(f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done; slurmctld")
    assert "JobState=COMPLETED" in cluster.finish(cluster.submit("", "true"))


def test_slurm_can_be_restarted_with_other_settings(cluster):
    cluster.restart_slurm("sed -i 's/^NodeName=.*/& Feature=later/' slurm.conf")
    assert "JobState=COMPLETED" in cluster.finish(cluster.submit("--constraint=later", "true"))


def test_the_command_runs_as_the_caller_even_in_a_folder_that_the_lab_covers(tmp_path):
    script = 'cat >seen; echo "$PATH $MARK $(umask) $(uname -n)" >>seen; exit 7'
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        done = subprocess.run(
            launcher(tmp_path, "sh", "-c", script),
            cwd=folder,
            env={**os.environ, "PATH": "/nowhere:/bin", "MARK": "kept"},
            umask=0o077,
            input=b"typed\n",
        )
        assert Path(folder, "seen").read_text() == "typed\n/nowhere:/bin kept 0077 login\n"
    assert done.returncode == 7


def test_a_missing_command_gives_127(tmp_path):
    done = subprocess.run(launcher(tmp_path, "no-such-command"), capture_output=True, text=True)
    assert done.returncode == 127
    assert "cannot run no-such-command" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_lab_and_the_host_is_as_it_was(tmp_path, stop):
    before = host_state()
    with Running(tmp_path) as running:
        assert host_state() == before
        processes = descendants(running.process.pid)
        assert running.scratch.is_dir()
        running.process.send_signal(stop)
        assert running.process.wait(60) == (-stop if stop == signal.SIGKILL else 128 + stop)
        until(lambda: not any(map(is_running, processes)))
    assert not running.scratch.exists()
    assert host_state() == before


def test_ctrl_c_is_the_commands_to_handle(tmp_path):
    script = "trap 'sinfo -h -o %T; exit 5' INT; echo ready; while :; do sleep 0.1; done"
    ours, terminal = pty.openpty()
    command = ["setsid", "--ctty", *launcher(tmp_path, "sh", "-c", script)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        os.write(ours, b"\x03")
        assert (process.stdout.read(), process.wait(60)) == (b"idle\n", 5)
    os.close(ours)
    os.close(terminal)


def test_a_home_where_the_lab_keeps_its_own_files_is_refused(tmp_path):
    environment = {**os.environ, "HOME": "/etc/slurm"}
    done = subprocess.run(launcher(tmp_path, "true"), env=environment, capture_output=True)
    assert b"the lab did not start: it has its own /etc/slurm" in done.stderr


@pytest.mark.parametrize(
    ("setting", "log", "said"),
    [
        ("TaskPlugin=task/absent", "slurmd-n1.log", "task/absent"),
        ("SchedulerType=sched/absent", "slurmctld.log", "sched/absent"),
    ],
)
def test_a_lab_that_does_not_start_shows_the_daemons_log(tmp_path, setting, log, said):
    command = launcher(tmp_path, "true")
    command[2] = f"from heldout_simulate.lab import slurm; slurm._CONFIG += '{setting}'\n{LAUNCH}"
    done = subprocess.run(command, capture_output=True, text=True)
    assert "the lab did not start" in done.stderr
    assert said in done.stderr.partition(f"{log} ends:")[2].partition(".log ends:")[0]


def test_the_lab_needs_root_a_command_and_a_home(tmp_path):
    files = (tmp_path / "site.toml", tmp_path / "site.key")
    with pytest.raises(InputError, match="name a command"):
        lab.run([], *files)
    with pytest.raises(InputError, match="heldout init"):
        lab.run(["true"], *files)
    files[0].touch()
    with pytest.raises(InputError, match="cannot read the lab's key"):
        lab.run(["true"], *files)
    os.seteuid(65534)
    try:
        with pytest.raises(InputError, match="needs root"):
            lab.run(["true"], *files)
    finally:
        os.seteuid(0)


def test_install_gives_a_python_and_libraries_that_any_account_can_use():
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        install.install(prefix := Path(root, "code"))
        program = f"import sys; sys.path.append('{prefix}/lib'); import heldout.statements"
        command = [
            prefix / "python/bin/python3",
            "-I",
            "-S",
            "-c",
            f"{program}; print(sys.version)",
        ]
        output = subprocess.check_output(command, user=65534, group=65534, text=True, env={})
        assert output.strip() == sys.version
        assert not (prefix / "lib/heldout/share").exists()
