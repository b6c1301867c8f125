"""The built-in harness: its part of a plan, what it sends, and what it makes of any reply."""

import base64
import datetime
import json
import threading
import tomllib

import pytest
import tomli_w

from builtin_rig import ONE, USUAL, ok, parquet, run, workbook
from builtin_rig import plan_settings as settings
from checkout import CHECKOUT
from heldout.config import config_files
from heldout.config.builtin_harness import Builtin
from heldout.config.planfile import PlanFile
from heldout.errors import InputError
from heldout_node.harness.settings import DatasetError
from rig import ANY_HOST, SERVE

FOLDERS = {"input": None, "label": None}
TWO = {"t.csv": "text,label\neasy,1\nhard,0\n"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lable": "x"}, "did you mean 'label'"),
        ({"label": None}, "name the table's columns"),
        ({"input": ["text", "Label "]}, "would reach the model"),
        ({"request": {"a": ["{text} {LABEL}"]}}, "would reach the model"),
        ({"request": "{text} {other}"}, "which is no input"),
        ({"request": {"{text}": "{text}"}}, "placeholder in a key"),
        ({"request": {"text": "input"}}, "never sends 'text'"),
        ({"request": '{"text": "{input}"}'}, "not JSON in quotes"),
        ({"request": ["{input}", datetime.date(2020, 1, 1)]}, "which JSON lacks"),
        ({"request": ["{input}", float("nan")]}, "which JSON lacks"),
        ({"request": "{input}" + "x" * 40000}, "cut them"),
        ({"input": ["a", "b"], "request": "Say {input}"}, "a list of columns"),
        ({"input": ["a", "A"]}, "names a column twice"),
        ({"columns": ["text", "class"]}, "`columns` lacks 'label'"),
        ({"files": "raw"}, "one file and nothing else"),
        ({"files": "text", "request": "{input:number}"}, "a file is not a number"),
        ({"request": None}, "`request` is missing"),
        ({"answer": None}, "`answer` is missing"),
        ({"answer": "choices[0].text"}, "between dots"),
        ({"encoding": "base64"}, "no such encoding"),
        ({"range": [5, 0]}, "the lowest answer"),
        ({"range": [0, 5]}, "for mae alone"),
        ({"route": "POST /c"}, "does not admit 'POST /c'"),
        ({"routes": ["GET /a"]}, "no POST route"),
    ],
)
def test_mistakes_in_the_plan(keys, message):
    with pytest.raises((InputError, ValueError), match=message):
        settings(**keys)


def test_metrics_gain_bounds_and_intervals():
    metrics = Builtin(**USUAL).metrics
    assert metrics({})["accuracy_low"] == {"min": 0, "max": 1}
    assert metrics({"mae": {"max": 9, "decimals": 2}}) == {
        name: {"min": 0, "max": 9, "decimals": 2} for name in ("mae", "mae_low", "mae_high")
    }
    for name, message in (("mae", "needs `max`"), ("f1", "no metric 'f1'")):
        with pytest.raises(ValueError, match=message):
            metrics({name: {}})


def test_inputs_are_sent_as_data():
    text = '"}, {n} {label} \\ \ud800'
    row = {"text": text, "n": "2.5", "tags": [1, None], "label": 1}
    request = {"say": "{{x}} {text}!", "n": ["{n}", "{n:number}"], "tags": "{tags:json}", "k": 3}
    *_, sent = run({"t.jsonl": json.dumps(row)}, input=["text", "n", "tags"], request=request)
    expected = {"say": f"{{x}} {text}!", "n": ["2.5", 2.5], "tags": [1, None], "k": 3}
    assert json.loads(sent[0]) == expected


@pytest.mark.parametrize(
    ("protocol", "path", "columns", "part", "reply"),
    [
        (
            "openai",
            "/v1/chat/completions",
            "a",
            '"model": "tiny", "messages": [{"role": "user", "content": "2"}]',
            '{"choices": [{"message": {"content": " 1"}}]}',
        ),
        ("openai", "/v1/completions", "ab", r'"a: 2\nb: 3.5"', '{"choices": [{"text": "1"}]}'),
        ("kserve", "/infer", "a", '"BYTES", "data": ["2"]', '{"outputs": [{"data": [1]}]}'),
        ("kserve", "/infer", "ab", '"FP64", "data": [2, 3.5]', '{"outputs": [{"data": [1]}]}'),
        ("mlflow", "/invocations", "a", '{"inputs": ["2"]}', '{"predictions": [1.0]}'),
        ("mlflow", "/invocations", "ab", '"data": [[2, 3.5]]', '{"predictions": [1]}'),
    ],
)
def test_protocols_have_a_usual_request_and_answer(protocol, path, columns, part, reply):
    keys = {"protocol": protocol, "routes": [f"POST {path}"], "request": None, "answer": None}
    table = {"t.csv": "a,b,label\n2,3.5,1"}
    scores, _, sent = run(table, lambda _: ok(reply.encode()), input=list(columns), **keys)
    assert scores["accuracy"] == 1
    assert part in sent[0].decode()


def test_files_are_sent_without_their_names():
    files = {"cat/a.png": "\udcff1", "dog/b.png": "é"}
    contents = {b"\xff1", "é".encode()}
    _, items, sent = run(files, files="raw", request=None, answers={"1": "dog"}, **FOLDERS)
    assert set(sent) == contents
    assert [(i["file"], i["correct"]) for i in items] == [("cat/a.png", False), ("dog/b.png", True)]
    *_, sent = run(files, files="base64", **FOLDERS)
    assert {base64.b64decode(json.loads(body)) for body in sent} == contents
    *_, sent = run(files | {"t.csv": "text,label\ndog/b.png,1"}, files="text")
    assert list(map(json.loads, sent)) == ["é"]


def test_the_order_of_calls_is_repeatable_and_rests_on_every_label():
    def order(zeros):
        rows = "".join(f"{at},{int(at >= zeros)}\n" for at in range(40))
        _, items, sent = run({"t.csv": "text,label\n" + rows})
        assert [item["line"] for item in items] == list(range(2, 42))
        return [int(json.loads(body)) for body in sent]

    first = order(20)
    assert sorted(first) == list(range(40))
    assert 5 <= sum(at < 20 for at in first[:20]) <= 15
    assert first == order(20) != order(21)


def test_the_order_of_files_rests_on_their_contents():
    def order(last):
        files = {f"{at % 2}/{at}": str(at) for at in range(20)} | {"0/last": last}
        *_, sent = run(files, files="raw", request=None, **FOLDERS)
        return [body for body in sent if body.isdigit()]

    assert order("a") == order("a") != order("b")


def test_calls_overlap():
    both = threading.Barrier(2, timeout=30)
    _, items, _ = run(TWO, lambda _: ok(b"%d" % both.wait()), answer="", concurrency=2)
    assert {item["answer"] for item in items} == {"0", "1"}


HOSTILE = {
    "error": ok(b'{"label": 0}', b"500 No"),
    "redirect": ok(b'{"label": 0}', b"307 Moved\r\nLocation: /b"),
    "not HTTP": b"hello\r\n",
    "closed": b"",
    "cut short": b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"label": 0}cut',
    "bad chunk": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\ncut",
    "many headers": ok(b'{"label": 0}', b"200 OK" + b"\r\nA: b" * 200),
    "huge": ok(b'{"label": 0}' + b" " * (4 << 20)),
    "long": ok(b'{"label": "0%s"}' % (b"x" * 100_000)),
    "deep": ok(b"[" * 500_000),
    "NaN": ok(b'{"label": NaN}'),
    "overflow": ok(b'{"label": 1e999}'),
    "exponent": ok(b'{"label": 1e99999999999999999999}'),
    "digits": ok(b'{"label": %s}' % (b"9" * 10_000)),
    "all labels": ok(b'{"label": [0, 1]}'),
    "null": ok(b'{"label": null}'),
    "false": ok(b'{"label": false}'),
    "empty": ok(b'{"label": ""}'),
    "wrong type": ok(b'"label"'),
    "not UTF-8": ok(b'{"label": "\xff"}'),
    "surrogate": ok(b'{"label": "\\ud800"}'),
}


@pytest.mark.parametrize("kind", HOSTILE)
@pytest.mark.parametrize(
    "keys",
    [{"metrics": ["accuracy", "macro_f1", "exact_match"]}, {"metrics": ["mae"], "range": [0, 1]}],
    ids=["labels", "numbers"],
)
def test_any_reply_scores_as_a_wrong_answer_and_spoils_no_other_call(kind, keys):
    table = {"t.csv": "text,label\n" + "easy,1\nhard,0\n" * 3}
    scores, items, sent = run(table, lambda b: HOSTILE[kind] if b"hard" in b else ONE, **keys)
    assert scores == run(table, **keys)[0]
    assert len(sent) == 6
    assert len(json.dumps(items)) < 2500


@pytest.mark.parametrize(
    ("keys", "message"), [({"unanswered": "fail"}, '"fail"'), ({"metrics": ["mae"]}, "no worst")]
)
def test_one_unanswered_item_can_fail_the_run(keys, message):
    with pytest.raises(DatasetError, match=message):
        run(TWO, lambda body: HOSTILE["error"] if b"hard" in body else ONE, **keys)


def test_with_no_answer_at_all_the_log_says_why(capsys):
    with pytest.raises(DatasetError, match="no item was answered"):
        run(TWO, lambda _: ok(b'{"class": 1}'))
    log = capsys.readouterr().err
    assert "2 unanswered: the reply has no 'label'" in log
    assert '{"class": 1}' in log


def test_the_log_ends_with_a_warning_if_no_answer_was_a_label(capsys):
    run(TWO, lambda _: ok(b'{"label": "yes"}'))
    assert capsys.readouterr().err.splitlines()[-1].startswith("Warning: no answer was a label")
    run(TWO)
    assert "Warning" not in capsys.readouterr().err


MODEL = """
import json
def reply(body):
    assert json.loads(body)["note"] == "$HOME `id` 'é'\\n\\\\"
    return json.dumps([{"label": "UP" if b"film" in body or b"twice" in body else "DOWN"}]).encode()
"""


def plan_for(desk, **keys):
    sealed = desk.folder / "reviews.sealed"
    sample = CHECKOUT / "tests" / "samples" / "tables" / "reviews.csv"
    assert desk.heldout("seal", sample, "-o", sealed, *ANY_HOST).returncode == 0
    builtin = USUAL | {
        "request": {"text": "{input}", "note": "$HOME `id` 'é'\n\\"},
        "answer": "0.label",
        "answers": {"UP": "good", "DOWN": "bad"},
        "concurrency": 2,
    }
    plan = {
        "name": "reviews",
        "dataset": {"sealed": str(sealed)},
        "model": {"image": str(desk.image(MODEL + SERVE)), "routes": ["POST /predict"]},
        "harness": {"builtin": builtin | keys},
        "metrics": {"accuracy": {}, "macro_f1": {}},
    }
    (desk.folder / "plan.toml").write_text(tomli_w.dumps(plan), "utf-8")
    return desk.folder / "plan.toml"


def test_a_whole_run(anywhere):
    ran = anywhere.run(plan_for(anywhere))
    assert ran.status == 0, ran.stderr
    assert anywhere.verify(ran.bundle)[0] == 0
    scores = ran.result["metrics"]
    assert (scores["accuracy"], scores["macro_f1"], scores["accuracy_low"]) == (0.8, 0.8, 0.3755)
    lines = next(anywhere.open(ran.bundle).rglob("items.jsonl")).read_text().splitlines()
    assert [json.loads(line)["correct"] for line in lines] == [True, True, True, True, False]


CHAT = """
import json, time
def reply(body):
    asked = json.loads(body)["messages"][-1]["content"]
    if "slow" in asked and not globals().setdefault("first", asked) == asked:
        time.sleep(600)
    text = "<think>Or 7?</think>It is " + asked.split()[-1]
    return json.dumps({"choices": [{"message": {"content": text}}]}).encode()
"""
JUDGE = """
import json, re
def reply(body):
    rubric, case = (message["content"] for message in json.loads(body)["messages"])
    case, code = json.loads(case), re.search("GRADE (.+):", rubric)[1]
    grade = "PASS" if case["answer"] == "It is " + case["reference"] else "FAIL"
    text = "Who knows?" if "7" in case["answer"] else f"GRADE {code}: {grade}"
    return json.dumps({"choices": [{"message": {"content": text}}]}).encode()
"""


def chat_plan(desk, data, builtin, **tables):
    sealed, routes = desk.folder / "sums.sealed", ["POST /v1/chat/completions"]
    assert desk.heldout("seal", data, "-o", sealed, *ANY_HOST).returncode == 0
    request = {"messages": [{"role": "user", "content": "{input}"}]}
    plan = {
        "name": "sums",
        "dataset": {"sealed": str(sealed)},
        "model": {"image": str(desk.image(CHAT + SERVE)), "routes": routes},
        "harness": {
            "builtin": USUAL | {"request": request, "answer": "choices.0.message.content"} | builtin
        },
    }
    (desk.folder / "plan.toml").write_text(tomli_w.dumps(plan | tables), "utf-8")
    return desk.folder / "plan.toml"


def test_parquet_and_a_workbook_are_judged_by_group_and_the_harness_stays_ours(anywhere):
    data = anywhere.folder / "sums"
    data.mkdir()
    (data / "a.parquet").write_bytes(parquet({"text": ["say 1", "say 2"], "label": [1, 2]}))
    (data / "b.xlsx").write_bytes(workbook([["text", "label"], ["say 3", 3], ["say 7", 7]]))
    judge = {"image": str(anywhere.image(JUDGE + SERVE)), "routes": ["POST /v1/chat/completions"]}
    keys = {"file": "*", "group": "{file}", "groups": ["a", "b"]}
    keys["judge"] = {"service": "my-judge", "rubric": "Is it the reference?"}
    ran = anywhere.run(chat_plan(anywhere, data, keys, services={"my-judge": judge}))
    assert ran.status == 0, ran.stderr
    scores = ran.result["metrics"]
    assert [scores[f"accuracy{group}"] for group in ("", "/a", "/b")] == [0.75, 1, 0.5]
    assert ran.result["warnings"][0].startswith("1 of 4 items were not graded")
    done = anywhere.heldout("verify", ran.bundle, "--trust", anywhere.trust, "--harness", "builtin")
    assert done.returncode == 0, done.stdout


def test_a_plan_of_version_1_reads_parquet_too_and_can_be_replayed(simulated):
    data, site = simulated.folder / "sums.parquet", simulated.home / "site.toml"
    data.write_bytes(parquet({"text": ["say 1", "say 2"], "label": [1, 3]}))
    lines = [line for line in site.read_text().splitlines() if "plan_versions" not in line]
    site.write_text("\n".join(["plan_versions = [1]", *lines, ""]))
    ran = simulated.run(chat_plan(simulated, data, {"extract": "number"}))
    assert ran.status == 0, ran.stderr
    assert (ran.result["metrics"]["accuracy"], simulated.verify(ran.bundle)[1]["version"]) == (
        0.5,
        1,
    )
    done = simulated.heldout("replay", ran.bundle)
    assert done.returncode == 0, done.stderr


def test_shards_give_the_whole_score_of_each_group_and_their_warnings(simulated):
    data = simulated.folder / "sums.csv"
    rows = "say 1,a,1\nsay 2,a,3\nsay 4,b,4\nsay 5,a,5\nsay no,a,6\nsay never,a,7\n"
    data.write_text("text,kind,label\n" + rows)
    keys = {"extract": "number", "group": "kind", "groups": ["a", "b"]}
    plan, folder = chat_plan(simulated, data, keys), simulated.folder / "shards"
    command = ("run", plan, "--shards", "2", "--bundle", folder)
    done = simulated.heldout(*command, "--json")
    assert done.returncode == 0, done.stderr
    scores = json.loads(done.stdout)["metrics"]
    assert [scores[f"accuracy{group}"] for group in ("", "/a", "/b")] == [0.5, 0.4, 1]
    [warning] = json.loads(done.stdout)["warnings"]
    assert warning.startswith("in each of shards 1, 2: 1 of 3 items were unanswered")
    for shown in (done.stderr, simulated.heldout(*command).stdout):
        assert f"WARNING from the harness: {warning}" in " ".join(shown.split())
    for mistake in (("open", folder, "-o", "x"), ("compare", folder, folder, "--paired")):
        refused = simulated.heldout(*mistake)
        assert refused.returncode == 2 and "shard-N.zip" in refused.stderr


def test_a_run_that_times_out_keeps_its_answers_and_a_log(simulated):
    data = simulated.folder / "slow.csv"
    data.write_text("text,label\nslow 1,1\nslow 2,2\n")
    path = chat_plan(simulated, data, {"extract": "number"})
    plan = path.read_text()
    for seconds in (3, 12, 48, 192):  # A busy machine may need longer for the first answer.
        path.write_text(f"{plan}\n[limits]\nseconds = {seconds}\n")
        ran = simulated.run(path)
        assert ran.result["reason"] == "harness-timeout"
        opened = simulated.open(ran.bundle)
        if any("asked about" in log.read_text() for log in opened.glob("logs/harness.log")):
            break
    [line] = map(json.loads, (opened / "out/items.jsonl").read_text().splitlines())
    assert line["input"] == f"slow {line['answer']}"
    assert "asked about 1 of 2" in (opened / "logs/harness.log").read_text()


def test_a_bad_table_is_refused_before_anything_is_queued(simulated):
    done = simulated.heldout("run", plan_for(simulated, label="class"), "--bundle", "bundle.zip")
    assert done.returncode != 0
    assert "no column 'class'" in " ".join(done.stderr.split())
    assert not (simulated.folder / "bundle.zip").exists()


def test_the_manual_has_every_key_and_its_examples_are_valid():
    page = (CHECKOUT / "docs/reference/builtin-harness.md").read_text("utf-8")
    assert [key for key in Builtin.model_fields if f"| `{key}` |" not in page] == []
    examples = [block.partition("```")[0] for block in page.split("```toml")[1:]]
    assert examples
    for example in map(tomllib.loads, examples):
        model = {"image": "model.sif", "protocol": "openai", "routes": ["POST /predict"]}
        plan = {"name": "x", "dataset": {"sealed": "x"}, "model": model} | example
        assert config_files.validate(PlanFile, plan, "the plan").builtin_settings()["metrics"]
