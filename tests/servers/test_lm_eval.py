"""Stock lm-eval through its adapter, on Hugging Face dataset folders. The model is scripted."""

import json

import pytest
import yaml

import scripted_llm
import stock_tools

CARD = "---\nconfigs:\n- {config_name: ARC-Easy, data_dir: ARC-Easy}\n---\n"
SAVE = """
from datasets import Dataset
Dataset.from_json("rows.jsonl").save_to_disk("/out/saved")
for split in ("train", "validation", "test"):
    Dataset.from_json(f"{split}.jsonl").to_parquet(f"/out/ARC-Easy/{split}-00000-of-00001.parquet")
"""
# `arc_easy` is lm-eval's own task, and draws its examples at random from the training split.
TASKS = ["--include_path", ".", "--tasks", "arc_easy,both", "--num_fewshot", "2"]
METRICS = ["arc_easy/acc", "arc_easy/acc_norm", "both/acc", "small/acc"]


def questions(split, count):
    choices = {"text": ["one", "three", "seven"], "label": ["A", "B", "C"]}
    return [
        {"question": f"{split} {n}?", "choices": choices, "answerKey": "ABC"[n % 3]}
        for n in range(count)
    ]


def own_task(name, **keys):
    text = {"doc_to_text": "question", "doc_to_choice": "{{choices.text}}", "doc_to_target": 1}
    scoring = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    return {"task": name, "test_split": "test", "num_fewshot": 0, **text, **scoring, **keys}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm-eval") / "data"
    (arc := folder / "allenai/ai2_arc").mkdir(parents=True)
    (arc / "README.md").write_text(CARD)
    for name, count in {"train": 9, "validation": 2, "test": 10, "rows": 7, "row": 1}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, questions(name, count))))
    out, done = stock_tools.inside("lm-eval", folder, ["python3", "-c", SAVE], HF_HUB_OFFLINE=1)
    assert done.returncode == 0, done.stdout
    (out / "saved").rename(folder / "saved")
    (out / "ARC-Easy").rename(arc / "ARC-Easy")
    files = {"large": ("arrow", "saved/*.arrow"), "small": ("json", "row.jsonl")}
    configs = {
        name: own_task(name, dataset_path=kind, dataset_kwargs={"data_files": {"test": file}})
        for name, (kind, file) in files.items()
    }
    configs["unsafe"] = configs["small"] | {"task": "unsafe", "unsafe_code": True}
    (folder / "chat.jsonl").write_text('{"say": "a", "due": "a"}\n{"say": "b", "due": "c"}')
    configs["chat"] = {
        "task": "chat",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "chat.jsonl"}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "say: {{say}}",
        "doc_to_target": "due",
    }
    for name, by_size in {"both": True, "macro": False}.items():
        means = [{"metric": "acc", "weight_by_size": by_size}]
        configs[name] = {"group": name, "task": list(files), "aggregate_metric_list": means}
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture(scope="module")
def url():
    with scripted_llm.serving() as address:
        yield address


def adapted(data, url, arguments=TASKS, metrics=METRICS, shard=None):
    return stock_tools.adapted("lm-eval", data, url, arguments, metrics, shard, TOKENIZER="server")


@pytest.fixture(scope="module")
def whole(data, url):
    out, done = adapted(data, url)
    assert done.returncode == 0, done.stdout
    return out


def test_several_tasks_give_the_scores_that_lm_eval_gives_alone(data, url, whole):
    settings = f"model=m,base_url={url}/v1/completions,tokenizer_backend=remote"
    command = ["lm-eval", "run", "--model", "local-completions", "--model_args", settings, *TASKS]
    out, done = stock_tools.inside("lm-eval", data, [*command, "-o", "/out"], HF_HUB_OFFLINE=1)
    assert done.returncode == 0, done.stdout
    [results] = (json.loads(path.read_bytes())["results"] for path in out.rglob("results_*"))
    alone = {n: results[n.split("/")[0]][n.split("/")[1] + ",none"] for n in METRICS}
    assert json.loads((whole / "metrics.json").read_bytes()) == alone
    assert 0 < alone["arc_easy/acc"] < 1
    for item in stock_tools.items(whole)[:10]:
        assert item["prompt"].count("Question: train") == 2
        assert item["metrics"]["arc_easy/acc"] == (item["answer"] == item["label"])


def test_shards_have_the_prompts_and_the_score_of_a_whole_run(data, url, whole):
    items, counts = stock_tools.items(whole), []
    for shard in (1, 2, 3):
        out, done = adapted(data, url, shard=(shard, 3))
        assert done.returncode == 0, done.stdout
        assert stock_tools.items(out) == items[shard - 1 :: 3]
        assert len((out / "lm-eval/answers.jsonl").read_text().splitlines()) == 6 * 3
        counts.append(json.loads((out / "counts.json").read_bytes()))
    for name, value in json.loads((whole / "metrics.json").read_bytes()).items():
        right, of = (sum(own[name][key] for own in counts) for key in ("right", "of"))
        assert right / of == pytest.approx(value)


def test_without_a_tokenizer_it_uses_the_chat_route(data, url):
    given = ("lm-eval", data, url, ["--tasks", "chat.yaml"], ["exact_match"])
    out, done = stock_tools.adapted(*given, (2, 2))
    assert done.returncode == 0, done.stdout
    assert json.loads((out / "counts.json").read_bytes()) == {"exact_match": {"right": 0, "of": 1}}
    assert [(i["item"], i["answer"], i["label"]) for i in stock_tools.items(out)] == [(2, "b", "c")]


@pytest.mark.parametrize(
    ("arguments", "shard", "cause"),
    [
        ("--tasks macro --include_path .", (1, 2), "cannot be combined across shards"),
        ("--tasks small.yaml", (1, 2), "more shards than the 1 items"),
        ("--tasks unsafe.yaml --confirm_run_unsafe_code", None, "run the model's code"),
    ],
)
def test_what_cannot_be_scored_soundly_fails(data, url, arguments, shard, cause):
    _, done = adapted(data, url, arguments.split(), ["macro/acc"], shard)
    assert done.returncode == 1 and cause in done.stdout
