"""The lm-eval and Inspect adapters on logs of real runs, and images with Python packages.

samples/tools holds what the tools wrote for examples/llm in the lab: with SmolLM2, and with a
server that spoiled one answer. Inspect's logs are cut down to their results and samples' scores.
"""

import json
import os
import runpy
import shutil
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from checkout import CHECKOUT
from heldout import shipped
from heldout.errors import InputError
from heldout_images import images, tools

SAMPLES = CHECKOUT / "tests" / "samples" / "tools"
lm_eval, inspect = (
    SimpleNamespace(**runpy.run_path(shipped.CONTAINERS / name / "adapter.py"))
    for name in ("lm-eval", "inspect")
)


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


@pytest.mark.parametrize(
    "spelling",
    ["exact_match", "quiz/exact_match", "exact_match,last-word", "quiz/exact_match,last-word"],
)
def test_lm_eval_gives_exactly_the_declared_metrics(spelling):
    found = lm_eval.scores(SAMPLES / "lm-eval")
    assert lm_eval.declared([spelling], found, {}) == {spelling: 5 / 12}
    assert lm_eval.declared(["mine"], found, {"METRIC_mine": spelling}) == {"mine": 5 / 12}


@pytest.mark.parametrize("spelling", ["accuracy", "includes/accuracy", "quiz/includes/accuracy"])
def test_inspect_gives_exactly_the_declared_metrics(spelling):
    found = inspect.scores(SAMPLES / "inspect")
    assert inspect.declared([spelling], found, {}) == {spelling: 6 / 12}
    assert inspect.declared(["mine"], found, {"METRIC_mine": spelling}) == {"mine": 6 / 12}


@pytest.mark.parametrize(
    ("adapter", "keys"),
    [(lm_eval, ["a/acc,none", "b/acc,none"]), (inspect, ["a/match/acc", "b/match/acc"])],
)
@pytest.mark.parametrize(("name", "fits"), [("acc", 2), ("cc", 0)])
def test_a_metric_must_fit_one_result(adapter, keys, name, fits):
    with pytest.raises(adapter.Failed, match=f"fits {fits} results.*{keys[0]}  {keys[1]}"):
        adapter.declared([name], dict.fromkeys(keys, 0.5), {})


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
        adapter.scores(SAMPLES / sample)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("n-samples.quiz.effective", 11, "11 of 12"),
        ("n-samples.quiz.original", 13, "12 of 13"),
        ("n-samples", {}, "ran no task"),
    ],
)
def test_lm_eval_must_score_every_sample(tmp_path, path, value, cause):
    logs = copy("lm-eval", tmp_path)
    change(logs, "results_*.json", path, value)
    with pytest.raises(lm_eval.Failed, match=cause):
        lm_eval.scores(logs)


def test_lm_eval_must_score_every_sample_on_every_metric(tmp_path):
    logs = copy("lm-eval", tmp_path)
    [samples] = logs.rglob("samples_*.jsonl")
    samples.write_text(samples.read_text().replace('"metrics": [', '"metrics": ["rare", ', 5))
    with pytest.raises(lm_eval.Failed, match="5 of 12"):
        lm_eval.scores(logs)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("results.completed_samples", 11, "11 of 12 samples finished"),
        ("eval.dataset.samples", 13, "12 of 13 samples finished"),
        ("eval.config.epochs", 2, "12 of 24 samples finished"),
        ("results.scores.0.scored_samples", 11, "scored 11 of 12"),
        ("results.scores.0.unscored_samples", 1, "includes scored"),
        ("results.scores", [], "scored no task"),
    ],
)
def test_inspect_must_score_every_sample(tmp_path, path, value, cause):
    logs = copy("inspect", tmp_path)
    change(logs, "*_quiz_*.json", path, value)
    with pytest.raises(inspect.Failed, match=cause):
        inspect.scores(logs)


@pytest.mark.parametrize(
    ("adapter", "name", "pattern", "copies", "cause"),
    [
        (lm_eval, "lm-eval", "results_*.json", 0, "0 result files"),
        (lm_eval, "lm-eval", "results_*.json", 2, "2 result files"),
        (lm_eval, "lm-eval", "samples_*.jsonl", 0, "0 of 12"),
        (inspect, "inspect", "*_quiz_*.json", 0, "scored no task"),
        (inspect, "inspect", "*_quiz_*.json", 2, "two results have one name"),
    ],
)
def test_a_missing_or_second_result_fails(tmp_path, adapter, name, pattern, copies, cause):
    logs = copy(name, tmp_path)
    [file] = logs.rglob(pattern)
    for number in range(copies):
        shutil.copy(file, file.with_stem(f"{file.stem}{number}"))
    file.unlink()
    with pytest.raises(adapter.Failed, match=cause):
        adapter.scores(logs)


@pytest.mark.parametrize("adapter", [lm_eval, inspect])
def test_a_missing_model_name_is_explained(tmp_path, monkeypatch, adapter):
    monkeypatch.setenv("HELDOUT_MODEL_URL", "unused")
    monkeypatch.delenv("MODEL_NAME", raising=False)
    with pytest.raises(adapter.Failed, match="MODEL_NAME is not set"):
        adapter.run_tool([], tmp_path / "logs")


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "folder"
    path.mkdir()
    (path / "run").write_text("#!/bin/sh\ngreet\n")
    (path / "run").chmod(0o755)
    return path


def test_requirements_are_importable_and_on_path(tmp_path, folder):
    wheel = tmp_path / "greeter-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeter.py", "def main(): print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"greeter-1.dist-info/{name}", text)
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{wheel}\n")
    out = tmp_path / "with a space"
    out.mkdir()
    images.build(folder, out / "image.sif", requirements=tmp_path / "requirements.txt")
    assert os.listdir(out) == ["image.sif"]
    script = "/app/run; python3 -Ic 'import greeter; greeter.main()'; find /usr/local ! -perm -o=r"
    command = [tools.apptainer(), "--quiet", "exec", "--userns", "--containall", out / "image.sif"]
    assert subprocess.check_output([*command, "sh", "-c", script]) == b"hello\nhello\n"


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "there is no file"), ("--no-index\nabsent==1", "absent==1")]
)
def test_bad_requirements_leave_no_image(tmp_path, folder, text, cause):
    if text:
        (folder / "requirements.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        images.build(folder, tmp_path / "image.sif", requirements=folder / "requirements.txt")
    assert os.listdir(tmp_path) == ["folder"]
