"""The lm-eval and Inspect adapters on logs of real runs.

samples/tools holds what the tools wrote for examples/llm in the lab: with SmolLM2, and with a
server that spoiled one answer. Inspect's logs are cut down to their results and samples' scores.
"""

import json
import shutil
from types import SimpleNamespace

import pytest

import stock_tools
from checkout import CHECKOUT
from heldout import item_tree

SAMPLES = CHECKOUT / "tests" / "samples" / "tools"
lm_eval, inspect = (stock_tools.modules(name, "adapter").adapter for name in ("lm-eval", "inspect"))


def copy(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name)


def change(logs, pattern, path, value):
    [file] = logs.rglob(pattern)
    document = inner = json.loads(file.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        inner = inner[key]
    inner[last] = value
    file.write_text(json.dumps(document))


def written(adapter, logs, out, *names, **env):
    env["HELDOUT_METRICS"] = json.dumps(names)
    adapter.write(out, adapter.scores(logs, env), adapter.spellings, env)
    return json.loads((out / "metrics.json").read_bytes())


@pytest.mark.parametrize(
    "spelling",
    ["exact_match", "quiz/exact_match", "exact_match,last-word", "quiz/exact_match,last-word"],
)
def test_lm_eval_gives_exactly_the_declared_metrics(tmp_path, spelling):
    given = (lm_eval, SAMPLES / "lm-eval", tmp_path)
    assert written(*given, spelling) == {spelling: 5 / 12}
    assert written(*given, "mine", METRIC_mine=spelling) == {"mine": 5 / 12}
    items = stock_tools.items(tmp_path)
    assert sum(item["metrics"]["mine"] for item in items) == 5
    assert items[0] == {
        "item": 1,
        "task": "quiz",
        "id": 0,
        "input": [{"role": "user", "content": "What is the capital of France?"}],
        "label": "Paris",
        "answer": "The capital of France is Paris.",
        "metrics": {"mine": 1},
    }


@pytest.mark.parametrize("spelling", ["accuracy", "includes/accuracy", "quiz/includes/accuracy"])
def test_inspect_gives_exactly_the_declared_metrics(tmp_path, spelling):
    given = (inspect, SAMPLES / "inspect", tmp_path)
    assert written(*given, spelling) == {spelling: 6 / 12}
    assert written(*given, "mine", METRIC_mine=spelling) == {"mine": 6 / 12}


@pytest.mark.parametrize(
    ("adapter", "keys"),
    [(lm_eval, ["a/acc,none", "b/acc,none"]), (inspect, ["a/match/acc", "b/match/acc"])],
)
@pytest.mark.parametrize(("name", "fits"), [("acc", 2), ("cc", 0)])
def test_a_metric_must_fit_one_result(tmp_path, adapter, keys, name, fits):
    scored = SimpleNamespace(results=dict.fromkeys(keys))
    with pytest.raises(adapter.Failed, match=f"fits {fits} results.*{keys[0]}  {keys[1]}"):
        adapter.write(tmp_path, scored, adapter.spellings, {"HELDOUT_METRICS": f'["{name}"]'})


@pytest.mark.parametrize(
    ("adapter", "sample", "cause"),
    [
        (inspect, "inspect-500", "ended with status error"),
        (inspect, "inspect-500-tolerated", "1 samples failed"),
        (lm_eval, "lm-eval-garbled", "Could not parse generations"),
    ],
)
def test_one_spoiled_answer_fails_a_run_that_the_tool_ended_with_0(adapter, sample, cause):
    with pytest.raises(adapter.Failed, match=cause):
        adapter.scores(SAMPLES / sample, {})


@pytest.mark.parametrize(
    ("pattern", "path", "value", "cause"),
    [
        ("tasks.json", "tasks.quiz.size", 13, "12 of 13"),
        ("results_*.json", "n-samples", {}, "ran no task"),
    ],
)
def test_lm_eval_must_score_every_sample(tmp_path, pattern, path, value, cause):
    logs = copy("lm-eval", tmp_path)
    change(logs, pattern, path, value)
    with pytest.raises(lm_eval.Failed, match=cause):
        lm_eval.scores(logs, {})


def test_few_shot_examples_are_no_part_of_what_a_disclosure_shows(tmp_path):
    logs = copy("lm-eval", tmp_path)
    change(logs, "results_*.json", "configs.quiz.num_fewshot", 1)
    [samples] = logs.rglob("samples_*.jsonl")
    first, *rest = map(json.loads, samples.read_text().splitlines())
    first["arguments"]["gen_args_0"]["arg_0"] = prompt = "Another item? Its label.\n\nFrance?"
    samples.write_text("".join(json.dumps(sample) + "\n" for sample in (first, *rest)))
    written(lm_eval, logs, tmp_path, "exact_match")
    assert stock_tools.items(tmp_path)[0]["prompt"] == prompt
    lines = (tmp_path / "items.jsonl").read_bytes().splitlines()
    shown = str(next(item_tree.results(lines, ["exact_match"], ["exact_match"])))
    assert "What is the capital of France?" in shown and "Another item" not in shown


def test_lm_eval_must_score_every_sample_on_every_metric(tmp_path):
    logs = copy("lm-eval", tmp_path)
    [samples] = logs.rglob("samples_*.jsonl")
    samples.write_text(
        samples.read_text().replace('"metrics": [', '"rare": 1, "metrics": ["rare", ', 5)
    )
    with pytest.raises(lm_eval.Failed, match="5 of 12"):
        lm_eval.scores(logs, {})


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("results.completed_samples", 11, "11 of 12 samples finished"),
        ("eval.config.epochs", 2, "12 of 24 samples finished"),
        ("results.scores.0.scored_samples", 11, "scored 11 of 12"),
        ("results.scores.0.unscored_samples", 1, "includes scored"),
        ("results.scores", [], "has no score"),
    ],
)
def test_inspect_must_score_every_sample(tmp_path, path, value, cause):
    logs = copy("inspect", tmp_path)
    change(logs, "*_quiz_*.json", path, value)
    with pytest.raises(inspect.Failed, match=cause):
        inspect.scores(logs, {})


@pytest.mark.parametrize(
    ("adapter", "name", "pattern", "copies", "cause"),
    [
        (lm_eval, "lm-eval", "results_*.json", 0, "0 result files"),
        (lm_eval, "lm-eval", "results_*.json", 2, "2 result files"),
        (lm_eval, "lm-eval", "samples_*.jsonl", 0, "0 of 12"),
        (inspect, "inspect", "*_quiz_*.json", 0, "scored no task"),
        (inspect, "inspect", "*_quiz_*.json", 2, "has a second log"),
    ],
)
def test_a_missing_or_second_result_fails(tmp_path, adapter, name, pattern, copies, cause):
    logs = copy(name, tmp_path)
    [file] = logs.rglob(pattern)
    for number in range(copies):
        shutil.copy(file, file.with_stem(f"{file.stem}{number}"))
    file.unlink()
    with pytest.raises(adapter.Failed, match=cause):
        adapter.scores(logs, {})


@pytest.mark.parametrize("adapter", [lm_eval, inspect])
def test_a_missing_model_name_is_explained(tmp_path, monkeypatch, adapter):
    monkeypatch.setenv("HELDOUT_MODEL_URL", "unused")
    monkeypatch.delenv("MODEL_NAME", raising=False)
    with pytest.raises(adapter.Failed, match="MODEL_NAME is not set"):
        adapter.run_tool([], tmp_path / "logs")


@pytest.mark.parametrize(
    "sample",
    [
        {"store": {"heldout:sandbox": "A file of the task did not fit."}},
        {"model_usage": {"m": {}}},
    ],
    ids=["before the model answered", "with no trouble in the sandbox"],
)
def test_an_error_that_the_models_code_did_not_cause_fails_the_run(tmp_path, sample):
    logs = copy("inspect", tmp_path)
    failed = {"id": 1, "epoch": 1, "error": {"message": "broken"}, **sample}
    change(logs, "*_quiz_*.json", "samples.0", failed)
    with pytest.raises(inspect.Failed, match="1 samples failed, the first with the id 1: broken"):
        inspect.scores(logs, {})


def test_a_model_that_grades_itself_is_warned_of_or_refused(tmp_path):
    logs = copy("inspect", tmp_path)
    change(logs, "*_quiz_*.json", "samples.0.scores.includes.metadata", {"grading": ["..."]})
    [warning] = inspect.scores(logs, {}).warnings
    assert "graded its own answers" in warning
    with pytest.raises(inspect.Failed, match="graded its own answers"):
        inspect.scores(logs, {}, judged=True)
    change(logs, "*_quiz_*.json", "samples.0.events", [{"model": "openai-api/service-judge/m"}])
    assert not inspect.scores(logs, {}, judged=True).warnings


@pytest.mark.parametrize(
    ("names", "grader"),
    [(["A_B"], "a_b"), (["A", "JUDGE"], "judge"), (["GRADER", "JUDGE"], "grader"), ("AB", None)],
)
def test_services_fill_inspects_model_roles(names, grader):
    env = {f"HELDOUT_SERVICE_{name}_URL": "unused" for name in names}
    env |= {f"MODEL_NAME_{name}": "/inputs/w" for name in names}
    options = (option.split("=", 1) for option in inspect.roles(env)[1::2])
    models = {role: json.loads(settings)["model"] for role, settings in options}
    assert models.keys() >= {name.lower() for name in names}
    assert models.get("grader") == (grader and f"openai-api/service-{grader}//inputs/w")
