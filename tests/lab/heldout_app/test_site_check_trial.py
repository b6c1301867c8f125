"""The trial run of `heldout site check --job`, at sites whose facts alone look good."""

import json
import re
import signal
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

import gpu_rig
from heldout import shipped
from heldout.crypto.keys import PrivateKey
from heldout_images import images
from heldout_node import relay
from heldout_simulate.lab import layout
from rig import Desk, Lab, until
from site_check_rig import by_id, check, contain_jobs, lab_on_one_cpu, nothing_left

DIGITS = shipped.EXAMPLES / "digits"
ETC = layout.APPTAINER_PREFIX / "etc/apptainer"
BASE = layout.PREFIX / "base.sif"
POLICY = "/etc/heldout/policy.toml"
ON_N1 = ("--job", "--sbatch=--nodelist=n1")


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("home")) as lab:
        yield Desk(tmp_path_factory.mktemp("desk"), lab)


@contextmanager
def changed(lab, path, script):
    """Cover a file or folder of n1 with a copy, which `script` has changed as $copy."""
    lab.sh(
        f"copy=$(mktemp -u /run/copy.XXXX); cp -a {path} $copy\n{script}\nmount -B $copy {path}",
        "n1",
    )
    try:
        yield
    finally:
        lab.sh(f"umount {path}", "n1")


def only_the_run_blocks(result, found):
    blocking = {name for name, finding in found.items() if finding["blocks"]}
    return blocking == {"centre-run"} and not result["proven"] and result["level"] != "centre"


def test_containers_that_cannot_start_are_found_by_starting_them(desk):
    with changed(desk.lab, ETC, "echo 'limit container paths = /opt' >>$copy/apptainer.conf"):
        result, found = check(desk, *ON_N1)
    assert only_the_run_blocks(result, found)
    assert result["at_best"] == "simulated"
    assert "image-unusable" in found["centre-run"]["detail"]
    assert "allowed configured path" in found["centre-run"]["detail"]
    assert nothing_left(desk.lab)


def test_a_condition_of_the_broker_that_fails_is_named(desk):
    with changed(desk.lab, POLICY, "sed -i 's/^accounts = .*/accounts = [\"paid\"]/' $copy"):
        result, found = check(desk, *ON_N1)
    assert only_the_run_blocks(result, found)
    assert re.search("site-policy: .*account .* is not listed", found["centre-run"]["detail"])


def test_a_home_whose_spool_is_not_the_nodes(desk):
    with changed(desk.lab, POLICY, "sed -i 's|^spool = .*|spool = \"/run/lab/other\"|' $copy"):
        result, found = check(desk, *ON_N1)
    assert only_the_run_blocks(result, found)
    assert "the node uses /run/lab/other" in found["centre-run"]["detail"]


def test_a_run_whose_epilog_signs_nothing_proves_nothing(desk):
    epilog = layout.PREFIX / "bin/epilog"
    forgetful = "sed -i '1a /bin/rm -f /run/heldout/runs/*/prolog.json' $copy"
    with changed(desk.lab, epilog, forgetful):
        result, found = check(desk, *ON_N1)
    assert only_the_run_blocks(result, found)
    assert "no-receipt" in found["centre-run"]["detail"]


def test_a_certificate_from_another_key_than_the_homes_is_refused(desk):
    trust = desk.trust.read_text()
    ours = next(site["key"] for site in tomllib.loads(trust)["sites"] if site["name"] == "lab")
    desk.trust.write_text(trust.replace(ours, PrivateKey.generate().public.text))
    try:
        result, found = check(desk, *ON_N1)
    finally:
        desk.trust.write_text(trust)
    assert only_the_run_blocks(result, found)
    assert "node-cert.json" in found["centre-run"]["detail"]


def test_it_needs_no_home_no_listed_operator_and_no_base_image(desk):
    lab, operator = desk.lab, PrivateKey.generate().public.id
    for folder in (DIGITS / "model", DIGITS / "harness", Path(relay.__file__).parent):
        images.cached_build(folder)  # here, where the cache outlasts the lab
    lab.sh(f"/run/lab/bin/parties; mv {BASE} {BASE}.away")
    command = f"heldout site check --json --partition heldout {' '.join(ON_N1)}"
    listed = f"sed -i 's|^operators = .*|operators = [\"{operator}\"]|' $copy"
    try:
        with changed(lab, POLICY, listed):
            said = lab.sh(f"/run/lab/bin/as heldout-job {command}")
    finally:
        lab.sh(f"mv {BASE}.away {BASE}")
    result, found = by_id(json.loads(said))
    assert (result["level"], result["proven"]) == ("centre", True), found["centre-run"]
    assert "the site's signature was not checked" in found["centre-run"]["detail"]
    # Root passes every other check, but the prolog prepares no run for it.
    as_root = f"HELDOUT_HOME=/none /run/lab/bin/{command} --spool {layout.SPOOL}"
    result, found = by_id(json.loads(lab.sh(as_root)))
    assert only_the_run_blocks(result, found)
    assert "root is not heldout-job" in found["centre-run"]["detail"]


def test_a_plain_accounts_home_does_not_prove_level_centre(desk):
    site = desk.lab.path(layout.SHARED / "site.toml")
    text = site.read_text()
    site.write_text(text.replace('kind = "lab"', 'kind = "account"'))
    try:
        result, found = check(desk, *ON_N1)
    finally:
        site.write_text(text)
    assert (result["level"] == "centre", found["centre-run"]["status"]) == (False, "unknown")
    assert "plain account" in found["centre-run"]["detail"]


def test_ctrl_c_ends_the_trial_run(desk):
    process = desk.start("site", "check", *ON_N1)
    until(lambda: list(desk.lab.path(layout.SPOOL).glob("runs/*/prolog.json")))
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert nothing_left(desk.lab)


def test_under_the_ecl_signing_what_the_guide_names_is_enough(desk):
    lab, plan = desk.lab, desk.plan()
    sifs = " ".join(re.findall(r'image = "(.*)"', plan.read_text()))
    apptainer = "HOME=/run/lab/signer APPTAINER_CONFIGDIR=/run/lab/signer apptainer"
    person = "--name signer --email signer@example.org --comment lab --password ''"
    lab.sh(f"mkdir /run/lab/signer; {apptainer} key newpair {person} --push=false")
    fingerprint = re.search("[0-9A-F]{40}", lab.sh(f"{apptainer} key list"))[0]
    rules = f'activated = true\n[[execgroup]]\nmode = "whitelist"\nkeyfp = ["{fingerprint}"]'
    activate = f"""echo '{rules}' >$copy/ecl.toml
        install -m 644 /run/lab/signer/keys/pgp-public $copy/global-pgp-public"""
    lab.sh("scontrol update NodeName=n2 State=DRAIN Reason=test")
    with changed(lab, ETC, activate):
        result, found = check(desk, *ON_N1)
        assert (result["at_best"], found["apptainer-ecl"]["status"]) == ("simulated", "failed")
        assert f"{BASE} is not signed" in found["apptainer-ecl"]["detail"]
        lab.sh(f"cp {BASE} /run/lab/signed.sif; {apptainer} sign /run/lab/signed.sif")
        with changed(lab, BASE, "cat /run/lab/signed.sif >$copy"):
            result, found = check(desk, *ON_N1)
            assert (result["level"], result["proven"]) == ("centre", True), found["centre-run"]
            assert fingerprint in found["apptainer-ecl"]["detail"]
            unsigned = desk.run(plan)
            assert unsigned.result["reason"] == "image-unusable"
            assert "ECL" in unsigned.result["message"]
            assert "release.json" not in unsigned.members
            lab.sh(f"for image in {sifs}; do {apptainer} sign $image; done")
            signed = desk.run(plan)
    lab.sh("scontrol update NodeName=n2 State=RESUME")
    assert (signed.ending, desk.verify(signed.bundle)[0]) == ((0, "succeeded", None), 0)


def test_a_gpu_is_proven_only_where_the_container_gets_one(desk):
    """The last to use this lab, since the imitated GPUs stay."""
    result, found = check(desk, "--job", "--gpus=1")
    assert (result["level"], found["compute-node"]["status"]) == ("simulated", "unknown")
    assert "gres" in found["compute-node"]["detail"]
    gpu_rig.tell_slurm(desk.lab)
    result, found = check(desk, "--job", "--gpus=1")
    assert only_the_run_blocks(result, found)
    assert re.search("sandbox-mismatch: .*GPU", found["centre-run"]["detail"])
    gpu_rig.imitate(desk.lab, "nvidia")
    result, found = check(desk, "--job", "--gpus=1")
    assert (result["level"], result["proven"]) == ("centre", True), found
    assert f"1 x {gpu_rig.NVIDIA_MODEL}, driver {gpu_rig.DRIVER}" in found["centre-run"]["detail"]


def test_runs_work_where_each_job_has_mounts_of_its_own(tmp_path):
    with lab_on_one_cpu(tmp_path / "home") as lab:
        contain_jobs(lab)
        lab.sh("install -m 666 /dev/null /run/lab/mounts")
        lab.sh("sbatch -D / -o /run/lab/mounts --wrap='cat /proc/self/mountinfo'", user="other")
        result, found = check(Desk(tmp_path, lab), "--job")
        assert "/containers/" in lab.sh("grep ' /tmp ' /run/lab/mounts")
    assert (result["level"], result["proven"]) == ("centre", True), found
    assert "job_container/tmpfs" in found["job-container"]["detail"]
