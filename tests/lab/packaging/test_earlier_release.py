"""The last release, taken from git history, works with today's code in each pairing of parties."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import rig
import service_rig
from heldout_app.auditor.bundle_checks import read_trust
from rig import HELDOUT, Desk, Lab
from service_rig import Served


def call(program, home, *arguments):
    done = subprocess.run(
        [program, *map(str, arguments)],
        cwd=home.parent,
        env=os.environ | {"HELDOUT_HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("earlier", ["client", "service"])
def test_clients_and_a_service_of_different_releases(released, tmp_path, monkeypatch, earlier):
    service, client = (released, HELDOUT) if earlier == "service" else (HELDOUT, released)
    monkeypatch.setattr(rig, "HELDOUT", service)
    monkeypatch.setattr(service_rig, "HELDOUT", service)
    desk, alice = Desk(tmp_path), tmp_path / "alice"
    (tmp_path / "data").mkdir()
    (tmp_path / "data/items.txt").write_text("an item")
    plan, site = desk.plan(sealed=tmp_path / "data.sealed"), read_trust(desk.trust).sites[0]
    site_file = desk.home / "site.toml"
    as_made = site_file.read_text()
    if earlier == "client":  # it must not be told of a key that it does not know
        later_keys = "plan_versions = [1, 2]\nnode_network = false\nallow_lists = false\n"
        site_file.write_text(later_keys + as_made)
    with Served(desk.home) as served:
        code = served.invite("alice", "evaluator")
        call(client, alice, "join", served.url, "--code", code, "--site-key", site.key)
        held = ("--key-holder", "evaluator", "--min-level", "simulated", *rig.ANY_HOST)
        call(client, alice, "seal", "data", "-o", "data.sealed", *held)
        site_file.write_text(as_made)  # for the released courier, which shares this home
        with subprocess.Popen(
            [client, "courier"], env=os.environ | {"HELDOUT_HOME": str(desk.home)}
        ) as courier:
            try:
                ran = json.loads(call(client, alice, "run", plan, "--bundle", "run.zip", "--json"))
            finally:
                courier.terminate()
        assert (ran["metrics"], ran["key_holder"]) == ({"accuracy": 1}, "evaluator")
        assert "succeeded" in call(client, alice, "status", 1)
        call(client, alice, "ledger", "-o", "ledger.jsonl")
    for auditor in (released, HELDOUT):
        said = call(
            auditor, alice, "audit", "ledger.jsonl", "--trust", desk.trust, "--bundle", "run.zip"
        )
        assert "run.zip is run 1 of 1" in said


def test_pins_compare_and_replay_reach_across_versions(released, tmp_path, monkeypatch):
    home, trust = tmp_path / "home", tmp_path / "home/trust.toml"
    call(released, home, "init")
    desk, weights = Desk(tmp_path), tmp_path / "weights"
    weights.mkdir()
    (weights / "w.bin").write_text("weights")
    plan = desk.plan(model={"inputs": {"w": "weights"}})
    call(released, home, "run", plan, "--bundle", "old.zip")
    pinned = json.loads(call(released, home, "verify", "old.zip", "--trust", trust, "--json"))
    new = desk.run(plan).bundle
    assert desk.verify(new)[1]["version"] == 2
    digests = pinned["digests"]
    by_digest = ["--model", digests["model"], "--model-input", f"w={digests['model input w']}"]
    for bundle in ("old.zip", new):
        for pins in (by_digest, ["--model-input", "w=weights"]):
            call(HELDOUT, home, "verify", bundle, "--trust", trust, *pins)
    compared = json.loads(call(HELDOUT, home, "compare", "old.zip", new, "--json"))
    assert compared["differences"]["input"] == compared["differences"]["evaluation"] == []
    call(HELDOUT, home, "replay", "old.zip", "--bundle", "again.zip")
    again = json.loads(call(released, home, "verify", "again.zip", "--trust", trust, "--json"))
    assert again["digests"]["relay"] == digests["relay"]


def test_the_releases_node_runs_a_plan_from_todays_control_plane(released, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rig, "HELDOUT", released)
        lab = Lab(tmp_path / "home")
    with lab:
        installed = lab.sh("cat $(find /usr/local/lib/heldout -name epilog.py)", "n1")
        source = Path(released).parents[2] / "node/heldout_node/root/epilog.py"
        assert installed == source.read_text().strip()
        desk = Desk(tmp_path, lab)
        plan = desk.plan()
        ran = desk.run(plan)
        assert desk.verify(ran.bundle)[1]["version"] == 1
        labelled = desk.heldout("run", desk.plan(model={"label": "vendor-small"}))
        assert labelled.returncode == 2
        assert "model.label needs a plan of version 2" in labelled.stderr
        assert "the nodes of lab read version 1" in labelled.stderr
        # An operator who overstates what the nodes read loses a job, and no key release.
        site = lab.path(str(desk.home / "site.toml"))
        site.write_text("plan_versions = [1, 2]\n" + site.read_text())
        unread = desk.run(plan)
    assert unread.ending == (3, "failed", "spool-error") and "release.json" not in unread.members
    assert "plan:v2" in unread.result["message"] and "plan:v1" in unread.result["message"]
    assert unread.result["run"] == 2  # the labelled plan was never queued
    assert (ran.ending, ran.result["level"]) == ((0, "succeeded", None), "centre")
    assert "accuracy = 1" in call(released, desk.home, "verify", ran.bundle, "--trust", desk.trust)
