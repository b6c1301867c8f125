"""`heldout site check` on a cluster. The lab is this module's own, since the tests damage it."""

import json
import re
import signal
from dataclasses import replace

import pytest

from checkout import CHECKOUT
from heldout import slurm, statements
from heldout.crypto.keys import PrivateKey
from heldout_app.centre.site_check import report
from heldout_app.centre.site_check.cluster import Cluster, Visit
from heldout_app.centre.site_check.findings import CENTRE, CLUSTER, Facts
from heldout_app.centre.site_check.gather import SCRIPT
from heldout_app.centre.site_check.proof import Outcome
from heldout_simulate.lab import layout
from rig import HELDOUT, Desk, Lab, until
from site_check_rig import check, nothing_left

FACTS = "/run/lab/facts.sh"
OWN_CONFIG = "cp -a /etc/heldout /mnt; mount --bind /mnt/heldout /etc/heldout"


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("home")) as lab:
        lab.path(FACTS).write_text(SCRIPT.read_text())
        yield Desk(tmp_path_factory.mktemp("desk"), lab)


def cluster(lab, partition="heldout"):
    config = slurm.stable_config(lab.sh("scontrol show config"))
    return Cluster(config, slurm.read_partitions(lab.sh("scontrol show partition"))[partition])


def on_node(lab, setup="", user="heldout-job", spool=layout.SPOOL):
    """The facts of n1, in a mount namespace where `setup` may change /etc."""
    script = f"""
        mount -t tmpfs none /mnt
        put() {{ f=$(mktemp -p /mnt); printf "$2" >$f; chmod 644 $f; mount --bind $f "$1"; }}
        edit() {{ put "$1" "$(sed "$2" "$1")"; }}
        {setup}
        setpriv --reuid={user} --regid={user} --clear-groups sh {FACTS} {spool}"""
    lab.path("/run/lab/step.sh").write_text(script)
    return Facts(lab.sh("unshare --mount sh -e /run/lab/step.sh", "n1"))


def judged(facts, cluster, visit=None):
    return {f.id: f for f in report.judge(facts, cluster, visit or Visit(), True).findings}


def test_a_login_node_does_not_speak_for_a_compute_node(desk):
    result, found = check(desk)
    assert (result["level"], result["at_best"]) == ("simulated", "centre")
    assert (result["partition"], result["proven"]) == ("heldout", False)
    for name in ("compute-node", "fuse", "apptainer", "hidepid", "node-install", "spool"):
        assert found[name]["status"] == "unknown"


def test_a_job_finds_level_centre(desk):
    result, found = check(desk, "--job")
    assert result["level"] == "centre", [f for f in found.values() if f["blocks"]]
    assert (result["proven"], result["allow"]) == (True, [])
    assert result["host"] in layout.NODES
    assert nothing_left(desk.lab)
    guide = (CHECKOUT / "docs/guides/centre.md").read_text()
    page = guide.partition("\n### Conditions\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z-]+)`", page, re.MULTILINE)) == {*found, "operator-run"}


def test_forced_sharing_and_a_spool_that_the_nodes_lack(desk):
    desk.lab.sh("mkdir -m 777 /run/login-only")
    result, found = check(desk, "--job", "--partition", "forced", "--spool", "/run/login-only")
    assert result["at_best"] == "simulated"
    assert "asked for a whole node" in found["partition-sharing"]["detail"]
    assert (found["partition-sharing"]["status"], found["spool"]["status"]) == ("failed", "failed")
    assert "the compute node cannot write" in found["spool"]["detail"]


def test_a_job_that_does_not_start_is_cancelled(desk):
    result, found = check(desk, "--job", "--sbatch=--hold", "--wait=1")
    assert (result["level"], found["compute-node"]["status"]) == ("simulated", "unknown")
    assert "JobHeldUser" in found["compute-node"]["detail"]
    assert nothing_left(desk.lab)


def test_ctrl_c_cancels_the_job(desk):
    process = desk.start("site", "check", "--job", "--sbatch=--hold")
    until(lambda: desk.lab.sh("squeue --noheader"))
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert nothing_left(desk.lab)


def test_on_a_compute_node_it_needs_no_job(desk):
    command = f"env HELDOUT_HOME=/none {HELDOUT} site check --json --partition heldout"
    found = {f["id"]: f["status"] for f in json.loads(desk.lab.sh(command, "n2"))["checks"]}
    assert {found[name] for name in ("compute-node", "fuse", "hidepid", "sudo")} == {"passed"}
    said = desk.lab.sh(f"{command.replace('--json', '')} --spool {layout.SPOOL}", "n2")
    assert "This level is only expected" in said.splitlines()[1]


def test_gpus_need_a_job(desk):
    done = desk.heldout("site", "check", "--gpus", "1")
    assert (done.returncode, "Add --job" in done.stderr) == (2, True)


@pytest.mark.parametrize(("spool", "words"), [("/none", "no folder"), ("/tmp", "may have its own")])
def test_a_spool_that_cannot_serve(desk, spool, words):
    found = judged(on_node(desk.lab, spool=spool), cluster(desk.lab))["spool"]
    assert (found.status, words in found.detail) == ("failed", True)


def test_a_plain_account_on_a_bare_cluster_finds_level_operator(tmp_path):
    with Lab(tmp_path, "--bare") as lab:
        lab.sh("/run/lab/bin/parties")
        result = json.loads(lab.sh("/run/lab/bin/as operator heldout site check --job --json"))
        assert (result["level"], result["at_best"]) == ("operator", "operator"), result
        assert not result["proven"]
        assert lab.sh("ls -A /run/lab/home/operator") == ""
    blocking = {found["id"] for found in result["checks"] if found["blocks"]}
    assert {"prolog", "epilog", "node-install", "hidepid"} <= blocking


def test_a_partition_that_is_not_there(desk):
    done = desk.heldout("site", "check", "--partition", "nosuch")
    assert (done.returncode, "general or forced" in done.stderr) == (2, True)


RANGE = "for f in /etc/subuid /etc/subgid; do put $f heldout-job:1800000000:65536; done"


@pytest.mark.parametrize(
    ("setup", "name", "status"),
    [
        ("mount -t tmpfs none /etc/heldout", "node-install", "failed"),
        ("mount -t tmpfs -o mode=700 none /etc/heldout", "node-install", "unknown"),
        ("edit /etc/heldout/policy.toml /^max_gpus/d", "node-install", "failed"),
        ('edit /etc/heldout/policy.toml \'s/"heldout"/"x"/\'', "node-install", "failed"),
        ("put /etc/subgid ''", "runner-ids", "failed"),
        ("put /usr/bin/newuidmap ''", "runner-ids", "failed"),
        ("mount -t proc -o hidepid=2 proc /proc", "runner-group", "failed"),
        ("put /usr/bin/sudo ''", "sudo", "failed"),
        ("put /etc/sudoers.d/heldout 'heldout-job ALL = NOPASSWD: /bin/true\\n'", "sudo", "failed"),
        (RANGE, "subordinate-ids", "passed"),
        (f"{RANGE}; mount --bind /bin/false /usr/bin/newuidmap", "subordinate-ids", "failed"),
    ],
)
def test_one_thing_wrong_on_a_node(desk, setup, name, status):
    found = judged(on_node(desk.lab, setup), cluster(desk.lab))[name]
    assert (found.status, bool(found.blocks)) == (status, status != "passed"), found.detail


def test_another_user_and_an_expired_certificate(desk):
    facts = on_node(desk.lab, user="other")
    found = judged(facts, cluster(desk.lab))
    assert (found["sudo"].status, found["spool"].status) == ("unknown", "failed")
    assert (found["subordinate-ids"].status, found["subordinate-ids"].blocks) == ("failed", ())
    key = PrivateKey.generate()
    expired = statements.certify_node(key, site="lab", node="n1", key=key.public, expires=1)
    desk.lab.path("/run/lab/expired.json").write_bytes(expired)
    facts = on_node(desk.lab, "mount --bind /run/lab/expired.json /etc/heldout/node-cert.json")
    assert "expired" in judged(facts, cluster(desk.lab))["node-install"].detail


def configured(real, **settings):
    """The lab's cluster, with lines fed in that its release of Slurm cannot print."""
    kept = [line for line in real.config.splitlines() if line.split()[0] not in settings]
    return replace(real, config="\n".join([*kept, *(f"{k} = {v}" for k, v in settings.items())]))


def test_run_in_job_is_judged_by_what_a_job_sees(desk):
    """The settings are fed in. The job's mounts are real, and made as Slurm makes them."""
    contained = configured(cluster(desk.lab), JobContainerType="job_container/tmpfs")
    in_job = configured(contained, PrologFlags="Alloc,Contain,RunInJob")

    def seen(propagation):
        script = f"unshare -Ur --mount --propagation {propagation} sh {FACTS} /"
        facts = Facts(desk.lab.sh(f"srun --chdir=/ {script}", user="other"))
        return [judged(facts, c, Visit(facts))["job-container"] for c in (contained, in_job)]

    assert [found.status for found in seen("slave")] == ["passed", "passed"]
    plain, named = seen("private")
    assert (plain.status, named.status, named.blocks) == ("passed", "failed", CENTRE)
    assert ("RunInJob" in named.setting, "Shared=true" in named.fix) == (True, True)
    facts = on_node(desk.lab)
    assert judged(facts, in_job)["job-container"].status == "unknown"
    assert judged(facts, contained, Visit(facts))["job-container"].status == "unknown"  # no mark


def test_an_old_slurm_and_a_short_epilog_are_named(desk):
    real, facts = cluster(desk.lab), on_node(desk.lab)
    found = judged(facts, configured(real, SLURM_VERSION="21.08.8-2"))["slurm-release"]
    assert (found.status, found.blocks) == ("failed", CENTRE)
    terabyte = on_node(desk.lab, "put /proc/meminfo 'MemTotal: 1073741824 kB'")
    for setting in ("PrologEpilogTimeout", "EpilogTimeout"):
        limited = configured(real, **{setting: 300})
        found = judged(terabyte, limited)["epilog-time"]
        assert (found.status, found.setting, found.blocks) == ("failed", setting, ())
        assert "768 GiB" in found.detail
        assert (
            judged(terabyte, configured(real, **{setting: 900}))["epilog-time"].status == "passed"
        )
    reset = f"{OWN_CONFIG}; echo 'gpu_reset = [\"/bin/true\"]' >/etc/heldout/node-policy.toml"
    resetting = on_node(desk.lab, f"umask 022; put /proc/meminfo 'MemTotal: 1024 kB'; {reset}")
    found = judged(resetting, configured(real, PrologEpilogTimeout=200))["epilog-time"]
    assert (found.status, "to 211 or more" in found.fix) == ("failed", True)


SYSTEMD = """put /etc/pam.d/common-session-noninteractive \
    'session required pam_permit.so\\n-session optional pam_systemd.so\\n'"""
WITH_SESSION = "edit /etc/sudoers.d/heldout 's/, !pam_session//'"
LOGIND = "mount -t tmpfs none /run/systemd; mkdir /run/systemd/seats"


@pytest.mark.parametrize(
    ("setup", "status", "blocks"),
    [
        ([SYSTEMD, WITH_SESSION, LOGIND], "failed", CENTRE),
        ([SYSTEMD, WITH_SESSION], "failed", ()),
        ([SYSTEMD, LOGIND], "passed", ()),
        ([WITH_SESSION, LOGIND], "passed", ()),
    ],
)
def test_pam_systemd_is_named_unless_sudo_opens_no_session(desk, setup, status, blocks):
    facts = on_node(desk.lab, "\n".join(["mkdir -p /run/systemd", *setup]))
    found = judged(facts, cluster(desk.lab))["sudo-session"]
    assert (found.status, found.blocks) == (status, blocks), found.detail


@pytest.mark.parametrize(
    ("text", "status", "blocks", "words"),
    [
        (None, "failed", (), "not chosen node_network or allow_lists"),
        ("node_network = false", "failed", (), "not chosen allow_lists"),
        ("node_network = false\\nallow_lists = true", "passed", (), "allow_lists = true"),
        ("node_network = 0", "failed", CENTRE, "is broken"),
    ],
)
def test_a_site_that_has_not_chosen_about_its_network(desk, text, status, blocks, words):
    file = "/etc/heldout/node-policy.toml"
    setup = f"{OWN_CONFIG}; rm -f {file}"
    setup += f"; printf '{text}' >{file}; chmod 644 {file}" if text else ""
    found = judged(on_node(desk.lab, setup), cluster(desk.lab))["network-switches"]
    assert (found.status, found.blocks, words in found.detail) == (status, blocks, True)


def test_an_ecl_that_no_run_can_match(desk):
    rules = 'activated = true\\n[[execgroup]]\\nmode = "whitelist"\\ndirpath = "/opt"'
    facts = on_node(desk.lab, f"put {layout.APPTAINER_PREFIX}/etc/apptainer/ecl.toml '{rules}'")
    found = judged(facts, cluster(desk.lab))["apptainer-ecl"]
    assert (found.blocks, 'dirpath = ""' in found.fix) == (CLUSTER, True)


def test_a_run_that_succeeds_settles_what_the_facts_left_open(desk):
    wrapped = configured(cluster(desk.lab), Prolog="/etc/slurm/wrapper")
    wrapped = configured(wrapped, PreemptType="preempt/qos", PreemptMode="SUSPEND")
    expected = report.judge(on_node(desk.lab), wrapped, Visit(), True)

    def unknown(result):
        return {found.id for found in result.findings if found.status == "unknown"}

    assert {"prolog", "preemption"} <= unknown(expected)
    assert unknown(expected.with_trial([Outcome("centre", "failed", "")])) == unknown(expected)
    assert unknown(expected.with_trial([Outcome("centre", "passed", "")])) == {"preemption"}


def test_slurms_own_settings(desk):
    """Last, since it leaves the lab reconfigured."""
    lab = desk.lab
    facts = on_node(lab)
    lab.sh(
        """cd /etc/slurm
        sed -i '/^Prolog=/d; s|^Epilog=.*|Epilog=/bin/true|' *.conf
        cat >>slurm.conf <<END
PreemptType=preempt/partition_prio
PreemptMode=SUSPEND,GANG
PartitionName=down Nodes=ALL State=DOWN PreemptMode=CANCEL
END
        scontrol reconfigure"""
    )
    until(lambda: "PartitionName=down" in lab.attempt("scontrol show partition").stdout)
    found = judged(facts, cluster(lab, "general"))
    assert (found["preemption"].status, found["preemption"].blocks) == ("failed", CLUSTER)
    assert (found["prolog"].status, found["epilog"].status) == ("failed", "unknown")
    found = judged(facts, down := cluster(lab, "down"))
    assert found["partition"].status == "failed"
    assert (found["preemption"].status, found["preemption"].blocks) == ("failed", ())
    second = replace(down, config=f"{down.config}Epilog[1] = /usr/local/lib/heldout/bin/epilog\n")
    assert judged(facts, second)["epilog"].status == "failed"
