"""Runs stock lm-eval against the relay, and turns its results into the plan's metrics.

The arguments are lm-eval's own. See docs/guides/evaluator.md.
"""

import functools
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout_results import Failed, Result, Scored, mean_of, share, write
from reply_checks import Checker, serving

OUT, DATA = Path("/out"), Path("/data")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}
# After either warning lm-eval goes on, and scores an empty answer.
NO_ANSWER = ("Could not parse generations", "API returned null content")

Marks = dict[str, dict[int, Any]]  # by METRIC,FILTER and then by the item's number


def run_tool(arguments: list[str], logs: Path) -> None:
    for name in ("HELDOUT_MODEL_URL", "MODEL_NAME"):
        if not os.environ.get(name):
            raise Failed(f'${name} is not set. Give harness.env.MODEL_NAME, and network "none".')
    tokenizer = os.environ.get("TOKENIZER")
    local = tokenizer not in (None, "", "server")
    if local and not (DATA / tokenizer).is_dir():
        raise Failed(f"TOKENIZER is {tokenizer}, which is no folder. Name an input's folder.")
    env = os.environ | {"LMEVAL_LOG_LEVEL": "INFO"}
    logs.mkdir()
    with open(logs / "console.log", "wb") as log, open(logs / "answers.jsonl", "w") as answers:
        checker = Checker(os.environ["HELDOUT_MODEL_URL"], answers, _encode if local else None)
        with serving(checker) as url:
            command = [sys.executable, Path(__file__).with_name("launch.py"), logs / "tasks.json"]
            command += ["run", *_model(url, tokenizer), "--log_samples", "--output_path", logs]
            done = subprocess.run([*command, *arguments], cwd=DATA, env=env, stdout=log, stderr=log)
    if checker.fault:
        raise Failed(checker.fault)
    if done.returncode:
        said = (logs / "console.log").read_text(errors="replace")[-2000:]
        raise Failed(f"lm-eval's exit status was {done.returncode}. Its log ends:\n{said}")


def _model(url: str, tokenizer: str | None) -> list[str]:
    """lm-eval's options for the chat route or, given a tokenizer, for the completions route."""
    settings = [
        f"model={os.environ['MODEL_NAME']}",
        f"base_url={url}/v1/{'completions' if tokenizer else 'chat/completions'}",
        "max_retries=1",  # attempts: a second one would let the model pass on a hard item
        "timeout=2592000",  # the plan's limits decide
    ]
    if tokenizer == "server":
        settings += ["tokenizer_backend=remote"]
    elif tokenizer:
        settings += ["tokenizer_backend=huggingface", f"tokenizer={DATA / tokenizer}"]
    settings += filter(None, [os.environ.get("MODEL_ARGS")])
    kind = (
        ["local-completions"] if tokenizer else ["local-chat-completions", "--apply_chat_template"]
    )
    return ["--model", *kind, "--model_args", ",".join(settings)]


@functools.cache
def _tokenizer() -> Any:
    import transformers  # slow, and only prompts that are sent as text need it

    return transformers.AutoTokenizer.from_pretrained(DATA / os.environ["TOKENIZER"])


def _encode(text: str) -> list[int]:
    return _tokenizer().encode(text, add_special_tokens=False)


def scores(logs: Path, env: Mapping[str, str]) -> Scored:
    """Every result as TASK/METRIC,FILTER, provided that every sample was answered and scored."""
    path, report = _report(logs)
    listed = json.loads((logs / "tasks.json").read_bytes())
    scored, marks = Scored(), {}
    for name, task in listed["tasks"].items():
        samples = path.with_name(f"samples_{name}_{path.stem.removeprefix('results_')}.jsonl")
        config = report.get("configs", {}).get(name, {})
        marks[name] = _read_samples(samples, name, task["first"], config, scored)
        due = {task["first"] + place + 1 for place in share(task["first"], task["size"], env)}
        fewest = min(map(set, marks[name].values()), key=len, default=set())
        if fewest != due:
            raise Failed(f"{name}: {len(fewest)} of {len(due)} samples were scored.")
    for name, listing in (listed["tasks"] | listed["groups"]).items():
        figures = {key: n for key, n in report["results"].get(name, {}).items() if "," in key}
        parts = [marks[task] for task in listing.get("tasks", [name])]
        # In a shard, lm-eval gives no figure for a group, or for a task with no item there.
        for key in figures or (listing["means"] if "HELDOUT_SHARD" in env else ()):
            own = {item: mark for part in parts for item, mark in part.get(key, {}).items()}
            if not listing["means"].get(key):
                result = Result(figures.get(key))
            else:
                result = mean_of(figures[key], own) if figures else Result(None, own)
            scored.results[f"{name}/{key}"] = result
    return scored


def _report(logs: Path) -> tuple[Path, dict[str, Any]]:
    console = (logs / "console.log").read_text(errors="replace")
    for warning in NO_ANSWER:
        if warning in console:
            raise Failed(f"a sample got no answer: {warning}. See lm-eval/console.log.")
    found = list(logs.rglob("results_*.json"))
    if len(found) != 1:
        raise Failed(f"lm-eval wrote {len(found)} result files, not 1. See lm-eval/console.log.")
    report = json.loads(found[0].read_bytes())
    if not report.get("n-samples"):
        raise Failed("lm-eval ran no task. Name one with --tasks in harness.command.")
    return found[0], report


def _read_samples(
    path: Path, task: str, first: int, config: dict[str, Any], scored: Scored
) -> Marks:
    """Add a task's items to `scored`, and return their marks. An item has a line per filter."""
    marks: Marks = defaultdict(dict)
    if not path.is_file():
        return marks
    with open(path, "rb") as lines:
        for sample in map(json.loads, lines):
            number = first + sample["doc_id"] + 1
            item = _item(sample, config.get("output_type"))
            # A disclosure shows `input`, and the examples in a prompt may be other held-out items.
            if config.get("num_fewshot"):
                item |= {"input": sample["doc"], "prompt": item["input"]}
            scored.items[number] = {"task": task, "id": sample["doc_id"], **item}
            for metric in sample["metrics"]:
                marks[f"{metric},{sample['filter']}"][number] = sample[metric]
    return marks


def _item(sample: dict[str, Any], kind: str | None) -> dict[str, Any]:
    requests = list(sample["arguments"].values())
    item = {"input": requests[0]["arg_0"], "label": sample["target"]}
    if isinstance(item["input"], list):  # a chat, as one text of JSON
        item["input"] = json.loads(item["input"][0])
    if kind != "multiple_choice":
        return item | {"answer": sample["resps"][0][0]}
    # `acc_mutual_info` asks for each choice once more, with no context.
    asked = [request for request in requests if request["arg_0"]] or requests
    likelihoods = [float(reply[0][0]) for reply in sample["resps"][: len(asked)]]
    if len({request["arg_0"] for request in asked}) > 1:  # the contexts differ, as in WinoGrande
        item["input"] = [request["arg_0"] for request in asked]
    return item | {
        "answer": str(likelihoods.index(max(likelihoods))),
        "choices": [request["arg_1"] for request in asked],
        "loglikelihoods": likelihoods,
    }


def spellings(key: str) -> set[str]:
    """A result's task and its filter may each be left out."""
    unfiltered = key.rpartition(",")[0]
    return {key, unfiltered, key.partition("/")[2], unfiltered.partition("/")[2]}


def main() -> None:
    os.environ.update(OFFLINE)
    try:
        run_tool(sys.argv[1:], OUT / "lm-eval")
        write(OUT, scores(OUT / "lm-eval", os.environ), spellings, os.environ)
    except Failed as error:
        sys.exit(f"No score: {error}")


if __name__ == "__main__":
    main()
