"""launch.py LISTING ARGUMENTS: Inspect's command line, with heldout's sandbox and shards.

It wraps Inspect's `resolve_tasks`, which loads the tasks. It writes to LISTING what Inspect's
logs leave out: each task's samples in their order, and any sandbox settings that went unused.
"""

import json
import os
import random
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import heldout_provider  # noqa: F401
import numpy
from heldout_results import Failed, require_enough, share
from inspect_ai._cli.main import main
from inspect_ai.util import SandboxEnvironmentSpec

evaluation = import_module("inspect_ai._eval.eval")
stock_resolve_tasks = evaluation.resolve_tasks
listed: dict[str, Any] = {}


def resolve_tasks(*arguments: Any, **options: Any) -> list[Any]:
    def load() -> list[Any]:
        # A dataset that is shuffled with no seed of its own must have one order in all shards.
        for generator in (random, numpy.random):
            generator.seed(int(os.environ.get("HELDOUT_SEED", 0)))
        return stock_resolve_tasks(*arguments, **options)

    loaded = load()
    if "HELDOUT_SHARD" in os.environ:
        if listed:
            raise Failed("tasks that are added during the run cannot be sharded.")
        if _contents(loaded) != _contents(load()):
            raise Failed(
                "the samples differ each time that they are loaded, so shards would not fit "
                "together. Give each shuffle a seed, as in shuffle_choices=1."
            )
        require_enough(sum(len(each.task.dataset) for each in loaded), os.environ)
    for each in sorted(loaded, key=lambda each: each.task.name):
        _list_and_choose(each)
    LISTING.write_text(json.dumps(listed))
    return [replace(each, sandbox=_ours(each.sandbox)) for each in loaded if each.task.dataset]


def _contents(loaded: list[Any]) -> list[Any]:
    def said(given: Any) -> Any:  # messages get random ids
        return given if isinstance(given, str) else [message.text for message in given]

    samples = (sample for each in loaded for sample in each.task.dataset)
    return [(s.id, said(s.input), s.target, s.choices) for s in samples]


def _list_and_choose(resolved: Any) -> None:
    task = resolved.task
    if task.name in listed:
        raise Failed(f"two tasks have the name {task.name}. Run each task once.")
    sandboxes = [resolved.sandbox, *(sample.sandbox for sample in task.dataset)]
    if any(sandboxes) and "HELDOUT_SANDBOX_SOCKET" not in os.environ:
        raise Failed(f"{task.name} needs a sandbox. Add [sandbox] with an image to the plan.")
    for number, sample in enumerate(task.dataset, 1):
        sample.id = number if sample.id is None else sample.id  # as Inspect would, in a whole run
        sample.sandbox = _ours(sample.sandbox)
    ids = [sample.id for sample in task.dataset]
    first = sum(len(earlier["ids"]) for earlier in listed.values())
    configured = any(sandbox and sandbox.config for sandbox in sandboxes)
    listed[task.name] = {"first": first, "ids": ids, "sandbox_config": configured}
    if "HELDOUT_SHARD" in os.environ:
        chosen = {ids[place] for place in share(first, len(ids), os.environ)}
        task.dataset = task.dataset.filter(lambda sample: sample.id in chosen)


def _ours(sandbox: SandboxEnvironmentSpec | None) -> SandboxEnvironmentSpec | None:
    """Whichever provider a task names, even one of its own, it gets heldout's."""
    return sandbox and SandboxEnvironmentSpec("heldout")


if __name__ == "__main__":
    LISTING = Path(sys.argv.pop(1))
    evaluation.resolve_tasks = resolve_tasks
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
