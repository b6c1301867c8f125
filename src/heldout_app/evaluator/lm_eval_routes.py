"""Refuses a plan for containers/lm-eval that its model cannot serve, before a release is spent.

It refuses only what it is sure of. The adapter itself reports the rest, after the run has begun.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from heldout.config import planfile
from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_images import squashfs
from heldout_node.harness.dataset import Files

_CHAT, _COMPLETIONS = "POST /v1/chat/completions", "POST /v1/completions"
_SERVERS_TOKENIZER = ["GET /tokenizer_info", "POST /tokenize"]
_BY_LIKELIHOOD = ("multiple_choice", "loglikelihood", "loglikelihood_rolling")
# The best known of lm-eval's own log-likelihood tasks.
_STOCK = {"mmlu", "arc_easy", "arc_challenge", "hellaswag", "winogrande", "piqa", "openbookqa"}
_MOST_BYTES = 1 << 20

Config = dict[str, Any]


def check(
    harness: planfile.Harness, routes: Sequence[str], folder: Path, data: Callable[[], Files]
) -> None:
    """Raise InputError if lm-eval would call a route outside `routes`, or lacks a tokenizer."""
    if not _is_our_adapter(harness, folder):
        return
    tokenizer = harness.env.get("TOKENIZER")
    if not tokenizer and (task := _likelihood_task(harness, folder, data)):
        raise InputError(
            f"the lm-eval task {printable(task)} asks for log-likelihoods, which the chat route "
            "does not give. Set harness.env.TOKENIZER to an input's folder, such as "
            f'"/inputs/tokenizer", or to "server". The model must admit {_COMPLETIONS}.'
        )
    needed = [_COMPLETIONS if tokenizer else _CHAT]
    if tokenizer == "server":
        needed += _SERVERS_TOKENIZER
    if missing := [route for route in needed if route not in routes]:
        raise InputError(
            f"lm-eval will call {' and '.join(missing)}, which the model's routes do not admit. "
            "Add to model.routes, or change harness.env.TOKENIZER, which decides what is called."
        )
    top, _, within = (tokenizer or "").lstrip("/").partition("/")
    if top == "inputs" and (name := within.partition("/")[0]) not in harness.inputs:
        raise InputError(
            f"harness.env.TOKENIZER names the input '{printable(name)}', which the harness lacks. "
            "Add the tokenizer's folder to harness.inputs under that name."
        )


def _is_our_adapter(harness: planfile.Harness, folder: Path) -> bool:
    """Whether the plan runs the adapter, and leaves the choice of a route to it."""
    if not (harness.image and harness.env.get("MODEL_NAME")) or harness.command[:1] != ["/app/run"]:
        return False
    options = {word.partition("=")[0] for word in harness.command}
    if options & {"--model", "-M", "--model_args", "-a"} or not options & {"--tasks", "-t"}:
        return False
    if "base_url" in harness.env.get("MODEL_ARGS", ""):
        return False
    image = folder / harness.image
    if image.is_dir():
        return (image / "reply_checks.py").is_file()
    return not squashfs.lacks_program(image, "/usr/local/bin/lm-eval")


def _likelihood_task(
    harness: planfile.Harness, folder: Path, data: Callable[[], Files]
) -> str | None:
    named = _values(harness.command, "--tasks", "-t")
    searched = [_absolute(path) for path in _values(harness.command, "--include_path")]
    configs = dict(_configs(harness, folder, data))
    for task in (task for word in named for task in word.split(",")):
        fitting = [
            config
            for path, config in configs.items()
            if path == _absolute(task)
            or (config.get("task") == task and any(map(Path(path).is_relative_to, searched)))
        ]
        kinds = [config.get("output_type") in _BY_LIKELIHOOD for config in fitting]
        if all(kinds) and (kinds or (task in _STOCK and not searched)):
            return task
    return None


def _values(command: Sequence[str], *names: str) -> list[str]:
    values, wanted = [], False
    for word in command:
        if word.startswith("-"):
            option, _, word = word.partition("=")
            wanted = option in names
        if wanted and word:
            values.append(word)
    return values


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join("/data", path))


def _configs(
    harness: planfile.Harness, folder: Path, data: Callable[[], Files]
) -> Iterator[tuple[str, Config]]:
    """Each YAML file of the data and the inputs, by its path in the container."""
    with suppress(InputError):  # this home may hold no key to the data
        for name, file in data():
            if name.endswith(".yaml"):
                yield _absolute(name), _parsed(file.read(_MOST_BYTES))
    for name, given in harness.inputs.items():
        root = folder / given
        for path in root.rglob("*.yaml") if root.is_dir() else [root]:
            if path.suffix == ".yaml" and path.is_file():
                inner = path.relative_to(root if root.is_dir() else root.parent)
                with path.open("rb") as opened:
                    yield f"/inputs/{name}/{inner}", _parsed(opened.read(_MOST_BYTES))


def _parsed(text: bytes) -> Config:
    try:
        # This loader builds only texts, lists and tables, so lm-eval's `!function` is a text.
        config = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
