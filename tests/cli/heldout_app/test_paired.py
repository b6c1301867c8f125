"""`compare --paired`, a sweep's ties, and what `run` tells from the sealed results."""

import json
import re
from dataclasses import replace

import pytest
import tomli_w
from click import UsageError
from click.testing import CliRunner
from scipy import stats

from heldout.errors import EvidenceError, InputError
from heldout.verdict.result import OfferUse
from heldout_app.evaluator import sealed_files, sealed_notes
from heldout_app.evaluator.paired import items, runs
from heldout_app.home import home
from heldout_cli import api
from heldout_cli.main import cli
from heldout_cli.output import text
from rig import ANY_HOST, CLIENT, Desk

# It is right about the first RIGHT items. Of the others, the last gets status 400.
MODEL = """
import http.server, json, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        n = int(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n"])
        right = n < int(os.environ["RIGHT"])
        self.send_response(400 if n == 19 and not right else 200)
        self.end_headers()
        self.wfile.write(b"%d" % ((n + (not right)) % 3))
http.server.HTTPServer(("127.0.0.1", int(os.environ["HELDOUT_PORT"])), Handler).serve_forever()
"""
NOISY = """
summary = {"warnings": ["no answer\\x1b[2J was a label"]}
pathlib.Path("/out/summary.json").write_text(json.dumps(summary))
score(0.5)
"""


def heldout(desk, *arguments):
    done = CliRunner().invoke(
        cli,
        list(map(str, arguments)),
        env={"HELDOUT_HOME": str(desk.home)},
        standalone_mode=False,
        catch_exceptions=False,
    )
    return done.return_value, done.stdout


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("paired"))
    data, desk.sealed = desk.folder / "data.csv", desk.folder / "data.sealed"
    data.write_text("n,label\n" + "".join(f"{n},{n % 3}\n" for n in range(20)))
    heldout(desk, "seal", data, "-o", desk.sealed, *ANY_HOST)
    builtin = {"input": "n", "label": "label", "request": {"n": "{input}"}, "answer": ""}
    plan = {
        "name": "skill",
        "dataset": {"sealed": "data.sealed"},
        "model": {"image": desk.image(MODEL).name, "routes": ["POST /predict"]},
        "harness": {"builtin": builtin | {"range": [0, 2]}},
        "metrics": {"accuracy": {}, "exact_match": {}, "macro_f1": {}, "mae": {"max": 2}},
    }
    (desk.folder / "plan.toml").write_text(tomli_w.dumps(plan))
    sweep = {"plan": "plan.toml", "metric": "accuracy", "better": "higher"}
    desk.sweep = ("sweep", desk.folder / "sweep.toml", "-o", desk.folder / "out")
    skills = {"parameters": {"model": {"RIGHT": [10, 12, 20]}}}
    desk.sweep[1].write_text(tomli_w.dumps(sweep | skills))
    desk.swept = json.loads(heldout(desk, *desk.sweep, "--json")[1])
    desk.ten, desk.twelve, desk.all = (desk.folder / f"out/{n}.zip" for n in (1, 2, 3))
    return desk


@pytest.fixture(scope="module")
def opened(desk):
    return runs.opened(desk.ten, desk.all, {"own": home.Home(desk.home).trust})


def test_accuracy_gets_mcnemars_exact_p_as_b_minus_a(desk):
    status, said = heldout(desk, "compare", desk.ten, desk.all, "--paired", "--json")
    found = json.loads(said)
    assert (status, found["metric"], found["difference"]) == (0, "accuracy", 0.5)
    assert found["p"] == pytest.approx(2 / 2**10) and 0 < found["low"] < 0.5 < found["high"] < 1
    back = api.compare_paired(desk.all, desk.ten, home=desk.home)
    assert (back.difference, back.low, back.p) == pytest.approx((-0.5, -found["high"], found["p"]))
    assert "B's accuracy is higher" in heldout(desk, "compare", desk.ten, desk.all, "--paired")[1]
    status, said = heldout(desk, "compare", desk.ten, desk.twelve, "--paired")
    assert (status, "do not show a difference" in said) == (0, True)
    assert re.search(r"B minus A: 0\.1 \(95%: -0\.\d+ to 0\.\d+\), p = 0\.5\n", said)


@pytest.mark.parametrize("metric", ["exact_match", "macro_f1", "mae"])
def test_every_other_built_in_metric(desk, opened, metric):
    found = api.compare_paired(desk.ten, desk.all, metric=metric, home=desk.home)
    first, second = (run.verdict.metrics[metric] for run in opened)
    assert found.difference == pytest.approx(second - first, abs=1e-4)
    assert found.low < found.difference < found.high and found.p < 0.01
    if metric == "mae":
        errors = [0] * 10 + [2 if n % 3 == 2 else 1 for n in range(10, 20)]
        assert found.p == pytest.approx(stats.ttest_rel([0] * 20, errors).pvalue)


def test_two_models_do_not_read_like_a_failed_replay(desk):
    status, said = heldout(desk, "compare", desk.ten, desk.all)
    assert (status, "are of different models" in said, "--paired" in said) == (3, True, True)
    assert "  accuracy: 0.5 (95%: 0.3 to 0.7) and 1 (95%: 0.84 to 1)\n" in said
    assert not re.search("DO NOT|outside|Reproduced|_low:", said)


def test_a_sweep_uses_the_runs_intervals_and_ties_what_the_items_cannot_tell_apart(desk):
    found = desk.swept["ranking"]
    assert [(s["rank"], s["mean"], s["against"]) for s in found] == [
        (1, 1, None),
        (2, 0.6, "RIGHT=20"),
        (2, 0.5, "RIGHT=12"),
    ]
    assert (found[2]["low"], found[2]["high"]) == (0.2993, 0.7007)
    assert found[2]["paired"]["p"] == pytest.approx(0.5)
    said = heldout(desk, *desk.sweep)[1]
    assert "2     RIGHT=10  0.5 (95%: 0.3 to 0.7) " in said
    assert "RIGHT=10, seed 0: of the calls, 1 got an error status (400)" in said


def test_the_interval_is_shown_wherever_the_score_is(desk, tmp_path):
    trust, page = ("--trust", desk.trust), tmp_path / "page.html"
    heldout(desk, "report", desk.ten, *trust, "-o", page)
    commands = [("verify", desk.ten, *trust), ("list",), ("status", 1)]
    for said in [page.read_text(), *(heldout(desk, *command)[1] for command in commands)]:
        assert "0.5 (95%: 0.3 to 0.7)" in said and "accuracy_low =" not in said


def test_a_run_leads_with_its_intervals_and_keeps_the_lines_that_scripts_parse():
    ends = {"": 0.875, "_high": 0.9776, "_low": 0.5291}
    signed = {name + end: value for name in ("a/x", "a") for end, value in ends.items()}
    assert text.run_scores("Run 1", signed) == [
        "Run 1, with a 0.875 (95%: 0.53 to 0.98)",
        *("  a = 0.875", "  a_low = 0.5291", "  a_high = 0.9776"),
        "  a/x = 0.875 (95%: 0.53 to 0.98)",
    ]


def test_an_error_status_is_not_called_answered(desk, tmp_path):
    said = heldout(desk, "fetch", 1, "--bundle", tmp_path / "a.zip")[1]
    assert "with accuracy 0.5 (95%: 0.3 to 0.7), " in said and "\n  accuracy = 0.5\n" in said
    assert "calls: 20 sent, 19 answered, 1 got an error status (400)\n" in said
    said = heldout(desk, "verify", desk.ten, "--trust", desk.trust)[1]
    assert "calls: 20 sent, 20 got a reply (of any status)\n" in said


def test_a_harness_warns_without_escapes_and_without_items_gets_no_paired_test(desk, tmp_path):
    plan, bundle = desk.plan(harness_program=CLIENT + NOISY, sealed=desk.sealed), tmp_path / "a.zip"
    said = heldout(desk, "run", plan, "--bundle", bundle)[1]
    assert "= 0.5\n  WARNING from the harness: no answer [2J was a label\n" in said
    with pytest.raises(InputError, match=r"wrote no /out/items\.jsonl"):
        heldout(desk, "compare", desk.ten, bundle, "--paired")


@pytest.mark.parametrize(
    "summary", [b"", b"[]", b'{"warnings": "a"}', b'{"warnings": [1]}', b"\xff"]
)
def test_any_other_summary_is_passed_over(summary):
    assert sealed_notes.warnings_in(summary) == []


def test_a_mistaken_paired_test_is_refused(desk, opened, tmp_path):
    both = (desk.ten, desk.all, "--paired")
    with pytest.raises(UsageError, match="takes two bundles"):
        heldout(desk, "compare", *both, "--ranking")
    with pytest.raises(InputError, match="name one of accuracy, exact_match, macro_f1, mae"):
        heldout(desk, "compare", *both, "--metric", "accuracy_low")
    with pytest.raises(InputError, match="Use the home of the evaluator"):
        runs.compare(home.Home(api.init(tmp_path / "other")), opened, None)
    own, run = home.Home(desk.home), opened[0]
    with pytest.raises(EvidenceError, match="not the results that were verified"):
        list(sealed_files.each(own.results_identity, desk.all, run.results))
    offer = dict.fromkeys(OfferUse.__dataclass_fields__) | {"results": "metrics"}
    offered = replace(run, verdict=replace(run.verdict, offer=OfferUse(**offer)))
    with pytest.raises(InputError, match="only metrics leave the node"):
        items.read(own, offered, "accuracy")


def parsed(run, lines):
    """As if another harness had written these lines, and had signed an accuracy of 0.5."""
    parts = [part.model_copy(update={"env": {}}) for part in run.plan.containers]
    run = replace(run, plan=run.plan.model_copy(update={"containers": parts}))
    data = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    return items.parse(run, "accuracy", data.encode())


HALF = [{"task": "t", "id": n, "label": "x", "correct": n < 2} for n in range(4)]


@pytest.mark.parametrize(
    "lines",
    [
        HALF[::-1],
        [line | {"score": float(line["correct"])} for line in HALF] + [""],
        [line | {"correct": None, "metrics": {"accuracy": line["correct"]}} for line in HALF]
        + [{"task": "other", "id": 0, "metrics": {"f1": 1}}],
    ],
)
def test_another_harness_is_paired_by_task_and_id(opened, lines):
    found = runs.difference([parsed(opened[0], HALF)], [parsed(opened[0], lines)])
    assert (found.difference, found.p) == (0, 1)
    assert (found.low, found.high) == pytest.approx((-0.4899, 0.4899), abs=1e-4)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], "has no item for accuracy"),
        (HALF[1:3], "same items: they have 4 and 2"),
        (HALF + HALF, "same items: they have 4 and 8"),
        ([line | {"task": "u"} for line in HALF], "8 are in only one"),
        ([HALF[0] | {"label": "y"}, *HALF[1:]], "1 of them have another label"),
        (HALF[:3], r"give 0\.666667, but its signed accuracy is 0\.5"),
        ([*HALF, "[1]"], "line 5 .* not a JSON object"),
        ([*HALF, '{"id": '], "line 5 .* not a JSON object"),
        ([*HALF, {"id": 9, "correct": "yes"}], "no result for accuracy"),
        ([*HALF, '{"score": NaN}'], "no result for accuracy"),
    ],
)
def test_items_that_cannot_be_paired_are_refused(opened, lines, words):
    with pytest.raises(InputError, match=words):
        runs.difference([parsed(opened[0], HALF)], [parsed(opened[0], lines)])


def test_several_seeds_count_an_item_once(opened):
    first, second = parsed(opened[0], HALF), parsed(opened[0], HALF)
    second.scores.update(dict.fromkeys(second.scores, 1.0))
    assert runs.difference([first] * 5, [second] * 5) == runs.difference([first], [second])
    with pytest.raises(InputError, match="two items or more"):
        runs.difference(*[[parsed(opened[0], [{"score": 0.5}])]] * 2)
