"""Pinned variables, `replay` and `compare`."""

import json

import pytest
import tomli_w

from forge import OTHER, Forged, real_run, zipped
from heldout.errors import EvidenceError, InputError
from heldout_app.auditor import comparison
from heldout_app.evaluator import replay
from heldout_app.home.home import Home
from heldout_app.progress import silent
from rig import CLIENT, Desk, predicate

BY_HASH_SEED = (
    CLIENT
    + """
pathlib.Path("/out/env.json").write_text(json.dumps(dict(os.environ)))
score(hash("an item") % 9973 / 9973)
"""
)


def reseeded(plan, seed):
    plan.write_text(f"seed = {seed}\n{plan.read_text()}")
    return plan


def test_a_replay_repeats_a_score_that_another_seed_changes(anywhere):
    plan = anywhere.plan(harness_program=BY_HASH_SEED, sealed=anywhere.seal("--max-runs", "3"))
    first = anywhere.run(plan)
    again = anywhere.heldout("replay", first.bundle, "--bundle", "again.zip", "--json")
    result = json.loads(again.stdout)
    assert (result["metrics"], result["run"]) == (first.result["metrics"], first.result["run"] + 1)
    assert predicate(anywhere.folder / "again.zip", "release.json")["number"] == 2
    assert anywhere.heldout("compare", first.bundle, "again.zip").returncode == 0
    other = anywhere.run(reseeded(plan, 1))
    done = anywhere.heldout("compare", first.bundle, other.bundle)
    assert done.returncode == 3
    assert "outside, on the same kind of CPU" in done.stdout
    assert "control: HELDOUT_SEED, PYTHONHASHSEED" in done.stdout


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("replay"))
    changes = {"ambient": {"TZ": "Asia/Tokyo", "LC_ALL": False}, "resources": {"cpus": 2}}
    own = {"env": {"MKL_NUM_THREADS": "7"}}
    desk.first = desk.run(desk.plan(harness_program=BY_HASH_SEED, harness=own, **changes))
    return desk


def test_a_plan_changes_and_unpins_variables(desk):
    env = json.loads((desk.open(desk.first.bundle) / "out/env.json").read_text())
    names = ("TZ", "LC_ALL", "LANG", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "HELDOUT_SEED")
    assert [env.get(name) for name in names] == ["Asia/Tokyo", None, "C.UTF-8", "2", "7", "0"]


@pytest.mark.parametrize(("table", "words"), [({"TX": "UTC"}, "TZ"), ({"TZ": True}, "unpin")])
def test_a_mistake_in_them_is_named(desk, table, words):
    done = desk.heldout("check", desk.plan(sealed="none.sealed", ambient=table))
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_changed_or_missing_file_is_named_and_nothing_is_spent(desk):
    digest = predicate(desk.first.bundle, "plan.json")["model"]["image"]["digest"]
    (desk.home / "spool/blobs" / digest).write_text("changed")
    ledger = Home(desk.home).plane.ledger
    size = ledger.size()
    for words in ("was changed", "is no longer"):
        done = desk.heldout("replay", desk.first.bundle)
        assert done.returncode == 2
        assert f"the model's image (sha256 {digest}) {words}" in done.stderr
    assert "replace" in desk.heldout("replay", "a.zip", "--bundle", "a.zip").stderr
    assert ledger.size() == size


def scoring(value, tolerance=0.1):
    return {"run": {"metrics.accuracy": value}, "plan": {"metrics.accuracy.tolerance": tolerance}}


ELSEWHERE = {name: {"ciphertext": OTHER} for name in ("terms", "plan")}
ELSEWHERE["request"] = {"observed.ciphertext": OTHER}


@pytest.mark.parametrize(
    ("second", "status", "words"),
    [
        (scoring(0.4), 0, "within"),
        (scoring(0.4001, tolerance=1), 3, "tolerance 0.1: outside, on the same"),
        (scoring(0.9) | {"request": {"observed.cpu.model": "other"}}, 3, "on another CPU"),
        ({"run": {"reason": "harness-crashed", "metrics": {}}}, 3, "missing"),
        (ELSEWHERE, 2, "not comparable"),
        (scoring(0.3) | {"signers": {"run": "stranger"}}, 4, "does not verify"),
    ],
)
def test_compare(desk, tmp_path_factory, tmp_path, second, status, words):
    for name, hooks in (("a.zip", scoring(0.3)), ("b.zip", second)):
        forged = Forged(real_run(tmp_path_factory), **hooks)
        (tmp_path / name).write_bytes(zipped(forged.members.items()))
    (tmp_path / "trust").write_text(tomli_w.dumps(forged.trust.model_dump()))
    done = desk.heldout(
        "compare", tmp_path / "a.zip", tmp_path / "b.zip", "--trust", tmp_path / "trust"
    )
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done


ALONE = CLIENT + "score(len(open('/data/items.txt').read()) / 10)"


def public_run(desk, data, **tables):
    (desk.folder / "items.txt").write_text(data)
    plan = {
        "name": "alone",
        "dataset": {"public": "items.txt"},
        "harness": {"image": str(desk.image(ALONE))} | tables.pop("harness", {}),
        "metrics": {"accuracy": {"min": 0, "max": 1}},
    }
    (desk.folder / "alone.toml").write_text(tomli_w.dumps(plan | tables))
    return desk.run("alone.toml").bundle


def test_a_second_reviewer_compares_a_public_run_with_the_first(desk, simulated):
    first = public_run(desk, "abc")
    assert desk.heldout("replay", first, "--bundle", "alone.zip").returncode == 0
    second = public_run(
        simulated,
        "abc",
        address_randomisation=False,
        harness={"allow": ["127.0.0.1:9"]},  # never dialled
        claims={"accuracy": {"value": 0.3, "tolerance": 0}},
        validation={"relations": ["accuracy > 0"]},
    )
    both = ("--trust", desk.trust, "--trust", simulated.trust)
    done = simulated.heldout("compare", desk.folder / "alone.zip", second, *both)
    assert done.returncode == 0, done.stderr
    for words in (
        f"under {desk.trust}",
        f"under {simulated.trust}",
        "claim accuracy: within",
        "control: address randomisation\n",
        "evaluation: harness allow, validation, claims\n",
    ):
        assert words in done.stdout
    done = desk.heldout("compare", first, public_run(desk, "xyz"))
    assert (done.returncode, "not comparable" in done.stderr) == (2, True)

    data = predicate(first, "plan.json")["harness"]["inputs"]["data"]
    (desk.home / "spool/blobs" / data["digest"]).unlink()
    with pytest.raises(InputError, match=r"the public data \(sha256 \w+\) is no longer"):
        replay.submit(Home(desk.home), first, silent)


def test_trust_files_are_never_merged(desk):
    whole = Home(desk.home).trust
    halves = {"keys": whole.model_copy(update={"sites": []})}
    halves["sites"] = whole.model_copy(update={"keys": []})
    with pytest.raises(EvidenceError, match="none of the trust files"):
        comparison.opened(desk.first.bundle, halves)
    assert comparison.opened(desk.first.bundle, halves | {"whole": whole}).trust == "whole"
