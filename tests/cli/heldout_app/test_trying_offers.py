"""A provider's rehearsal, and sweeps of offered models."""

import json
import tomllib

import tomli_w

from heldout_app.home.home import Home
from offer_rig import MODEL, Offered


def rehearse(offered, program=None, plan=(), **terms):
    """With terms for a real centre, none of which the simulator could meet."""
    desk, typed = offered.desk, tomllib.loads(offered.typed.read_text())
    real = {"min_level": "centre", "site_kinds": ["centre"], "sites": ["far"], "allow": []}
    typed["terms"] |= real | {"evaluators": ["somebody"]} | terms
    if program:
        typed["model"]["image"] = str(desk.image(program))
    offered.typed.write_text(tomli_w.dumps(typed))
    (desk.folder / "sample.csv").write_text("text,label\na sample,pos\n")
    path = offered.plan(model={"offer": offered.typed.name}, **dict(plan))
    return desk.heldout("rehearse", path, "--data", "sample.csv")


def said(done):
    assert done.returncode == 2, done.stdout + done.stderr
    return " ".join(done.stderr.split())


def test_a_provider_sees_the_whole_log_and_their_home_is_untouched(simulated):
    offered = Offered(simulated)
    events = Home(simulated.home).plane.ledger.size()
    done = rehearse(offered, results="metrics", approve=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in (f"loaded {offered.weights_canary}", "a sample", "accuracy = 1"):
        assert words in done.stdout
    assert "below level centre" not in done.stderr
    done = rehearse(offered, MODEL + "raise SystemExit('my own words')")
    assert done.returncode == 3 and "my own words" in done.stdout
    assert Home(simulated.home).plane.ledger.size() == events
    assert len(list((simulated.home / "offers").iterdir())) == 1


def test_a_rehearsal_refuses_what_the_real_offer_would_and_a_signed_offer(simulated):
    offered = Offered(simulated)
    done = simulated.heldout("rehearse", offered.plan())
    assert "cannot be rehearsed" in said(done) and "POST /predict" in said(done)
    offered.file.write_bytes(offered.file.read_bytes()[:100])
    assert "or was changed" in said(simulated.heldout("rehearse", offered.plan()))
    done = rehearse(offered, plan={"limits": {"calls": 11}}, max_calls=10)
    assert "limits.calls may be 10 at most" in said(done)
    assert "max_metric_bits is 2" in said(rehearse(offered, results="metrics", max_metric_bits=2))
    (offered.folder / "weights/more.csv").write_text("held out")
    simulated.heldout("seal", offered.folder / "weights/more.csv", "-o", "more.sealed")
    assert "would carry the plaintext" in said(rehearse(offered))


def test_an_offer_cannot_require_a_microvm_that_its_model_lacks(simulated):
    done = rehearse(Offered(simulated), require=["microvm"])
    assert 'to require microvm, give [model] isolation = "microvm"' in said(done)


def test_a_sweep_ranks_offers_and_counts_their_runs(simulated):
    right, wrong = (
        Offered(simulated, max_runs=1),
        Offered(simulated, model={"env": {"ANSWER": "x"}}),
    )
    plain = {"image": "unused.sif", "routes": ["POST /predict"]}
    paths = {"right": right.file, "wrong": wrong.file}
    models = {name: {"offer": str(p.relative_to(simulated.folder))} for name, p in paths.items()}
    table = {"plan": str(right.plan(model=plain)), "better": "higher", "metric": "accuracy"}

    def sweep(**more):
        (simulated.folder / "s.toml").write_text(tomli_w.dumps(table | {"models": models} | more))
        return simulated.heldout("sweep", "s.toml", "-o", "out", "--json")

    assert "needs 2 runs of the offer vendor, which has 1 of 1 left" in said(sweep(repeats=2))
    assert "its provider has fixed" in said(sweep(parameters={"model": {"T": ["1"]}}))
    for needed in (2, 0):  # a finished sweep is ranked again, though one offer is spent
        done = sweep()
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["releases"]["needed"] == needed
    ranked = (simulated.folder / "out/ranking.csv").read_text()
    assert ranked.index("right") < ranked.index("wrong")
