"""A harness that runs alone, its allow-list, and the execution record."""

import hashlib
import http.server
import json
import os
import socket
import threading
import zipfile

import pytest
import tomli_w

from console_rig import signed_in
from evaluator_rig import User
from forge import Forged, RealRun
from heldout.config import planfile
from heldout.errors import InputError
from heldout.verdict.requirements import Demands
from heldout_app.home.home import Home
from rig import CLIENT, Desk, predicate

ARTIFACT = """
import json, os, pathlib, socket, subprocess, sys
out = pathlib.Path("/out")
subprocess.run([sys.executable, "-c", "import time; time.sleep(0.7) # a-child"])
stack = ["sh", "-c", "grep stack /proc/self/maps"]
try:
    open("/data/new", "w")
except OSError:
    print("the data is read-only")
(out / "seen.json").write_text(json.dumps({
    "links": [name for _, name in socket.if_nameindex() if name in ("lo", "eth0")],
    "stacks": len({subprocess.check_output(stack) for _ in range(3)}),
    "inherited": os.listdir("/tmp"),
}))
pathlib.Path("/tmp/left").write_text("for the next run")
size = sum(len(path.read_text()) for path in pathlib.Path("/data").iterdir())
(out / "metrics.json").write_text(json.dumps({"size": size}))
"""


def alone(desk, program=ARTIFACT, harness=(), **tables):
    plan = {
        "name": "alone",
        "harness": {"image": str(desk.image(program)), **dict(harness)},
        "metrics": {"size": {"min": 0, "max": 100}},
    }
    (desk.folder / "plan.toml").write_text(tomli_w.dumps(plan | tables))
    return desk.folder / "plan.toml"


def public(desk, text="abc"):
    (desk.folder / "open.txt").write_text(text)
    return {"public": "open.txt"}


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_an_artifact_runs_alone_on_sealed_data_and_leaves_a_sealed_record(anywhere):
    claims = {"size": {"value": 7, "tolerance": 0}, "big": {"metric": "size", "value": 9}}
    claims["big"]["relative"] = 0.2
    ran = anywhere.run(
        alone(
            anywhere,
            dataset={"sealed": str(anywhere.seal())},
            address_randomisation=False,
            claims=claims,
            validation={"files": {"seen.json": {}}, "relations": ["size > 0"]},
        )
    )
    assert (ran.ending, ran.result["metrics"]) == ((0, "succeeded", None), {"size": 7}), ran.stderr
    status, verdict = anywhere.verify(ran.bundle)
    assert (status, verdict["level"], verdict["public"]) == (0, anywhere.level, False)
    assert {check["status"] for check in verdict["checks"]} == {"passed"}
    assert {c["name"]: c["status"] for c in verdict["claims"]} == {
        "size": "within",
        "big": "outside",
    }
    gaps = " ".join(verdict["not_established"])
    for words in ("the harness can influence", "scored itself", "kernel and the CPU were the host"):
        assert words in gaps
    controlled = {layer["name"] for layer in verdict["layers"] if layer["controlled"]}
    assert controlled == {"input", "control", "evaluation"} | (
        {"environment"} if anywhere.lab else set()
    )

    opened = anywhere.open(ran.bundle)
    assert read(opened, "out/seen.json") == {"links": ["lo"], "stacks": 1, "inherited": []}
    record = read(opened, "execution.json")
    assert os.uname().release in record["kernel"]
    features = hashlib.sha256(" ".join(record["cpu"]["features"]).encode()).hexdigest()
    assert predicate(ran.bundle, "request.json")["observed"]["cpu"]["features"] == features
    [child] = [process for process in record["processes"] if "a-child" in process["command"]]
    assert child["parent"] in [process["pid"] for process in record["processes"]]
    assert record["resources"]["harness_seconds"] >= 0.7
    assert record["resources"]["ended_cpu_seconds"] > 0
    seen = (opened / "out/seen.json").read_bytes()
    digest = hashlib.sha256(seen).hexdigest()
    artifact = {"name": "seen.json", "type": "application/json", "size": len(seen)}
    assert artifact | {"sha256": digest} in record["artifacts"]
    assert {c["check"]: c["status"] for c in record["checks"]} == dict.fromkeys(
        ["harness", "out", "metrics", "file seen.json", "relation size > 0"], "passed"
    )
    for member in ("run.json", "record.json"):
        assert not any(s in str(predicate(ran.bundle, member)) for s in ("a-child", digest))


def test_public_data_needs_no_sealing_and_is_never_called_held_out(anywhere):
    ran = anywhere.run(alone(anywhere, dataset=public(anywhere)))
    assert ran.result["metrics"] == {"size": 3}, ran.stderr
    opened = anywhere.open(ran.bundle)
    assert "read-only" in (opened / "logs/harness.log").read_text()
    assert read(opened, "out/seen.json")["stacks"] > 1
    said = anywhere.heldout("verify", ran.bundle, "--trust", anywhere.trust).stdout
    assert "data: public, not held out" in said
    assert "That any data was held out" in said


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("alone"))
    ran = desk.run(alone(desk, dataset=public(desk)))
    with zipfile.ZipFile(ran.bundle) as archive:
        return RealRun(desk, ran.bundle, {name: archive.read(name) for name in archive.namelist()})


def test_every_view_of_a_public_run_says_so_and_other_data_is_not_comparable(lone):
    desk, claims = lone.desk, {"size": {"value": 9, "tolerance": 1}}
    unseeded = {"env": {"PYTHONHASHSEED": "random"}}
    plan = alone(desk, harness=unseeded, dataset=public(desk, "other"), claims=claims)
    user, said = User(desk.folder), "public, not held out"
    assert said in user.says(0, "run", plan, "--bundle=other.zip")
    verdict = user.json("verify", "other.zip", "--trust", desk.trust)
    assert [x["name"] for x in verdict["layers"] if x["controlled"]] == ["input", "evaluation"]
    twice = user.says(0, "compare", "other.zip", "other.zip")
    assert said in twice and "nothing was reproduced" in twice
    user.says(0, "ledger", "-o", "export")
    assert "runs on public data" in user.says(0, "audit", "export", "--trust", desk.trust)
    console, number = signed_in(Home(desk.home)), verdict["run"]
    page = console.get(f"/console/runs/{number}").text
    assert "The data is public" in page and "<strong>outside</strong>" in page
    assert "Not comparable" in console.get(f"/console/compare?run=1&run={number}").text
    listed = console.get(f"/console/datasets/{verdict['digests']['dataset']}").text
    assert "Public data" in listed and "Scores over time" not in listed


def test_a_revoked_placeholder_is_replaced_and_no_run_inherits_from_another(lone):
    desk = lone.desk
    assert desk.heldout("revoke", desk.home / "public/empty.sealed", "--yes").returncode == 0
    ran = desk.run(alone(desk))
    assert ran.result["metrics"] == {"size": 0}, ran.stderr
    assert read(desk.open(ran.bundle), "out/seen.json")["inherited"] == []


def harness_seen(**changes):
    return {"request": {f"observed.processes.harness.0.{k}": v for k, v in changes.items()}}


@pytest.mark.parametrize(
    ("words", "defect"),
    [
        ("harness was not observed", {"request": {"observed.processes": {}}}),
        ("not observed", {"request": {"observed.networks": {}}}),
        ("address: open", {"request": {"observed.probes.0.result": "open"}}),
        ("holds capabilities", harness_seen(capabilities=1)),
        (
            "lacks its /data",
            harness_seen(mounts=lambda ms: [m for m in ms if m["target"] != "/data"]),
        ),
        ("addresses randomised", {"plan": {"address_randomisation": False}}),
        ("allow-list", {"plan": {"harness.allow": ["a.invalid:1"]}, "terms": {"allow": []}}),
        ("break the relation", {"plan": {"validation.relations": ["size > 3"]}}),
        ("needs a model", {"plan": {"harness.network": "node"}}),
    ],
)
def test_the_verifier_holds_a_lone_harness_to_its_plan(lone, words, defect):
    assert Forged(lone).verdict().outcome == "succeeded"
    verdict = Forged(lone, **defect).verdict()
    assert not verdict.verified
    assert words in " ".join(c.detail for c in verdict.checks if c.status == "failed")


@pytest.mark.parametrize("demand", ["model", "dataset"])
def test_a_public_run_meets_no_demand_for_a_model_or_a_dataset(lone, demand):
    demands = Demands(**{demand: lone.says("plan.json")["ciphertext"]})
    verdict = Forged(lone).verdict(demands)
    assert [c.id for c in verdict.checks if c.status == "failed"] == [f"required-{demand}"]


FETCHES = (
    CLIENT
    + """
import urllib.error, urllib.request
def get(url, body=None):
    try:
        return urllib.request.urlopen(url, body).status
    except urllib.error.HTTPError as error:
        return error.code
got = [get(os.environ[name]) for name in ("LISTED", "OTHER")]
got.append(get(os.environ["HELDOUT_MODEL_URL"] + "/predict", b"x"))
pathlib.Path("/out/got.json").write_text(json.dumps(got))
score(1)
"""
)


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


def test_the_harness_reaches_what_its_allow_list_names_and_nothing_else(simulated):
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Hello) as server,
        socket.create_server(("127.0.0.1", 0)) as unlisted,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        listed, other = (f"localhost:{s.getsockname()[1]}" for s in (server.socket, unlisted))
        env = {"LISTED": f"http://{listed}/", "OTHER": f"http://{other}/"}
        tables = {"harness_program": FETCHES, "harness": {"allow": [listed], "env": env}}
        refused = simulated.run(simulated.plan(**tables))
        ran = simulated.run(simulated.plan(sealed=simulated.seal("--allow=allow-list"), **tables))
        server.shutdown()
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()
    assert refused.ending == (3, "refused", "allow-list-not-allowed")
    opened = simulated.open(ran.bundle)
    assert read(opened, "out/got.json") == [200, 403, 200]
    record = read(opened, "network.json")
    assert record["totals"] == {"passed": 1, "refused": 1, "failed": 0}
    assert hashlib.sha256(b"hello").hexdigest() in str(record["requests"])
    assert f"could reach {listed}" in str(simulated.verify(ran.bundle)[1]["not_established"])


MODEL = {"image": "m", "routes": ["POST /p"]}


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("add [dataset]", {"model": MODEL}),
        ("either sealed", {"dataset": {"sealed": "a", "public": "b"}}),
        ("without a model", {"harness": {"image": "h", "network": "node"}}),
        ("bypass", {"harness": {"image": "h", "network": "node", "allow": ["a:1"]}}),
        ("host and its port", {"harness": {"image": "h", "allow": ["https://a.invalid"]}}),
        ("host and its port", {"harness": {"image": "h", "allow": ["a:70000"]}}),
        ("[dataset] public", {"harness": {"image": "h", "inputs": {"data": "d"}}}),
    ],
)
def test_a_mistake_in_a_lone_plan_is_named(tmp_path, words, change):
    plan = {"name": "x", "harness": {"image": "h"}, "metrics": {"m": {"min": 0, "max": 1}}}
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan | change))
    with pytest.raises(InputError) as caught:
        planfile.read(tmp_path / "plan.toml")
    assert words in str(caught.value)


def test_held_out_data_is_not_taken_as_public(simulated):
    sealed = simulated.seal()
    for path, words in ((sealed, "is sealed"), (simulated.folder / "data-1", "the plaintext")):
        done = simulated.heldout("check", alone(simulated, dataset={"public": str(path)}))
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
