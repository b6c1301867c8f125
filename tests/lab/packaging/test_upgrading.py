"""The guides' steps lead from the last release, taken from git history, to today's code."""

import json
import os
import shlex
import subprocess

import rig
import service_rig
from centre_rig import BIN, as_admin, commands, prepare, step
from evaluator_rig import User
from heldout_app.auditor.bundle_checks import read_trust
from rig import ANY_HOST, Desk, Lab, until
from service_rig import Served


def test_an_operators_home_goes_on_with_its_open_run_and_its_credentials(
    released, tmp_path, monkeypatch
):
    def earlier(home, *arguments):
        env = os.environ | {"HELDOUT_HOME": str(home)}
        command = [released, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)

    alice = User(tmp_path)
    alice.home = tmp_path / "alice"
    (tmp_path / "items.txt").write_text("an item")
    with monkeypatch.context() as patch:
        patch.setattr(rig, "HELDOUT", released)
        patch.setattr(service_rig, "HELDOUT", released)
        operator = Desk(tmp_path)
        served = Served(operator.home)
    with served:
        site = read_trust(operator.trust).sites[0]
        code = served.invite("alice", "evaluator")
        earlier(alice.home, "join", served.url, "--code", code, "--site-key", site.key)
        earlier(alice.home, "seal", "items.txt", "-o", "data.sealed", *ANY_HOST)
        earlier(alice.home, "submit", plan := operator.plan(sealed=tmp_path / "data.sealed"))

        served.stop()
        earlier(operator.home, "backup", "-o", "before.backup")
        served.start()
        assert served.process.args[0] != released
        alice.says(0, "submit", plan)
        assert operator.heldout("courier", "--until-idle").returncode == 0
        waited = json.loads(earlier(alice.home, "wait", 1, "--bundle", "1.zip", "--json"))
        assert waited["metrics"] == {"accuracy": 1}
        alice.says(0, "wait", 2, "--bundle", "2.zip")
        alice.says(0, "ledger", "-o", "ledger.jsonl")
    assert [operator.verify(f"{run}.zip")[1]["version"] for run in (1, 2)] == [1, 2]
    audit = ("audit", "ledger.jsonl", "--trust", operator.trust)
    assert "2.zip is run 2 of 2" in alice.says(0, *audit, "--bundle", "2.zip")
    assert subprocess.run([released, *audit], cwd=tmp_path, capture_output=True).returncode == 4

    key = operator.home / "keys/storage.key"
    earlier(tmp_path / "back", "restore", "before.backup", "--storage-key", key)
    earlier(tmp_path / "back", "ledger", "-o", "back.jsonl")
    assert '"restored"' in (tmp_path / "back.jsonl").read_text()


def test_a_centres_nodes_keep_their_keys_and_then_run_version_2(released, tmp_path):
    with Lab(tmp_path / "home", "--bare") as lab:
        prepare(lab)
        as_admin(lab, "sed -Ei '/^(node_network|allow_lists)/d' centre.toml")
        as_admin(lab, step(2).replace("heldout site", f"{released} site") + step(3) + step(4))
        assert lab.attempt(f"{BIN}/node verify", "n1").returncode != 0
        as_admin(lab, commands("Upgrading"))
        assert as_admin(lab, commands("Upgrading", 1)).count("heldout is release ") == 2
        assert "AllowGroups=operator" in lab.sh("scontrol show partition heldout")
        until(lambda: lab.sh("sinfo -h -p heldout -o %T") == "idle")
        # The trust file is the one that the earlier release printed.
        home = step(5).partition("heldout site check")[0]
        script = f"{home}echo poll_seconds=0.25 >>.heldout/site.toml; heldout site check --job"
        said = lab.sh(f"/run/lab/bin/as operator sh -ec {shlex.quote(script)}", seconds=300)
        assert "plan_versions" in lab.sh("/run/lab/bin/as operator cat .heldout/site.toml")
    assert "Level: centre" in said and "Proven: " in said
