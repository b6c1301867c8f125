"""Level `operator`: an ordinary account, on a cluster where nothing of ours is installed."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import tomli_w

from heldout_images import images
from heldout_node import relay
from heldout_simulate.lab import layout
from rig import CLIENT, Desk, Lab, predicate, until
from spool_rig import HeldRun, is_cancelled_with_a_full_spool

FOLDER = "/run/lab/home/operator"
SLOW = CLIENT + "import time\ncall(b'x')\ntime.sleep(60)"


class Account(Desk):
    """Files are made as root, and commands given as the user `operator`."""

    def __init__(self, lab):
        super().__init__(lab.path(FOLDER), lab)
        self.trust = ".heldout/trust.toml"
        lab.sh("/run/lab/bin/parties")

    def start(self, *arguments):
        self.lab.sh(f"chown -R operator: {FOLDER}/*-* 2>/dev/null || true")
        inside = [str(a).replace(str(self.folder), FOLDER) for a in arguments]
        for plan in self.folder.glob("plan-*.toml"):
            plan.write_text(plan.read_text().replace(str(self.folder), FOLDER))
        command = [*self.lab.enter, "/run/lab/bin/as", "operator", "heldout", *inside]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **pipes)

    def image(self, program):
        """Built outside, where the image tools can follow the path."""
        built = self.outside.image(program)
        return shutil.copy(built, self.folder / built.name)

    def says(self, status, *arguments):
        done = self.heldout(*arguments)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    images.cached_build(Path(relay.__file__).parent)
    with Lab(tmp_path_factory.mktemp("bare"), "--bare") as lab:
        account = Account(lab)
        account.outside = Desk(tmp_path_factory.mktemp("images"), lab)
        account.says(0, "init")
        account.says(0, "site", "account", "site", "--name", "mine", "--partition", "general")
        policy, site = account.folder / "site/policy.toml", account.folder / ".heldout/site.toml"
        ours = {"address": f"{layout.LOGIN_ADDRESS}:{layout.PROBE_TCP_PORT}"}
        ours["resolver"] = f"{layout.LOGIN_ADDRESS}:{layout.PROBE_UDP_PORT}"
        ours["name"] = f"{layout.PROBE_NAME}:{layout.PROBE_TCP_PORT}"
        policy.write_text(tomli_w.dumps(tomllib.loads(policy.read_text()) | {"probes": ours}))
        site.write_text(site.read_text() + "poll_seconds = 0.25\n")
        yield account


def test_site_check_proves_the_level(account):
    done = account.heldout("site", "check", "--job", "--json")
    result = json.loads(done.stdout)
    assert (result["level"], result["proven"]) == ("operator", True), done.stdout


def test_it_gets_a_verified_run_that_says_what_it_rests_on(account):
    lab = account.lab
    assert lab.attempt("ls /etc/heldout /usr/local/lib/heldout /run/heldout", "n1").stdout == ""
    assert "Prolog " not in lab.sh("scontrol show config | grep -v null")
    bystander = "nohup sleep 600 >/dev/null 2>&1 & echo $!"
    others = {node: lab.sh(bystander, node, "operator") for node in layout.NODES}
    ran = account.run(account.plan())
    assert ran.ending == (0, "succeeded", None), ran.stderr
    status, verdict = account.verify(ran.bundle)
    assert (status, verdict["level"], verdict["site"]["kind"]) == (0, "operator", "account")
    gaps = " ".join(verdict["not_established"])
    assert "could sign any result" in gaps
    assert "they shared one" in gaps
    assert ran.record["summary"]["wipe"]["clean"]
    assert predicate(ran.bundle, "prolog.json")["job_uid"] == int(lab.sh("id -u operator"))
    for node, pid in others.items():  # the wipe spares the account's other processes
        assert not {"config", "state"} & set(lab.sh(f"kill {pid} && ls /tmp", node).split())
    account.says(4, "verify", ran.bundle, "--trust", account.trust, "--level", "centre")


def test_it_is_refused_a_dataset_that_needs_a_centre(account):
    ran = account.run(account.plan(sealed=account.seal("--min-level", "centre")))
    assert ran.ending == (3, "refused", "level-too-low")
    assert "release.json" not in ran.members


def test_a_job_delivers_its_statement_and_receipt_late_if_the_spool_is_full(account):
    run = HeldRun(account, "tmp/state")
    ran = is_cancelled_with_a_full_spool(
        account, run, lambda: account.lab.sh("scancel --user operator")
    )
    assert ran.ending == (3, "failed", "cancelled"), ran.stderr
    assert ran.record["summary"]["wipe"]["clean"]
    assert "run.json" in ran.members


def test_a_cancelled_job_still_wipes(account):
    def cancel(process):
        until(lambda: list(account.folder.glob("site/spool/runs/*/traffic.json")))
        account.lab.sh("scancel --user operator")

    ran = account.run(account.plan(harness_program=SLOW), cancel)
    assert ran.ending == (3, "failed", "cancelled")
    assert ran.record["summary"]["wipe"]["clean"]


def test_with_subordinate_ids_each_part_has_its_own_user(account):
    account.lab.sh("echo operator:1800000000:65536 | tee -a /etc/subuid >>/etc/subgid")
    try:
        ran = account.run(account.plan())
    finally:
        account.lab.sh("sed -i /^operator:/d /etc/subuid /etc/subgid")
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert len({image["uid"] for image in ran.record["summary"]["images"].values()}) == 3
    assert "they shared one" not in json.dumps(account.verify(ran.bundle))


def test_a_folder_with_other_files_is_left_alone(account):
    said = account.says(2, "site", "account", ".", "--name", "mine", "--partition", "general")
    assert "holds other files" in said
    account.lab.sh(f"cd {FOLDER}; mkdir theirs; echo key >theirs/site.key", user="operator")
    account.says(2, "site", "account", "theirs", "--name", "mine", "--partition", "general")
    assert (account.folder / "theirs/site.key").read_text() == "key\n"
