"""`heldout site check` on one host. Each condition is caused in namespaces of the test's own."""

import json
import os
import shlex
import subprocess
import zipfile
from pathlib import Path

import pytest

from heldout_app.centre.site_check import report
from heldout_app.centre.site_check.cluster import Visit
from heldout_app.centre.site_check.findings import Facts
from heldout_app.centre.site_check.gather import SCRIPT
from heldout_images import tools
from heldout_node.root.prolog import kernel_facts
from rig import HELDOUT

# `put PATH TEXT` covers a file, and `hide` makes one unreadable, even for root.
PRELUDE = """
mount -t tmpfs none /mnt
# The kernel gives a new /proc only where one is in full view.
mkdir /mnt/proc; mount --rbind /proc /mnt/proc
put() { file=$(mktemp -p /mnt); printf "$2" >$file; chmod 644 $file; mount --bind $file "$1"; }
hide() { [ -e /mnt/dead ] || mknod /mnt/dead c 0 0; mount --bind /mnt/dead "$1"; }
"""
SWAP = r"put /proc/swaps 'Filename Type Size\n/dev/sda2 partition 8\n'"


def inside(setup, *command, user=False):
    script = f'{PRELUDE}{setup}\nexec "$@"'
    return ["unshare", "--mount", *["-Ur"] * user, "sh", "-ec", script, "sh", *map(str, command)]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check(setup="", apptainer="/nonexistent", user=False):
    text = output(inside(setup, "sh", SCRIPT, "/", apptainer, user=user))
    result = report.judge(Facts(text), "no Slurm", Visit(), False)
    return result, {finding.id: finding for finding in result.findings}


def limit(kind, number=0):
    return f"echo {number} >/proc/sys/user/max_{kind}_namespaces"


def test_it_needs_no_home_and_leaves_nothing(tmp_path):
    env = {"HOME": str(tmp_path), "PATH": f"{tools.apptainer().parent}:/usr/bin:/bin"}
    command = inside(SWAP, HELDOUT, "site", "check")
    result = json.loads(output([*command, "--json"], env=env, cwd=tmp_path))
    assert (result["level"], result["at_best"]) == ("simulated", "simulated")
    assert "swap" in result["allow"]
    firm, allowed = output(command, env=env).split("terms can allow it:")[-2:]
    assert "slurm (scontrol show config), needed for operator, centre" in firm
    assert "/dev/sda2" in allowed
    assert "--allow swap" in allowed
    assert list(tmp_path.iterdir()) == []
    refused = subprocess.run([*command, "--job"], env=env, capture_output=True, text=True)
    assert (refused.returncode, "--job needs Slurm" in refused.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["user", "net", "mnt", "pid", "ipc", "uts"])
def test_a_namespace_that_is_switched_off(kind):
    name = {"net": "network", "mnt": "mount"}.get(kind, kind) + "-namespaces"
    result, found = check(limit(kind), user=True)
    assert result.level is result.at_best is None
    assert (found[name].status, found[name].allow) == ("failed", None)
    assert found[name].setting == f"user.max_{kind}_namespaces"
    assert found["uts-namespaces" if kind != "uts" else "ipc-namespaces"].status == (
        "unknown" if kind == "user" else "passed"
    )
    assert found["ordinary-account"].status == "unknown"


def test_a_limit_that_does_not_show_is_found_by_trying():
    _, found = check(f'{limit("net")}; set -- unshare -Ur "$@"', user=True)
    assert found["network-namespaces"].status == "failed"
    assert "user.max_net_namespaces is used up" in found["network-namespaces"].detail


@pytest.mark.parametrize(
    ("name", "value"),
    [("apparmor_restrict_unprivileged_userns", 1), ("unprivileged_userns_clone", 0)],
)
def test_the_setting_that_explains_a_refusal_is_named(name, value):
    """The refusal is real, from a chroot. The setting is only a file."""
    setting = f"mount -t tmpfs none /proc/sys/kernel; echo {value} >/proc/sys/kernel/{name}"
    chroot = 'mkdir /mnt/root; mount --rbind / /mnt/root; set -- chroot /mnt/root "$@"'
    found = check(f"{setting}; {chroot}")[1]["user-namespaces"]
    assert (found.status, found.setting) == ("failed", f"kernel.{name}")


def test_with_no_network_namespaces_a_run_is_refused(simulated):
    plan, bundle = simulated.plan(), simulated.folder / "run.zip"
    command = inside(limit("net"), HELDOUT, "run", plan, "--json", "--bundle", bundle, user=True)
    env = os.environ | {"HELDOUT_HOME": str(simulated.home)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    result = json.loads(done.stdout)
    assert (done.returncode, result["outcome"]) == (3, "refused")
    assert result["reason"] == "network-not-isolated"
    assert "user.max_net_namespaces" in done.stdout + done.stderr
    assert "release.json" not in zipfile.ZipFile(bundle).namelist()


def proc(options):
    return f"mount -t proc -o {options} proc /proc"


@pytest.mark.parametrize(
    ("setup", "name", "allow"),
    [
        (SWAP, "swap", "swap"),
        (r"put /proc/swaps 'Filename Type Size\n'", "swap", None),
        ("put /proc/sys/kernel/core_pattern '|/bin/collect'", "core-dumps", "core-dumps"),
        ("put /proc/sys/kernel/core_pattern @/run/dumps", "core-dumps", "core-dumps"),
        ("put /proc/sys/kernel/core_pattern core", "core-dumps", None),
        (proc("hidepid=1"), "hidepid", "visible-processes"),
        (proc("hidepid=2"), "hidepid", None),
        (proc("hidepid=4"), "hidepid", None),
        ("put /proc/sys/kernel/dmesg_restrict 0", "kernel-log", "visible-processes"),
        ("put /proc/sys/kernel/dmesg_restrict 1", "kernel-log", None),
    ],
)
def test_what_terms_can_allow_is_judged_as_the_prolog_signs_it(setup, name, allow):
    result, found = check(setup)
    assert (found[name].status, found[name].allow) == ("failed" if allow else "passed", allow)
    assert result.level == "simulated"
    program = f"from {kernel_facts.__module__} import *; print(json.dumps(kernel_facts()))"
    signed = json.loads(output(inside(setup, Path(HELDOUT).with_name("python"), "-c", program)))
    faults = {"swap": signed["swap"], "core-dumps": signed["core_dumps"]}
    faults |= {"hidepid": not signed["processes_hidden"]}
    faults |= {"kernel-log": not signed["kernel_log_hidden"]}
    assert faults[name] == bool(allow)


@pytest.mark.parametrize(
    ("setup", "name", "status"),
    [
        ("hide /proc/swaps", "swap", "unknown"),
        ("hide /proc/sys/kernel/core_pattern", "core-dumps", "unknown"),
        ("hide /proc/sys/kernel/dmesg_restrict", "kernel-log", "unknown"),
        ("put /usr/bin/prlimit ''", "util-linux", "failed"),
        ("put /usr/lib/*-linux-gnu/libseccomp.so.2 ''", "libseccomp", "failed"),
        ('set -- setarch linux32 "$@"', "linux", "failed"),
        ("mknod -m 600 /mnt/f c 10 229; mount --bind /mnt/f /dev/fuse", "fuse", "failed"),
        ("mknod -m 666 /mnt/f c 10 229; mount --bind /mnt/f /dev/fuse", "fuse", "passed"),
        ("put /dev/fuse ''", "fuse", "failed"),
        ("", "apptainer", "failed"),
    ],
)
def test_one_thing_missing(setup, name, status):
    found = check(setup)[1][name]
    assert (found.status, found.allow) == (status, None)
    assert bool(found.blocks) == (status != "passed")


@pytest.fixture(scope="module")
def built():
    lines = output([tools.apptainer(), "buildcfg"]).splitlines()
    return dict(line.split("=", 1) for line in lines)


def test_apptainers_configuration(built):
    def judged(setup):
        return check(setup, tools.apptainer())[1]["apptainer-configuration"]

    file = shlex.quote(built["APPTAINER_CONF_FILE"])
    assert judged("").status == "passed"
    found = judged(rf"put {file} 'allow pid ns = no\n# mount proc = no\nalways use nv = yes\n'")
    assert (found.status, found.setting) == ("failed", "allow pid ns, always use nv")
    assert "allow pid ns = yes; always use nv = no" in found.fix


def test_apptainers_helpers(built):
    helpers = shlex.quote(f"{built['LIBEXECDIR']}/apptainer/bin")
    setup = f"mount -t tmpfs none {helpers}; cp /bin/true {helpers}/starter"
    setup += "; for f in /usr/bin/squashfuse*; do [ ! -e $f ] || put $f ''; done"
    found = check(setup, tools.apptainer())[1]
    assert (found["apptainer-seccomp"].status, found["squashfuse"].status) == ("failed", "unknown")


def test_an_old_apptainer():
    facts = Facts("apptainer /usr/bin/apptainer\napptainer.version apptainer version 1.2.5-1.el8")
    found = {f.id: f for f in report.judge(facts, "no Slurm", Visit(), False).findings}
    assert found["apptainer"].status == "failed"


def test_no_facts_give_no_pass():
    result = report.judge(Facts(""), "no Slurm", Visit(), False)
    assert (result.level, [f.id for f in result.findings if f.status == "passed"]) == (None, [])
