"""`heldout sweep`, and `heldout compare` on rankings."""

import csv
import json
import shutil
from xml.etree import ElementTree

import pytest
import tomli_w
from click import UsageError
from click.testing import CliRunner

from heldout.errors import EvidenceError, InputError
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import outbox
from heldout_app.evaluator.sweep import grid, ranking
from heldout_app.home.home import Home
from heldout_cli.main import cli
from heldout_control.evaluator_view import EvaluatorView
from rig import CLIENT, SERVE, Desk, predicate

MODEL = (
    """
def reply(body):
    return str(float(os.environ.get("SKILL", {})) + int(os.environ["HELDOUT_SEED"]) / 100).encode()
"""
    + SERVE
)
HARNESS = CLIENT + "score(float(call(b'item')[1]))"


def sweep_file(desk, name="sweep.toml", **keys):
    table = {"plan": desk.base.name, "better": "higher"} | keys
    (desk.folder / name).write_text(tomli_w.dumps(table))
    return desk.folder / name


def heldout(desk, *arguments):
    """In this process, which spares an interpreter's start."""
    done = CliRunner().invoke(
        cli,
        list(map(str, arguments)),
        env={"HELDOUT_HOME": str(desk.home)},
        standalone_mode=False,
        catch_exceptions=False,
    )
    return done.return_value, done.stdout


def events(desk):
    return Home(desk.home).plane.ledger.size()


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("sweeps"))
    desk.base = desk.plan(MODEL.format(0), HARNESS, desk.seal("--max-runs", "13"))
    skills = {"weak": 0.2, "strong": 0.8, "close": 0.78}
    models = {name: {"image": desk.image(MODEL.format(n)).name} for name, n in skills.items()}
    desk.file = sweep_file(desk, "nine.toml", models=models, repeats=3)
    desk.nine = desk.folder / "nine"
    desk.done = desk.heldout("sweep", desk.file, "-o", desk.nine, "--json")
    return desk


def test_three_models_and_three_seeds_give_nine_verified_bundles_and_one_ranking(desk):
    assert desk.done.returncode == 0, desk.done.stderr
    assert "Key releases to spend: 9; used: 0 of 13" in desk.done.stderr
    bundles = sorted(desk.nine.glob("*.zip"))
    verdicts = [bundle_checks.verify(path, Home(desk.home).trust) for path in bundles]
    assert [(v.verified, v.release) for v in verdicts] == [(True, n) for n in range(1, 10)]
    seeds = [predicate(path, "plan.json")["ambient"]["HELDOUT_SEED"] for path in bundles]
    assert seeds == list("012012012")
    found = json.loads(desk.done.stdout)["ranking"]
    assert [(s["rank"], s["variant"], s["mean"], s["overlaps"]) for s in found] == [
        (1, "strong", 0.81, ["close"]),
        (2, "close", 0.79, ["strong"]),
        (3, "weak", 0.21, []),
    ]
    assert (found[0]["low"], found[0]["high"]) == pytest.approx((0.785159, 0.834841), abs=1e-6)
    rows = list(csv.DictReader((desk.nine / "runs.csv").read_text().splitlines()))
    assert [float(r["metric accuracy"]) for r in rows] == [v.metrics["accuracy"] for v in verdicts]
    assert "\n3,weak,accuracy,0.21," in (desk.nine / "ranking.csv").read_text()
    drawn = ElementTree.parse(desk.nine / "plot.svg")
    means = [float(dot.get("cx")) for dot in drawn.findall("{*}circle[@r='4.5']")]
    assert (means[0] - means[2]) / (means[0] - means[1]) == pytest.approx(30, rel=0.02)
    assert len(drawn.findall("{*}path")) == 3


def test_a_finished_sweep_is_ranked_again_for_nothing(desk, tmp_path):
    before, copy = events(desk), shutil.copytree(desk.nine, tmp_path / "copy")
    lower = desk.folder / "lower.toml"
    lower.write_text(desk.file.read_text().replace("higher", "lower"))
    (copy / "5.zip").unlink()
    status, said = heldout(desk, "sweep", lower, "-o", copy)
    assert (status, events(desk)) == (0, before)
    assert "\n1     weak " in said
    assert "Student t" in said
    assert "with no paired test" in said and "wrote no /out/items.jsonl" in " ".join(said.split())


def test_a_dry_run_and_a_refused_sweep_spend_and_write_nothing(desk):
    before, out = events(desk), desk.folder / "none"
    grid_of = {"parameters": {"model": {"A": ["x", 2]}, "harness": {"B": ["y"]}}}
    file = sweep_file(desk, **grid_of)
    found = json.loads(heldout(desk, "sweep", file, "-o", out, "--dry-run", "--json")[1])
    assert (found["variants"], found["releases"]["needed"]) == (["A=x B=y", "A=2 B=y"], 2)
    for keys, words in [
        ({"repeats": 5}, "needs 5 key releases"),
        ({"models": {"a": {}, "b": {"image": "gone"}}}, "variant 'b'.*gone does not exist"),
    ]:
        with pytest.raises(InputError, match=words):
            heldout(desk, "sweep", sweep_file(desk, **keys), "-o", out)
    with pytest.raises(InputError, match="holds another sweep"):
        heldout(desk, "sweep", sweep_file(desk), "-o", desk.nine)
    with pytest.raises(InputError, match="not empty"):
        heldout(desk, "sweep", sweep_file(desk), "-o", desk.folder)
    assert (events(desk), out.exists()) == (before, False)


def test_a_sweep_that_the_gate_would_refuse_is_not_begun(desk):
    plan = desk.plan(harness={"network": "node"})
    with pytest.raises(InputError, match="the gate would refuse"):
        heldout(desk, "sweep", sweep_file(desk, plan=plan.name), "-o", desk.folder / "none")


def cut_off(monkeypatch, owner, name):
    real = getattr(owner, name)

    def stopped(*arguments):
        monkeypatch.setattr(owner, name, real)
        real(*arguments)
        raise InputError("cut off") if owner is outbox else OSError("cut off")

    monkeypatch.setattr(owner, name, stopped)


def test_an_interrupted_sweep_spends_once_and_shows_its_failed_run(desk, monkeypatch):
    plan = desk.plan(MODEL.format(0), HARNESS, desk.seal("--max-runs", "2"))
    skills = {"model": {"SKILL": ["0.5", "1"]}}  # with seed 1, the second is out of range
    file = sweep_file(desk, plan=plan.name, seeds=[1], parameters=skills)
    command = ("sweep", file, "-o", desk.folder / "cut")
    before = len(Home(desk.home).view.runs())
    for owner in (EvaluatorView, outbox):  # before the run's number is heard, and just after
        cut_off(monkeypatch, owner, "admit")
        with pytest.raises(InputError, match="cut off"):
            heldout(desk, *command)
    status, said = heldout(desk, *command)
    assert (status, len(Home(desk.home).view.runs()) - before) == (3, 2)
    assert "\n-     SKILL=1 " in said
    assert "SKILL=1, seed 1: failed (metrics-out-of-range)" in said
    assert "One seed gives no interval" in said
    assert "no score in 1 of 1" in (desk.folder / "cut/plot.svg").read_text()
    assert heldout(desk, *command) == (status, said)  # with no release left
    with pytest.raises(InputError, match="only one of the sweeps"):
        heldout(desk, "compare", desk.nine, desk.folder / "cut")
    mixed = [
        desk.nine / "1.zip",
        desk.nine / "2.zip",
        desk.nine / "3.zip",
        desk.folder / "cut/1.zip",
    ]
    with pytest.raises(InputError, match="not comparable"):
        heldout(desk, "compare", "--ranking", *mixed)


def test_a_ranking_holds_in_a_second_sweep_with_other_seeds(desk):
    file, again = desk.folder / "again.toml", desk.folder / "again"
    file.write_text(desk.file.read_text().replace("repeats = 3", "seeds = [7]"))
    heldout(desk, "sweep", file, "-o", again)
    status, said = heldout(desk, "compare", desk.nine, again)
    assert (status, "The ranking by accuracy held" in said) == (0, True)
    assert "weak: control: HELDOUT_SEED, PYTHONHASHSEED" in said
    with pytest.raises(InputError, match="the same run"):
        heldout(desk, "compare", desk.nine, desk.nine)


@pytest.mark.parametrize(("order", "status"), [("1425", 0), ("1452", 3), ("5849", 3)])
def test_a_ranking_of_two_lists(desk, order, status):
    """Runs 4 and 9 tie."""
    paths = [desk.nine / f"{n}.zip" for n in order]
    assert heldout(desk, "compare", "--ranking", *paths)[0] == status


@pytest.mark.parametrize(
    ("options", "bundles", "words"),
    [
        (["--ranking"], "123", "equal lists"),
        ([], "1234", "equal lists"),
        (["--ranking"], "12", "two variants"),
        (["--ranking"], "1212", "the same run"),
        (["--better", "lower"], "12", "for two sweeps"),
    ],
)
def test_a_mistaken_comparison_is_refused(desk, options, bundles, words):
    with pytest.raises((InputError, UsageError), match=words):
        heldout(desk, "compare", *options, *(desk.nine / f"{n}.zip" for n in bundles))


def test_a_changed_folder_gives_no_ranking(desk, tmp_path):
    copy = shutil.copytree(desk.nine, tmp_path / "copy")
    listed = json.loads((copy / "sweep.json").read_text())
    (copy / "sweep.json").write_text(json.dumps(listed | {"cells": listed["cells"][:-1]}))
    with pytest.raises(EvidenceError, match="is not the run of"):
        heldout(desk, "compare", copy, desk.nine)
    shutil.copy(desk.nine / "sweep.json", copy)
    shutil.copy(copy / "4.zip", copy / "1.zip")
    with pytest.raises(EvidenceError, match="is not the run of 'weak'"):
        heldout(desk, "sweep", desk.file, "-o", copy)
    (copy / "1.zip").unlink()
    with pytest.raises(InputError, match="is missing"):
        heldout(desk, "compare", copy, desk.nine)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"seeds": [1, 1]}, "given twice"),
        ({"seeds": [1], "repeats": 2}, "either seeds or repeats"),
        ({"metric": "acuracy"}, "one of accuracy"),
        ({"models": {"a": {"imgae": "x"}}}, "did you mean 'image'"),
        ({"parameters": {"model": {"V": [3.10]}}}, "quotes"),
        ({"parameters": {"model": {"HELDOUT_SEED": ["1"]}}}, "keeps for itself"),
        ({"parameters": {"model": {"V": ["x" * 80]}}}, "Shorten"),
        ({"repeats": 501, "models": {"a": {}, "b": {}}}, "1002 runs"),
    ],
)
def test_a_mistake_in_the_file_is_named(desk, keys, words):
    with pytest.raises(InputError, match=words):
        grid.Grid(sweep_file(desk, **keys))


def test_a_plan_cannot_give_every_repeat_one_seed(desk):
    plan = desk.plan(sealed="unused", ambient={"HELDOUT_SEED": "1"})
    with pytest.raises(InputError, match="which a sweep sets"):
        grid.Grid(sweep_file(desk, plan=plan.name))
    with pytest.raises(InputError, match="is a plan"):
        grid.Grid(plan)


def test_a_plan_without_a_model_is_swept_by_its_harness(desk):
    plan = {"name": "alone", "metrics": {"accuracy": {"min": 0, "max": 1}}}
    plan["harness"] = {"image": str(desk.image(CLIENT + "score(float(os.environ['LOSS']))"))}
    (desk.folder / "alone.toml").write_text(tomli_w.dumps(plan))
    with pytest.raises(InputError, match=r"has no \[model\] to vary"):
        grid.Grid(sweep_file(desk, plan="alone.toml", models={"a": {}}))
    losses = {"harness": {"LOSS": ["0.5", "0.25"]}}
    file = sweep_file(desk, plan="alone.toml", parameters=losses, better="lower")
    status, said = heldout(desk, "sweep", file, "-o", desk.folder / "alone")
    assert (status, "\n1     LOSS=0.25  0.25 " in said) == (0, True)
    assert "CAUTION for LOSS=0.25: harness's environment changed." in said
    assert "harness's environment changed" in (desk.folder / "alone/runs.csv").read_text()
    first, second = sorted((desk.folder / "alone").glob("*.zip"))
    assert "It set: LOSS=0.5" in " ".join(heldout(desk, "compare", first, second)[1].split())


def test_t_is_that_of_the_tables():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 999: 1.962}
    assert {n: round(ranking.t_quantile(n), 3) for n in table} == table


def test_equal_means_share_a_place_and_a_failed_run_forfeits_it():
    scores = {"lucky": [0.0, None], "a": [0.1, 0.2], "b": [0.15, 0.15], "c": [0.3, 0.3]}
    found = [(s.rank, s.variant) for s in ranking.rank(scores, "lower")]
    assert found == [(1, "a"), (1, "b"), (3, "c"), (None, "lucky")]
