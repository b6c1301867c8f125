"""The tutorial, `new`, `check`, `rehearse`, inputs, resources and the Python API."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from checkout import CHECKOUT
from heldout.config import planfile
from heldout_app.home.home import Home
from heldout_cli import api
from rig import CLIENT, HELDOUT, SERVE, predicate

DOCS = CHECKOUT / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def ledger_size(desk):
    return Home(desk.home).plane.ledger.size()


def test_the_guide_and_the_python_page_work_as_written(tmp_path):
    path = f"{Path(HELDOUT).parent}:{os.environ['PATH']}"
    env = os.environ | {"HELDOUT_HOME": str(tmp_path / "home"), "PATH": path}
    script = "".join(blocks("tutorial.md", "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Rehearsal: succeeded" in done.stdout
    assert "key releases used: 0 of 3" in done.stdout
    assert "VERIFIED: run 1 succeeded\n  accuracy = 0.75 (95%: 0.3 to 0.95)\n" in done.stdout
    assert len((tmp_path / "results/out/items.jsonl").read_text().splitlines()) == 4

    subprocess.run(["rm", "-r", "data.sealed", "results"], cwd=tmp_path, check=True)
    script = blocks("reference/python.md", "python")[0] + "print(result.metrics['accuracy'], out)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert printed == b"0.75 results/out\n"


def test_the_api_raises_for_bad_input_and_returns_a_failed_run(simulated):
    with pytest.raises(api.InputError, match="max_runs"):
        api.seal(__file__, simulated.folder / "x.sealed", max_runs=0, home=simulated.home)
    assert not (simulated.folder / "x.sealed").exists()
    plan = simulated.plan(harness_program="raise SystemExit(1)")
    result = api.run(plan, simulated.folder / "x.zip", home=simulated.home)
    assert (result.outcome, result.reason, result.metrics) == ("failed", "harness-crashed", {})


def test_new_never_overwrites_and_its_commented_keys_are_real(simulated):
    assert simulated.heldout("new").returncode == 0
    plan = simulated.folder / "plan.toml"
    plan.write_text(re.sub(r"^# (\w+ = |\[claims|\[services)", r"\1", plan.read_text(), flags=re.M))
    assert simulated.heldout("new").returncode == 2
    assert planfile.read(plan).resources.memory == 32 << 30


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_bad_table_is_found_before_a_run_is_numbered(simulated, command):
    (simulated.folder / "data.csv").write_text("text,class\nsecret words,pos\n")
    simulated.heldout("seal", "data.csv", "-o", "data.sealed")
    (simulated.folder / "data.csv").unlink()
    simulated.heldout("new")
    plan = simulated.folder / "plan.toml"
    plan.write_text(plan.read_text().replace("model.sif", str(simulated.image("pass"))))
    done = simulated.heldout(command, plan)
    assert done.returncode == 2
    assert "label" in done.stderr
    assert "secret" not in done.stderr
    assert ledger_size(simulated) == 1


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"harness": {"network": "node"}}, "network-not-allowed"),
        ({"model": {"startup_second": 5}}, "did you mean 'startup_seconds'"),
        ({"model": {"protocol": "kserve"}}, "name"),
        ({"model": {"env": {"HELDOUT_PORT": "1"}}}, "keeps for itself"),
        ({"model": {"inputs": {"weights": "."}}}, "holds the heldout home"),
        ({"model": {"inputs": {"weights": "absent"}}}, "input 'weights'"),
        ({"resources": {"memory": "900T"}}, "Ask for less"),
        ({"resources": {"gpus": 1}}, "max_gpus"),
        ({"model": {"workdir": "app"}}, 'from the top, like "/app"'),
    ],
)
def test_check_names_the_mistake(simulated, tables, words):
    done = simulated.heldout("check", simulated.plan(**tables))
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert ledger_size(simulated) == 1


def test_weights_that_cannot_fit_are_refused_before_submission(simulated):
    with (simulated.folder / "weights").open("wb") as file:
        file.truncate(80 << 20)
    plan = simulated.plan(model={"inputs": {"w": "weights"}}, resources={"memory": "64M"})
    done = simulated.heldout("run", plan)
    assert (done.returncode, "need 80 MiB of node memory" in done.stderr) == (2, True)
    assert ledger_size(simulated) == 1


def test_weights_that_cannot_fit_are_not_hashed(simulated):
    with (simulated.folder / "weights").open("wb") as file:
        file.truncate(1 << 40)  # with no content, but hashing it would take hours
    done = simulated.heldout("check", simulated.plan(model={"inputs": {"w": "weights"}}))
    assert (done.returncode, "need 1 TiB of node memory" in done.stderr) == (2, True)


def test_a_rehearsal_shows_the_logs_and_spends_nothing(simulated):
    model = (
        "def reply(body):\n    print('saw', body.decode(), '\\x1b[2J')\n    return b''\n" + SERVE
    )
    harness = CLIENT + "call(open('/data/sample.txt').read())\nraise SystemExit('my own words')"
    plan = simulated.plan(model, harness, simulated.seal("--max-runs", "1"))
    (simulated.folder / "sample.txt").write_text("a sample")
    done = simulated.heldout("rehearse", plan, "--data", "sample.txt")
    assert done.returncode == 3
    for words in ("saw a sample", "my own words", "harness-crashed"):
        assert words in done.stdout
    assert "\x1b" not in done.stdout
    assert ledger_size(simulated) == 1


def test_a_stock_server_gets_its_command_port_variables_and_a_snapshot(anywhere):
    cache = anywhere.folder / "models--someone--tiny"
    snapshot = cache / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    (cache / "blobs").mkdir()
    (cache / "blobs" / "123").write_text("weights")
    (snapshot / "model.safetensors").symlink_to("../../blobs/123")
    server = """
import json, os, sys
def reply(body):
    path = "/inputs/weights/model.safetensors"
    seen = [open(path).read(), os.access(path, os.W_OK), sys.argv[1:], os.environ["MOOD"]]
    return json.dumps([*seen, os.environ["HELDOUT_PORT"]]).encode()
"""
    harness = CLIENT + "assert not os.path.exists('/inputs/weights')\n"
    harness += "open('/out/seen', 'wb').write(call(b'x')[1])\nscore(1)"
    mood = "a $(quoted) 'mood', `twice`\n\"here\""
    model = {
        "command": ["python3", "/app/run", "--flag", "two $words"],
        "port": 9123,
        "env": {"MOOD": mood},
        "inputs": {"weights": str(snapshot)},
    }
    resources = {"cpus": 1, "memory": "1G"}
    ran = anywhere.run(anywhere.plan(server + SERVE, harness, model=model, resources=resources))
    assert ran.ending == (0, "succeeded", None), ran.stderr
    seen = json.loads((anywhere.open(ran.bundle) / "out/seen").read_text())
    assert seen == ["weights", False, ["--flag", "two $words"], mood, "9123"]
    pinned = predicate(ran.bundle, "plan.json")["model"]["inputs"]["weights"]["digest"]
    copies = predicate(ran.bundle, "request.json")["observed"]["copies"]
    assert copies["model"]["inputs"] == {"weights": pinned}


def test_gpus_go_to_slurm_which_has_none_in_the_lab(in_lab):
    ran = in_lab.run(in_lab.plan(resources={"gpus": 1}))
    assert ran.ending == (3, "failed", "submit-failed")
    assert "gres" in ran.stderr.lower()


def test_a_failed_run_says_which_log_to_read(simulated):
    ran = simulated.run(simulated.plan(harness_program="raise SystemExit('sealed words')"))
    assert f"`heldout logs {ran.result['run']}`" in ran.stderr
    assert "sealed words" in simulated.heldout("logs", ran.result["run"]).stdout
    assert "sealed words" not in ran.stderr
    assert "sealed words" in (simulated.open(ran.bundle) / "logs/harness.log").read_text()


def test_a_table_larger_than_the_call_budget_is_refused(simulated):
    (simulated.folder / "data.csv").write_text("text,label\na,pos\nb,neg\nc,neg\nd,pos\n")
    simulated.heldout("seal", "data.csv", "-o", "data.sealed")
    simulated.heldout("new")
    plan = simulated.folder / "plan.toml"
    text = plan.read_text().replace("model.sif", str(simulated.image("pass")))
    plan.write_text(text.replace("# calls = 100000", "calls = 3"))
    done = simulated.heldout("run", plan)
    assert (done.returncode, "calls" in done.stderr, ledger_size(simulated)) == (2, True, 1)


def test_the_plaintext_goes_into_no_image_and_no_rehearsal(simulated):
    image = simulated.image("pass")
    (image / "data.csv").write_text("text,label\na,pos\n")
    simulated.heldout("seal", image / "data.csv", "-o", "data.sealed")
    plan = simulated.plan(sealed="data.sealed", model={"image": str(image)})
    for command in (["run", plan], ["build", image, "-o", "x.sif"]):
        done = simulated.heldout(*command)
        assert (done.returncode, "would carry the plaintext" in done.stderr) == (2, True)
    done = simulated.heldout("rehearse", simulated.plan(sealed="data.sealed"), "--data", image)
    assert (done.returncode, "is the held-out data" in done.stderr) == (2, True)
