"""Runs stock Inspect against the relay, and turns its results into the plan's metrics.

The arguments are those of `inspect eval`. See docs/guides/evaluator.md.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

OUT = Path("/out")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


class Failed(Exception):
    """The run has no score."""


def run_tool(arguments: list[str], logs: Path) -> None:
    for name in ("HELDOUT_MODEL_URL", "MODEL_NAME"):
        if not os.environ.get(name):
            raise Failed(f'${name} is not set. Give harness.env.MODEL_NAME, and network "none".')
    command = ["inspect", "eval", "--model", f"openai-api/local/{os.environ['MODEL_NAME']}"]
    command += ["--log-dir", str(logs), "--log-format", "json", "--display", "plain"]
    # A second attempt would let the model pass on a hard item. The plan's limits decide the time.
    command += ["--max-retries", "0", "-M", "max_retries=0", "-M", "timeout=2592000"]
    model = {"LOCAL_BASE_URL": f"{os.environ['HELDOUT_MODEL_URL']}/v1", "LOCAL_API_KEY": "unused"}
    env = os.environ | OFFLINE | model
    logs.mkdir()
    with open(logs / "console.log", "wb") as log:
        done = subprocess.run([*command, *arguments], cwd="/data", env=env, stdout=log, stderr=log)
    if done.returncode:
        said = (logs / "console.log").read_text(errors="replace")[-2000:]
        raise Failed(f"Inspect's exit status was {done.returncode}. Its log ends:\n{said}")


def scores(logs: Path) -> dict[str, Any]:
    """Every result as TASK/SCORER/METRIC, provided that every sample was answered and scored."""
    results = []
    # Inspect exits 0 even when every sample fails, so only its logs tell.
    for path in sorted(logs.glob("????-??-??T*.json")):
        log = json.loads(path.read_bytes())
        _require_complete(log)
        for score in log["results"]["scores"]:
            for name, metric in score["metrics"].items():
                results.append((f"{log['eval']['task']}/{score['name']}/{name}", metric["value"]))
    if not results:
        raise Failed("Inspect scored no task. Name one in harness.command.")
    if len(dict(results)) != len(results):
        raise Failed("two results have one name. Run each task once, with one epoch reducer.")
    return dict(results)


def _require_complete(log: dict[str, Any]) -> None:
    task, results = log["eval"]["task"], log.get("results")
    if log["status"] != "success" or not results:
        cause = (log.get("error") or {}).get("message", "no results")
        raise Failed(f"{task} ended with status {log['status']}: {cause[-2000:]}")
    if failed := [sample["id"] for sample in log.get("samples") or [] if sample.get("error")]:
        raise Failed(f"{task}: {len(failed)} samples failed, the first with the id {failed[0]}.")
    size, epochs = log["eval"]["dataset"]["samples"], log["eval"]["config"].get("epochs", 1)
    if not size or results["completed_samples"] != size * epochs:
        raise Failed(f"{task}: {results['completed_samples']} of {size * epochs} samples finished.")
    for score in results["scores"]:
        if score["unscored_samples"] or score["scored_samples"] < size:
            raise Failed(f"{task}: {score['name']} scored {score['scored_samples']} of {size}.")


def declared(names: list[str], found: dict[str, Any], env: Mapping[str, str]) -> dict[str, Any]:
    """Each name, or its $METRIC_name, must fit one result. Task and scorer may be left out."""
    metrics = {}
    for name in names:
        wanted = env.get(f"METRIC_{name}", name)
        fits = [key for key in found if f"/{key}".endswith(f"/{wanted}")]
        if len(fits) != 1:
            raise Failed(
                f"the metric {wanted} fits {len(fits)} results. "
                f"Set harness.env.METRIC_{name} to one of: {'  '.join(fits or found)}"
            )
        metrics[name] = found[fits[0]]
    return metrics


def main() -> None:
    try:
        run_tool(sys.argv[1:], OUT / "inspect")
        names = json.loads(os.environ["HELDOUT_METRICS"])
        metrics = declared(names, scores(OUT / "inspect"), os.environ)
    except Failed as error:
        sys.exit(f"No score: {error}")
    (OUT / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
