"""`heldout verify` with many bundles and with demands, and `heldout show`."""

import json
import os
import subprocess
import sys

import pytest

from forge import OTHER, Forged, real_run, zipped
from heldout.formats.record import Member
from heldout.verdict.requirements import Demands
from heldout_cli import api
from rig import Desk


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("auditor"))
    (desk.folder / "weights.bin").write_text("weights")
    plan = desk.plan(sealed=desk.seal("--max-runs", "2"), model={"inputs": {"w": "weights.bin"}})
    desk.first, desk.second, desk.refused = (desk.run(plan).bundle for _ in range(3))
    [desk.sealed] = desk.folder.glob("*.sealed")
    desk.model, desk.harness = sorted(desk.folder.glob("image-*"))
    return desk


def verify(desk, *arguments):
    return desk.heldout("verify", *arguments, "--trust", desk.trust)


def failed(done):
    return [c["id"] for c in json.loads(done.stdout)["checks"] if c["status"] == "failed"]


def test_files_and_digests_that_match_pass(desk):
    digests = desk.verify(desk.first)[1]["digests"]
    digest = digests["harness"]
    done = verify(
        desk,
        *(desk.second, "--level", "simulated", "--site", "simulator", "--site-kind", "simulator"),
        *("--model", desk.model, "--harness", f"sha256:{digest.upper()}", "--max-releases", 2),
        *("--dataset", desk.sealed, "--model-input", "w=weights.bin"),
        *("--policy", desk.home / "simulator/policy.toml", "--relay", digests["relay"]),
        *("--node-release", digests["node release"]),
    )
    assert done.returncode == 0, done.stdout
    # Whether a simulated run has any property depends on the host.
    assert done.stdout.count("ok   required-") == len(vars(Demands()).keys() - {"properties"})
    assert "the plan also sets its inputs" in done.stdout
    assert "model input w: sha256" in done.stdout
    assert done.stdout.index("Not established") < done.stdout.index("On the operator's word")


@pytest.mark.parametrize(
    "demand",
    [
        {"level": "operator"},
        {"site": "elsewhere"},
        {"site_kind": "centre"},
        {"policy": OTHER},
        {"model": OTHER},
        {"model_inputs": {"w": OTHER}},
        {"harness": OTHER},
        {"dataset": OTHER},
        {"max_releases": 1},
        {"max_releases": 0},
    ],
    ids=str,
)
def test_a_demand_that_is_not_met_fails_under_its_name(desk, demand):
    verdict = api.verify(desk.second, trust=desk.trust, require=Demands(**demand))
    [check] = [check.id for check in verdict.checks if check.status == "failed"]
    assert check == "required-" + next(iter(demand)).replace("_", "-")
    assert (verdict.verified, verdict.metrics) == (False, {})


def test_another_file_fails_and_a_run_with_no_evidence_meets_no_demand(desk):
    done = verify(desk, desk.first, "--model", desk.harness, "--json")
    assert (done.returncode, failed(done)) == (4, ["required-model"])
    done = verify(desk, desk.refused, "--level", "simulated", "--max-releases", 9, "--json")
    assert (done.returncode, failed(done)) == (4, ["required-level", "required-max-releases"])


@pytest.mark.parametrize(
    "arguments",
    [["--model", "missing.sif"], ["--model", ""], ["--model-input", "w"], ["missing.zip"]],
)
def test_a_mistyped_argument_verifies_nothing(desk, arguments):
    done = verify(desk, desk.first, *arguments)
    assert (done.returncode, done.stdout) == (2, "")


def test_many_bundles_give_a_line_each_and_the_worst_status(desk):
    (desk.folder / "bad.zip").write_text("no zip")
    assert verify(desk, desk.first, desk.second).returncode == 0
    done = verify(desk, desk.refused, desk.first, "--json")
    outcomes = [json.loads(line)["outcome"] for line in done.stdout.splitlines()]
    assert (done.returncode, outcomes) == (3, ["refused", "succeeded"])
    done = verify(desk, "bad.zip", desk.refused, desk.first)
    assert done.returncode == 4
    assert done.stdout.startswith("bad.zip: NOT VERIFIED: bundle: ")


def test_verifying_needs_no_home_no_network_and_no_unix(desk):
    program = """import sys
for name in "fcntl pwd grp resource termios ctypes".split():
    sys.modules[name] = None
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit(event))
from heldout_cli.main import main
main()"""
    arguments = ["verify", desk.first, "--trust", desk.trust, "--dataset", desk.sealed]
    env = os.environ | {"HELDOUT_HOME": "/nowhere"}
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_show_prints_a_forged_bundle_safely_and_says_that_it_checked_nothing(
    desk, tmp_path_factory
):
    forged = Forged(real_run(tmp_path_factory), plan={"name": "\x1b[2Jcleared"})
    forged.members[Member.START_LOG] = b"one\n\x1b]0;title\x07\xff\nVERIFIED: run 1 succeeded\n"
    (desk.folder / "forged.zip").write_bytes(zipped(forged.members.items()))
    done = desk.heldout("show", "forged.zip")
    lines = done.stdout.splitlines()
    assert done.returncode == 0
    assert lines[0] == lines[-1]
    assert lines[0].startswith("NOT VERIFIED")
    assert "cleared" in done.stdout
    assert all(line.isprintable() and not line.startswith("VERIFIED") for line in lines)
    shown = json.loads(desk.heldout("show", "forged.zip", "--json").stdout)
    assert (shown["verified"], shown["members"]["record.json"]["says"]["run"]) == (False, 1)
