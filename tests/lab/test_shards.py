"""An evaluation that is split over several jobs."""

import json
import shutil

import pytest

from console_rig import signed_in
from heldout_app.home.home import Home
from rig import ANY_HOST, SERVE, Desk, until

MODEL = """
import json, os, time
def reply(body):
    return json.dumps({"label": int(json.loads(body).split()[1]) % 3}).encode()
"""
BUILTIN = {"input": "text", "label": "label", "request": "{input}", "answer": "label"}


def plan(desk, *sealing, metrics=("accuracy",)):
    table = desk.folder / "items.csv"
    table.write_text("text,label\n" + "".join(f"item {n},{n % 2}\n" for n in range(23)))
    sealed = desk._name("items", ".sealed")
    assert desk.heldout("seal", table, "-o", sealed, *ANY_HOST, *sealing).returncode == 0
    path = desk.plan(MODEL + SERVE, sealed=sealed)
    kept = path.read_text().partition("[harness]")[0]
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in BUILTIN.items())
    declared = "".join(f"[metrics.{name}]\n" for name in metrics)
    path.write_text(f"{kept}[harness.builtin]\n{keys}{declared}")
    return path


@pytest.fixture(scope="module")
def sharded(lab, tmp_path_factory):
    """Four shards on two nodes. One job is killed, and then the command is given again."""
    desk = Desk(tmp_path_factory.mktemp("shards"), lab)
    path, folder = plan(desk), desk.folder / "set"
    command = ("run", path, "--shards", 4, "--bundle", folder, "--json")
    process = desk.start(*command)
    job = until(lambda: lab.sh("squeue --noheader --states=RUNNING --format=%i")).split()[0]
    lab.sh(f"scancel --signal=KILL --full {job}")
    first = desk._ended(process)
    unfinished = desk.verify(folder)
    return desk, path, folder, first, unfinished, desk.heldout(*command)


def test_the_same_command_repeats_only_the_shard_that_was_killed(sharded):
    desk, _, folder, first, unfinished, second = sharded
    before, after = json.loads(first.stdout), json.loads(second.stdout)
    assert (first.returncode, before["metrics"], unfinished[0]) == (3, {}, 4)
    assert "shards to run: 4" in first.stderr and "shards to run: 1" in second.stderr
    [killed] = [shard["number"] for shard in before["shards"] if shard["reason"]]
    assert (second.returncode, after["outcome"], after["level"]) == (0, "succeeded", "centre")
    for old, new in zip(before["shards"], after["shards"], strict=True):
        assert (new["run"] != old["run"]) == (new["attempt"] == 2) == (new["number"] == killed)
    assert len(list(folder.glob("*.zip"))) == 4
    assert desk.verify(folder / f"failed/shard-{killed}-attempt-1.zip")[0] == 3


def test_four_shards_on_two_nodes_give_exactly_the_unsharded_score(sharded):
    desk, path, folder, *_, second = sharded
    status, verdict = desk.verify(folder)
    assert status == 0 and [caution["id"] for caution in verdict["cautions"]] == ["repeated-shards"]
    whole = desk.run(path).result["metrics"]
    assert verdict["metrics"] == json.loads(second.stdout)["metrics"] == whole
    assert whole["accuracy"] == round(8 / 23, 4) and verdict["calls"]["sent"] == 23
    jobs = (desk.heldout("status", s["run"], "--json").stdout for s in verdict["shards"])
    assert {json.loads(job)["job"]["node"] for job in jobs} == {"n1", "n2"}


def test_a_missing_repeated_or_foreign_shard_fails(sharded, tmp_path):
    desk, _, folder, *_ = sharded
    copy = shutil.copytree(folder, desk.folder / "copy")
    for added in (folder / "shard-1.zip", next(folder.glob("failed/*.zip"))):
        shutil.copy(added, copy / "more.zip")
        assert desk.verify(copy)[0] == 4
    (copy / "more.zip").rename(copy / "._more.zip")
    assert desk.verify(copy)[0] == 0
    assert desk.heldout("verify", copy, "--trust", desk.trust, "--site", "other").returncode == 4
    (copy / "shard-3.zip").unlink()
    assert "shard 3 of 4 is missing" in desk.heldout("verify", copy, "--trust", desk.trust).stdout


def test_an_audit_and_the_console_show_one_evaluation(sharded):
    desk, _, folder, *_, second = sharded
    result, export = json.loads(second.stdout), desk.folder / "export"
    assert desk.heldout("ledger", "-o", export).returncode == 0
    done = desk.heldout("audit", export, "--trust", desk.trust, "--bundle", folder, "--json")
    history, runs = json.loads(done.stdout), [shard["run"] for shard in result["shards"]]
    [found] = [s for d in history["datasets"] for s in d["shard_sets"] if s["counted"] == runs]
    assert (found["metrics"], len(found["runs"])) == (result["metrics"], 5)
    assert {"id": "counted-shards", "status": "passed"}.items() <= next(
        check for check in history["checks"] if check["id"] == "counted-shards"
    ).items()
    client = signed_in(Home(desk.home))
    listed = client.get("/console/runs").text
    assert "4 of 4 shards scored, in 5 attempts" in listed and "0.3478 (95%" in listed
    assert [f'/runs/{run}"' in listed for run in found["runs"]] == [True] + [False] * 4
    page = client.get(f"/console/runs/{runs[1]}").text
    assert "(shard 2 of 4)" in page and "<strong>0.3478 (95%" in page


def test_a_folder_serves_one_evaluation_and_a_mistake_spends_nothing(simulated):
    path, folder = plan(simulated), simulated.folder / "set"

    def said(*arguments, status=2):
        done = simulated.heldout(*arguments)
        assert done.returncode == status, done.stderr
        return " ".join(done.stderr.split())

    def run(shards=1, status=2):
        return said("run", path, "--shards", shards, "--bundle", folder, status=status)

    run(status=0)
    assert "holds another evaluation" in run(shards=2)
    assert "is one shard of 1" in said("replay", folder / "shard-1.zip")
    shutil.copy(folder / "shard-1.zip", folder / "again.zip")
    assert "Move any other bundle out" in run(status=4)
    path.write_text(path.read_text() + "decimals = 2\n")
    assert "holds another evaluation" in run()
    (folder / "shards.json").write_text("{")
    assert "shards.json is damaged" in run()
    assert len(json.loads(simulated.heldout("list", "--json").stdout)["runs"]) == 1


def test_what_cannot_be_sharded_is_refused_beforehand(simulated):
    def refusal(path, shards, command="check", *more):
        done = simulated.heldout(command, path, "--shards", shards, *more)
        assert done.returncode == 2, done.stdout
        return " ".join(done.stderr.split())

    limited = plan(simulated, "--max-runs", 30, "--max-bits", 200)
    assert "can carry 129 bits" in simulated.heldout("check", limited, "--shards", 4).stdout
    assert "the terms allow 200" in refusal(limited, 7)
    assert "23 items" in refusal(limited, 24)
    assert "leave 3 of 3" in refusal(plan(simulated, "--max-runs", 3), 4, "run")
    assert "macro_f1" in refusal(plan(simulated, metrics=["macro_f1"]), 2)
    own = simulated.plan(metrics={"loss": {"min": 0, "max": 9}})
    assert "loss cannot be combined" in refusal(own, 2)
    assert "Name a new folder with --bundle" in refusal(limited, 2, "run", "--bundle", ".")
    assert json.loads(simulated.heldout("list", "--json").stdout) == {"runs": []}
