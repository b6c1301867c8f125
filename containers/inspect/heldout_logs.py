"""Reads Inspect's logs. It exits 0 even when every sample fails, so only they tell.

Inspect leaves a sample with no score out of its means, so a model would gain by spoiling hard
ones. Here such a sample is marked 0 if the model may have caused it, and otherwise fails the run.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from heldout_results import Failed, Result, Scored, mean_of, share, wanted

JUDGES = "openai-api/service-"  # how the model of each service begins
_TROUBLE = "heldout:sandbox"  # see heldout_provider.py
_MEANS = ("accuracy", "mean")
_WORDS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}

Log = dict[str, Any]


def scores(logs: Path, env: Mapping[str, str], *, judged: bool = False) -> Scored:
    """Every result as TASK/SCORER/METRIC. `judged` says that the plan has a service."""
    paths = sorted(logs.glob("????-??-??T*.json"))
    if not paths:
        raise Failed("Inspect scored no task. Name one in harness.command.")
    listed, scored = json.loads((logs / "tasks.json").read_bytes()), Scored()
    numbers = {
        name: {
            task["ids"][place]: task["first"] + place + 1
            for place in share(task["first"], len(task["ids"]), env)
        }
        for name, task in listed.items()
    }
    unread = {name for name in listed if numbers[name]}
    for path in paths:
        log = json.loads(path.read_bytes())
        if (name := log["eval"]["task"]) not in unread:
            raise Failed(f"{name} has a second log. Run each task once, with one model.")
        unread.remove(name)
        _add_task(log, numbers[name], scored)
        scored.warnings += _self_grading(log, judged)
        if listed[name]["sandbox_config"]:
            said = "its Dockerfile or compose file was not used. Commands ran in sandbox.image."
            scored.warnings.append(f"{name}: {said}")
    if unread:
        raise Failed(f"{min(unread)} has no log. See inspect/console.log.")
    _add_absent([name for name in listed if not numbers[name]], env, scored)
    return scored


def spellings(key: str) -> set[str]:
    """A result's task, or its task and its scorer, may be left out."""
    parts = key.split("/")
    return {"/".join(parts[start:]) for start in range(len(parts))}


def _add_task(log: Log, numbers: dict[Any, int], scored: Scored) -> None:
    task, samples = log["eval"]["task"], log.get("samples") or []
    if samples and all(sample.get("error") for sample in samples):
        log["results"] = _unscored(log)
    lost = _lost_samples(log, len(numbers))
    for sample in sorted(samples, key=lambda sample: -sample["epoch"]):  # the first is kept
        item = {"task": task, "id": sample["id"], **_item(sample)}
        if sample["id"] in lost:
            item["failed"] = lost[sample["id"]]
        scored.items[numbers[sample["id"]]] = item
    if lost:
        scored.warnings.append(
            f"{task}: {len(lost)} of {len(numbers)} samples got no score, and count as 0. Only "
            f"means can be declared then. The first: {next(iter(lost.values()))}"
        )
    for score in log["results"]["scores"]:
        marks = _marks(log, score)
        own = {numbers[sample]: mark for sample, mark in marks.items()}
        if score["scored_samples"] < len(numbers) - len(lost) or (
            score["unscored_samples"] and not lost
        ):
            count = f"{score['scored_samples']} of {len(numbers)}"
            raise Failed(f"{task}: {score['name']} scored {count}.")
        for name, metric in score["metrics"].items():
            if (key := f"{task}/{score['name']}/{name}") in scored.results:
                raise Failed("two results have one name. Run each task with one epoch reducer.")
            result = mean_of(metric["value"], own) if name in _MEANS else Result(metric["value"])
            if not lost:
                scored.results[key] = result
            elif name in _MEANS and (result.marks or not marks):
                whole = own | {numbers[s["id"]]: 0.0 for s in samples if _lacks(s, score)}
                if len(whole) < len(numbers):
                    raise Failed(f"{task}: {score['name']} scored {len(whole)} of {len(numbers)}.")
                scored.results[key] = Result(fmean(whole.values()), whole)


def _unscored(log: Log) -> Log:
    """The results that Inspect leaves out if every sample ended with an error."""
    nothing, scores = {"scored_samples": 0, "unscored_samples": 0}, []
    for scorer in log["eval"].get("scorers") or ():
        listed = log["eval"].get("metrics") or scorer["metrics"]
        names = (metric["name"].rpartition("/")[2] for metric in listed if _is_plain(metric))
        metrics = {name: {"value": math.nan} for name in names}
        name = scorer["name"].rpartition("/")[2]
        scores.append({"name": name, "scorer": name, "metrics": metrics, **nothing})
    return {"completed_samples": 0, "scores": scores}


def _lacks(sample: Log, score: Log) -> bool:
    """Whether this epoch of a sample went unscored, so that a reduction would pass over it."""
    given = (sample.get("scores") or {}).get(score["scorer"], {})
    return bool(sample.get("error")) or given.get("reason") == "grader_failed"


def _lost_samples(log: Log, size: int) -> dict[Any, str]:
    """Return why each sample that counts as 0 has no score. Raise Failed for any other gap."""
    task, results = log["eval"]["task"], log.get("results")
    if log["status"] != "success" or not results:
        cause = (log.get("error") or {}).get("message", "no results")
        raise Failed(f"{task} ended with status {log['status']}: {cause[-2000:]}")
    samples, lost = log.get("samples") or [], {}
    errors = [sample for sample in samples if sample.get("error")]
    if failed := [sample for sample in errors if not _models_doing(sample)]:
        raise Failed(
            f"{task}: {len(failed)} samples failed, the first with the id {failed[0]['id']}: "
            + failed[0]["error"].get("message", "")[-2000:]
        )
    for sample in samples:
        if sample.get("error"):
            lost[sample["id"]] = f"in its sandbox: {sample['store'][_TROUBLE]}"
        elif any(s.get("reason") == "grader_failed" for s in (sample.get("scores") or {}).values()):
            lost[sample["id"]] = "the judge's reply held no grade."
    due = size * log["eval"]["config"].get("epochs", 1)
    if results["completed_samples"] + len(errors) != due:
        raise Failed(f"{task}: {results['completed_samples']} of {due} samples finished.")
    if not results["scores"]:
        raise Failed(f"{task} has no score. Give the task a scorer.")
    return lost


def _models_doing(sample: Log) -> bool:
    """Whether the sandbox gave trouble, and the model had answered and so may have caused it."""
    return _TROUBLE in (sample.get("store") or {}) and bool(
        sample.get("model_usage") or _answer(sample)
    )


def _marks(log: Log, score: Log) -> dict[Any, Any]:
    """Each sample's value by its id, with its epochs reduced as Inspect reduced them."""
    same = (score["scorer"], score.get("reducer"))
    reduced = [r for r in log.get("reductions") or () if (r["scorer"], r.get("reducer")) == same]
    marks = {}
    for sample in reduced[0]["samples"] if reduced and log.get("samples") else ():
        value = sample["value"]
        value = value.get(score["name"]) if isinstance(value, dict) else value
        if value is not None and not _is_nan(value):
            marks[sample["sample_id"]] = _WORDS.get(value) if isinstance(value, str) else value
    return marks


def _is_plain(metric: Any) -> bool:
    """Whether this is a metric of a whole score, and not a table of those for its parts."""
    return isinstance(metric, dict) and isinstance(metric.get("name"), str)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _item(sample: Log) -> dict[str, Any]:
    given = sample.get("input")
    if isinstance(given, list):
        given = [{key: message[key] for key in ("role", "content")} for message in given]
    choices = {"choices": sample["choices"]} if sample.get("choices") else {}
    return {"input": given, **choices, "label": sample.get("target"), "answer": _answer(sample)}


def _answer(sample: Log) -> str | None:
    output = sample.get("output") or {}
    return output.get("completion", "") if output.get("choices") else None


def _self_grading(log: Log, judged: bool) -> list[str]:
    """Warn if the model under test graded itself, and raise Failed if the plan has a judge."""
    for sample in log.get("samples") or ():
        for score in (sample.get("scores") or {}).values():
            grading = (score.get("metadata") or {}).get("grading")
            called = (str(event.get("model")) for event in sample.get("events") or ())
            if grading and not any(model.startswith(JUDGES) for model in called):
                said = f"{log['eval']['task']}: the model under test graded its own answers."
                if judged:
                    raise Failed(f"{said} Name a service `judge`, and use the role `grader`.")
                return [f"{said} Add [services.judge] to the plan."]
    return []


def _add_absent(tasks: list[str], env: Mapping[str, str], scored: Scored) -> None:
    """Count 0 of 0 for tasks with no item in this shard. Another shard checks their names."""
    for spelled in wanted(env).values() if tasks else ():
        if spelled.startswith(tuple(f"{task}/" for task in tasks)):
            scored.results[spelled] = Result(None, {})
        elif spelled not in scored.results:
            raise Failed(
                f"{tasks[0]} has fewer samples than there are shards, so {spelled} must be the "
                "full name of a result, as TASK/SCORER/METRIC."
            )
