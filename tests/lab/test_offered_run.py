"""A provider's sealed model, run in a home that plays every party."""

import json
import zipfile

import pytest

from offer_rig import MODEL, Offered
from rig import CLIENT, SERVE, predicate


def everything_in(*folders):
    return b"".join(p.read_bytes() for f in folders for p in f.rglob("*") if p.is_file())


def members(ran):
    with zipfile.ZipFile(ran.bundle) as bundle:
        return b"".join(bundle.read(name) for name in bundle.namelist())


def test_it_scores_and_each_party_reads_only_their_own(anywhere):
    offered = Offered(anywhere, max_runs=3)
    assert offered.made.returncode == 0, offered.made.stderr
    assert len(offered.file.read_bytes()) < 4096
    ran = anywhere.run(offered.plan())
    assert ran.ending == (0, "succeeded", None), ran.stderr
    assert ran.result["metrics"]["accuracy"] == 0.5
    assert {"offer.json", "model-release.json", "release.json"} <= ran.members
    status, verdict = anywhere.verify(ran.bundle)
    assert status == 0 and {check["status"] for check in verdict["checks"]} == {"passed"}
    said = {name: verdict["offer"][name] for name in ("provider", "model", "release", "max_runs")}
    assert said == {"provider": "provider", "model": "vendor", "release": 1, "max_runs": 3}
    assert any("That the weights stayed secret from" in gap for gap in verdict["not_established"])
    page = anywhere.folder / "report.html"
    anywhere.heldout("report", ran.bundle, "--trust", anywhere.trust, "-o", page)
    assert "sealed and offered by provider" in page.read_text()
    canaries = offered.weights_canary.encode(), offered.data_canary.encode()
    assert not any(canary in members(ran) + offered.file.read_bytes() for canary in canaries)
    opened = anywhere.open(ran.bundle)
    assert canaries[0] not in everything_in(opened)
    record = json.loads((opened / "execution.json").read_text())
    assert "model" not in {process["part"] for process in record["processes"]}
    logs = anywhere.heldout("logs", ran.result["run"]).stdout
    assert f"loaded {offered.weights_canary}" in logs and "saw " not in logs

    export = anywhere.folder / "ledger.jsonl"
    assert anywhere.heldout("ledger", "-o", export).returncode == 0
    done = anywhere.heldout(
        "audit", export, "--bundle", ran.bundle, "--trust", anywhere.trust, "--json"
    )
    history = json.loads(done.stdout)
    [model] = [d for d in history["datasets"] if d["terms"] == verdict["digests"]["offer"]]
    assert (model["offer"], model["releases"]) == (True, 1), history["checks"]
    assert [(run["outcome"], run["release"]) for run in model["runs"]] == [("succeeded", 1)]
    assert len(history["bundles"]) == 2


def test_a_model_that_prints_its_weights_and_crashes_tells_only_its_provider(simulated):
    offered = Offered(simulated, MODEL + "raise SystemExit(weights)")
    ran = simulated.run(offered.plan())
    assert ran.ending == (3, "failed", "model-exited")
    assert "sealed to its provider" in ran.stderr and "release.json" not in ran.members
    seen = ran.stderr.encode() + members(ran) + everything_in(simulated.open(ran.bundle))
    assert offered.weights_canary.encode() not in seen
    assert predicate(ran.bundle, "run.json")["detail"] == ""
    assert offered.weights_canary in simulated.heldout("logs", 1).stdout


def test_an_offer_can_give_the_evaluator_what_the_model_writes_after_its_start(simulated):
    offered = Offered(simulated, share_log=True, max_reply_bytes="8K")
    greedy = simulated.heldout("check", offered.plan(limits={"log_bytes": "8K"}))
    assert "may be 8192 at most together" in " ".join(greedy.stderr.split())
    ran = simulated.run(offered.plan())
    log = (simulated.open(ran.bundle) / "logs/model.log").read_text()
    assert 'saw {"text"' in log and "loaded" not in log


def test_with_only_metrics_nothing_else_leaves_the_node(simulated):
    offered = Offered(simulated, results="metrics")
    ran = simulated.run(offered.plan())
    assert (ran.status, ran.result["metrics"]["accuracy"]) == (0, 0.5)
    assert [path for path in simulated.open(ran.bundle).rglob("*") if path.is_file()] == []


def test_a_listed_harness_gets_no_byte_past_the_limit_and_heads_count(simulated):
    harness = CLIENT + "replies = [call(b'x') for _ in range(4)]\n"
    harness += "json.dump([r[0] for r in replies], open('/out/statuses', 'w'))\nscore(1)"
    image = simulated.image(harness)
    padded = SERVE.replace(
        "        self.end", "        self.send_header('X', 'w' * 400)\n        self.end"
    )
    offered = Offered(simulated, MODEL + padded, harnesses=[str(image)], max_reply_bytes=1200)
    metrics = {"accuracy": {"min": 0, "max": 1}}
    ran = simulated.run(offered.plan(harness={"image": str(image)}, metrics=metrics))
    assert json.loads((simulated.open(ran.bundle) / "out/statuses").read_text()) == [
        200,
        200,
        502,
        429,
    ]
    assert ran.result["calls"]["over_budget"] == 2


def test_a_plan_waits_for_the_providers_approval(simulated):
    offered = Offered(simulated, approve=True, harnesses=[])
    for number in (1, 2):
        assert simulated.heldout("submit", offered.plan(seed=number)).returncode == 0
    shown = simulated.heldout("approve", 1)
    assert shown.returncode == 2 and "harness: heldout's own" in shown.stdout
    assert simulated.heldout("approve", 1, "--yes").returncode == 0
    assert simulated.heldout("approve", 2, "--decline").returncode == 0
    endings = [
        json.loads(simulated.heldout("wait", n, "--bundle", f"{n}.zip", "--json").stdout)["reason"]
        for n in (1, 2)
    ]
    assert endings == [None, "offer-not-approved"]


@pytest.mark.parametrize(
    ("reason", "terms", "before"),
    [
        ("offer-revoked", {}, lambda o: o.desk.heldout("revoke", o.file, "--yes")),
        ("offer-spent", {"max_runs": 1}, lambda o: o.desk.run(o.plan())),
        ("offer-terms", {"sites": ["elsewhere"]}, lambda o: None),
        ("offer-terms", {"min_level": "centre"}, lambda o: None),
    ],
)
def test_check_and_the_gate_refuse_and_spend_nothing(simulated, reason, terms, before):
    def releases():
        listed = json.loads(simulated.heldout("datasets", "--json").stdout)["datasets"]
        return [held["releases"] for held in listed]

    offered = Offered(simulated, **terms)
    before(offered)
    spent, done = releases(), simulated.heldout("check", offered.plan())
    assert (done.returncode, reason in done.stderr) == (2, True), done.stderr
    ran = simulated.run(offered.plan())
    assert ran.ending == (3, "refused", reason)
    assert simulated.verify(ran.bundle)[1]["verified"] and releases() == spent


def test_bad_plans_and_offers_name_their_mistake(simulated):
    def said(plan):
        done = simulated.heldout("check", plan)
        assert done.returncode == 2
        return " ".join(done.stderr.split())

    offered = Offered(simulated, max_calls=10)
    model = {"offer": str(offered.file)}
    assert "model: an offer fixes the whole model; remove env" in said(
        offered.plan(model=model | {"env": {"A": "b"}})
    )
    assert "limits.calls may be 10 at most" in said(offered.plan(limits={"calls": 11}))
    assert "is not an offer" in said(offered.plan(model={"offer": str(offered.typed)}))
    assert simulated.heldout("check", offered.plan()).returncode == 0
    envelope = json.loads(offered.file.read_text())
    envelope["signatures"][0]["sig"] = envelope["signatures"][0]["sig"].swapcase()
    offered.file.write_text(json.dumps(envelope))
    assert "offer-unknown" in said(offered.plan())
    assert 'harnesses = ["builtin"]' in Offered(simulated, harnesses=[]).made.stderr
