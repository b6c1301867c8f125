"""Runs stock lm-eval against the relay, and turns its results into the plan's metrics.

The arguments are lm-eval's own. See docs/guides/evaluator.md.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

OUT = Path("/out")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}
# After either warning lm-eval goes on, and scores an empty answer.
NO_ANSWER = ("Could not parse generations", "API returned null content")


class Failed(Exception):
    """The run has no score."""


def run_tool(arguments: list[str], logs: Path) -> None:
    for name in ("HELDOUT_MODEL_URL", "MODEL_NAME"):
        if not os.environ.get(name):
            raise Failed(f'${name} is not set. Give harness.env.MODEL_NAME, and network "none".')
    model = [
        f"model={os.environ['MODEL_NAME']}",
        f"base_url={os.environ['HELDOUT_MODEL_URL']}/v1/chat/completions",
        "max_retries=1",  # attempts: a second one would let the model pass on a hard item
        "timeout=2592000",  # the plan's limits decide
        *filter(None, [os.environ.get("MODEL_ARGS")]),
    ]
    command = ["lm-eval", "run", "--model", "local-chat-completions", "--apply_chat_template"]
    command += ["--model_args", ",".join(model), "--log_samples", "--output_path", str(logs)]
    env = os.environ | OFFLINE | {"LMEVAL_LOG_LEVEL": "INFO"}
    logs.mkdir()
    with open(logs / "console.log", "wb") as log:
        done = subprocess.run([*command, *arguments], cwd="/data", env=env, stdout=log, stderr=log)
    if done.returncode:
        said = (logs / "console.log").read_text(errors="replace")[-2000:]
        raise Failed(f"lm-eval's exit status was {done.returncode}. Its log ends:\n{said}")


def scores(logs: Path) -> dict[str, Any]:
    """Every result as TASK/METRIC,FILTER, provided that every sample was answered and scored."""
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
    for task, counts in report["n-samples"].items():
        samples = found[0].with_name(
            f"samples_{task}_{found[0].stem.removeprefix('results_')}.jsonl"
        )
        scored = min(counts["effective"], _fewest_scored(samples))
        if not scored or scored != counts["original"]:
            raise Failed(f"{task}: {scored} of {counts['original']} samples were scored.")
    return {
        f"{task}/{key}": value
        for task, results in report["results"].items()
        for key, value in results.items()
        if "," in key
    }


def _fewest_scored(samples: Path) -> int:
    """lm-eval averages each metric over the samples that gave it, and reports the largest count."""
    if not samples.is_file():
        return 0
    counts: Counter[tuple[str, str]] = Counter()
    with open(samples, "rb") as lines:
        for sample in map(json.loads, lines):
            counts.update((metric, sample["filter"]) for metric in sample["metrics"])
    return min(counts.values(), default=0)


def declared(names: list[str], found: dict[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """Each name, or its $METRIC_name, must fit one result. Task and filter may be left out."""
    metrics = {}
    for name in names:
        wanted = env.get(f"METRIC_{name}", name)
        fits = [key for key in found if wanted in _spellings(key)]
        if len(fits) != 1:
            raise Failed(
                f"the metric {wanted} fits {len(fits)} results. "
                f"Set harness.env.METRIC_{name} to one of: {'  '.join(fits or found)}"
            )
        metrics[name] = found[fits[0]]
    return metrics


def _spellings(key: str) -> set[str]:
    unfiltered = key.rpartition(",")[0]
    return {key, unfiltered, key.partition("/")[2], unfiltered.partition("/")[2]}


def main() -> None:
    try:
        run_tool(sys.argv[1:], OUT / "lm-eval")
        names = json.loads(os.environ["HELDOUT_METRICS"])
        metrics = declared(names, scores(OUT / "lm-eval"), os.environ)
    except Failed as error:
        sys.exit(f"No score: {error}")
    (OUT / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
