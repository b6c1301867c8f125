"""Runs in a lab whose nodes have software TPMs. test_tpm_evidence.py has the other refusals."""

import json
import re
import shutil
import subprocess

import pytest

from checkout import CHECKOUT
from heldout.encoding import sha256
from heldout.formats.record import Member
from heldout_images import tools
from offer_rig import Offered
from rig import CLIENT, SERVE, Desk, Lab, predicate, until
from tpm_rig import tools_environment

# Python that lists each sign of a TPM that a container can see.
LOOK = """
import glob
def found():
    places = ("/dev/*tpm*", "/run/tpm*", "/sys/class/tpm*/*", "/sys/kernel/security/*")
    return [path for place in places for path in glob.glob(place)]
"""
MODEL = LOOK + "def reply(body): return str(found()).encode()\n" + SERVE
HARNESS = LOOK + CLIENT + "score(float(call(b'x')[1] == b'[]' and not found()))"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("tpm-lab"), "--tpm") as running:
        yield running


def test_a_run_that_requires_a_tpm_verifies_and_tpm2_checkquote_agrees(lab, tmp_path):
    desk = Desk(tmp_path, lab)
    ran = desk.run(desk.plan(MODEL, HARNESS, sealed=desk.seal("--require", "tpm")))
    assert (ran.ending, ran.result["metrics"]) == ((0, "succeeded", None), {"accuracy": 1})
    asked = ("verify", ran.bundle, "--trust", desk.trust, "--json", "--require")
    done = desk.heldout(*asked, "tpm")
    assert (done.returncode, json.loads(done.stdout)["properties"][0]) == (0, "tpm")
    assert desk.heldout(*asked, "measured-boot").returncode == 4

    manual = (CHECKOUT / "docs/reference/properties.md").read_text()
    (script,) = re.findall(r"```sh\n([^`]*tpm2_checkquote[^`]*)```", manual)
    env = tools_environment()
    env["PATH"] += "".join(f":{tools.program(name, name).parent}" for name in ("jq", "unzip"))
    shutil.copy(ran.bundle, tmp_path / "run.zip")
    for text, accepted in ((script, True), (script.replace("prolog.json", "plan.json"), False)):
        done = subprocess.run(["sh", "-ec", text], cwd=tmp_path, env=env, capture_output=True)
        assert (done.returncode == 0) == accepted, done.stderr


def test_an_offer_and_a_dataset_that_require_a_tpm_both_wrap_their_keys_for_it(lab, tmp_path):
    desk = Desk(tmp_path, lab)
    ran = desk.run(Offered(desk, seal=("--require", "tpm"), require=["tpm"]).plan())
    assert (ran.ending, ran.result["metrics"]["accuracy"]) == ((0, "succeeded", None), 0.5)
    releases = (predicate(ran.bundle, name) for name in (Member.MODEL_RELEASE, Member.RELEASE))
    challenges = {release["tpm_challenge"] for release in releases}
    answers = predicate(ran.bundle, Member.RUN)["tpm_answers"]
    assert len(challenges) == 2 and challenges == {sha256(bytes.fromhex(a)) for a in answers}
    assert "tpm" in desk.verify(ran.bundle)[1]["properties"]


def test_only_root_and_the_runner_reach_the_tpm(lab):
    ask = "tpm2_getrandom --hex 1 --tcti swtpm:path=/run/tpm/socket"
    users = ("heldout-run", "heldout-job", "other")
    assert [lab.attempt(ask, "n1", user).returncode == 0 for user in users] == [True, False, False]


def test_a_missing_tpm_fails_our_job_and_nobody_elses(lab, tmp_path):
    desk, nodes = Desk(tmp_path, lab), ("n1", "n2")
    plan = desk.plan(MODEL, HARNESS)
    try:
        for node in nodes:
            lab.sh("mv /run/tpm/socket /run/tpm/away", node)
        ran = desk.run(plan)
        lab.sh("cd /; sbatch --wait --output=/dev/null --wrap=true", user="other")
    finally:
        for node in nodes:
            lab.sh("mv /run/tpm/away /run/tpm/socket", node)
    assert ran.ending == (3, "failed", "tpm-failed")
    assert "is missing" in ran.record["summary"]["detail"]
    assert ran.record["summary"]["wipe"]["clean"]
    assert "release.json" not in ran.members
    until(lambda: lab.sh("sinfo --noheader --format=%T") == "idle")
