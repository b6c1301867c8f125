"""launch.py LISTING ARGUMENTS: lm-eval's command line, on this run's share of the items.

It wraps lm-eval's `evaluate`, which is the first to see the loaded tasks. It writes to LISTING
what lm-eval's results leave out: the order of the tasks, and which figures are plain means.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from heldout_results import Failed, require_enough, share
from lm_eval import evaluator
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.metrics import mean

stock_evaluate = evaluator.evaluate


def evaluate(*, task_dict: dict[str, Any], **options: Any) -> Any:
    tasks, groups = task_dict["tasks"], task_dict.get("groups", {})
    first, listed = 0, {}
    for name, task in sorted(tasks.items()):
        if getattr(task, "UNSAFE_CODE", False):
            raise Failed(
                f"{name} would run the model's code in the harness, where it could read the "
                "labels. Score code with a [sandbox], as examples/pass-at-k does."
            )
        listed[name] = {"first": first, "size": len(task.eval_docs), "means": _means(task)}
        first += listed[name]["size"]
    joined = {name: _group(group, listed) for name, group in groups.items()}
    LISTING.write_text(json.dumps({"tasks": listed, "groups": joined}))
    if "HELDOUT_SHARD" in os.environ:
        require_enough(first, os.environ)
        if options["limit"] or options["samples"]:
            raise Failed("a shard chooses its own items. Remove --limit and --samples.")
        shares = {n: share(task["first"], task["size"], os.environ) for n, task in listed.items()}
        options["samples"] = {name: places for name, places in shares.items() if places}
        task_dict = {"tasks": {n: _with_whole_prompts(tasks[n]) for n in options["samples"]}}
    return stock_evaluate(task_dict=task_dict, **options)


def _means(task: Any) -> dict[str, bool]:
    """Say of each METRIC,FILTER whether it is a mean over the items."""
    return {
        f"{metric},{each.name}": aggregate is mean
        for metric, aggregate in task.aggregation().items()
        for each in task._filters
    }


def _group(group: Any, listed: dict[str, Any]) -> dict[str, Any]:
    tasks, means = [task.task_name for task in group.get_all_tasks()], {}
    for wanted in group.aggregate_metric_list or ():
        for task in tasks:
            for key, is_mean in listed[task]["means"].items():
                metric, _, name = key.rpartition(",")
                if metric == wanted.metric and name in (wanted.filter_list or [name]):
                    means[key] = means.get(key, bool(wanted.weight_by_size)) and is_mean
    return {"tasks": tasks, "means": means}


def _with_whole_prompts(task: Any) -> Any:
    """Build every item's prompt before choosing, as few-shot examples are drawn in sequence."""
    build = task.build_all_requests

    def build_chosen(*, samples: range, **options: Any) -> None:
        build(**options)
        task._instances = [request for request in task.instances if request.doc_id in samples]
        for request in task.instances:
            request.doc_id = samples.index(request.doc_id)

    task.build_all_requests = build_chosen
    return task


if __name__ == "__main__":
    LISTING = Path(sys.argv.pop(1))
    evaluator.evaluate = evaluate
    try:
        cli_evaluate()
    except Failed as error:
        sys.exit(str(error))
