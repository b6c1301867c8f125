"""Reads one metric's per-item results from a run, and checks that they give its signed score."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout.item_tree import BUILTIN_MARKS
from heldout.scores import number
from heldout_app.auditor.comparison import Run
from heldout_app.evaluator import sealed_files
from heldout_app.home.home import Home
from heldout_node.harness import metrics, values

FILE = "out/items.jsonl"
_MOST_BYTES = 1 << 30
_LARGEST = 1e100  # Squares of these cannot overflow.
_NAMING = ("task", "id", "file", "line")

Line = dict[str, Any]
Name = tuple[str, int]  # what a line says of its item, and how often that was said before
Guess = tuple[int, int | None]  # the label's class, and the answer's if it is a label
macro_f1 = metrics._macro_f1  # the harness's own, so that the two cannot disagree


@dataclass(frozen=True)
class Items:
    """A run's items, by name. Macro F1 has `guesses`, and every other metric has `scores`."""

    run: Run
    labels: dict[Name, str]
    scores: dict[Name, float]
    guesses: dict[Name, Guess]


def read(home: Home, run: Run, metric: str) -> Items:
    """Raise InputError, with the reason, unless the run's items give its signed `metric`."""
    return parse(run, metric, _sealed_lines(home, run))


def parse(run: Run, metric: str, data: bytes) -> Items:
    settings = _builtin_settings(run)
    kind, _, group = metric.partition("/")
    lines = _named(run, data)
    if settings is not None and group:
        lines = ((name, line) for name, line in lines if line.get("group") == group)
    found = Items(run, {}, {}, {})
    by_class = settings is not None and kind == "macro_f1"
    replies = {}
    for name, line in lines:
        if by_class:
            replies[name] = (str(line.get("label")), line.get("answer"), line.get("correct"))
        elif (score := _score(run, line, metric, settings is not None)) is not None:
            found.scores[name] = score
        else:
            continue
        # One run may have had `ignore_case`, and the other not.
        found.labels[name] = str(line.get("label")).casefold()
    if not found.labels:
        raise InputError(f"{FILE} in {run.path} has no item for {printable(metric)}.")
    if by_class:
        names = sorted(replies)
        guesses = _guesses([replies[name] for name in names], settings)
        found.guesses.update(zip(names, guesses, strict=True))
    given = macro_f1([*found.guesses.values()]) if by_class else fmean(found.scores.values())
    signed, decimals = run.verdict.metrics[metric], run.plan.metrics[metric].decimals
    if abs(given - signed) > 0.5 * 10**-decimals + 1e-12 * max(1, abs(signed)):
        raise InputError(
            f"the items in {run.path} give {given:.{decimals + 2}f}, but its signed "
            f"{printable(metric)} is {number(signed)}, so they are not that metric's items. "
            "Choose another metric, or mend the harness."
        )
    return found


def _sealed_lines(home: Home, run: Run) -> bytes:
    if run.verdict.offer and run.verdict.offer.results == "metrics":
        raise InputError(
            f"{run.path} has no per-item results, since its offer lets only metrics leave the "
            'node. Ask the provider for an offer with results = "items".'
        )
    data = None
    try:
        for name, body in sealed_files.each(home.results_identity, run.path, run.results or ""):
            if name == FILE and body.size > _MOST_BYTES:
                raise InputError(f"{FILE} in {run.path} is over 1 GiB. Write less for each item.")
            if name == FILE:
                data = body.read()
    except EvidenceError as error:
        raise InputError(
            f"cannot open the results in {run.path}: {error}. Use the home of the evaluator who "
            "ran the plan."
        ) from None
    if data is None:
        raise InputError(
            f"{run.path} has no per-item results, since its harness wrote no /{FILE}. Make it "
            'write a line for each item, like {"id": 1, "correct": true}.'
        )
    return data


def _builtin_settings(run: Run) -> Line | None:
    try:
        settings = json.loads(run.plan.harness.env["HELDOUT_BUILTIN"])
    except (KeyError, ValueError, RecursionError):
        return None
    return settings if isinstance(settings, dict) else None


def _named(run: Run, data: bytes) -> Iterator[tuple[Name, Line]]:
    """Lines that name no item, or the same one, are told apart by their order."""
    seen = Counter[str]()
    for place, text in enumerate(io.BytesIO(data), 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if not isinstance(line, dict):
            raise InputError(
                f"line {place} of {FILE} in {run.path} is not a JSON object. Mend the harness."
            )
        said = ", ".join(f"{key} {line[key]}" for key in _NAMING if line.get(key) is not None)
        seen[said] += 1
        yield (said, seen[said]), line


def _score(run: Run, line: Line, metric: str, builtin: bool) -> float | None:
    """Return the item's share in the metric, or None if it belongs to other metrics only."""
    if builtin:
        score = line.get(BUILTIN_MARKS.get(metric.partition("/")[0], metric))
    elif isinstance(each := line.get("metrics"), dict):
        if metric not in each:
            return None
        score = each[metric]
    else:
        score = line.get("score", line.get("correct"))
    if not (isinstance(score, int | float) and abs(score) <= _LARGEST):
        raise InputError(
            f"an item in {run.path} has no result for {printable(metric)}. Each line of {FILE} "
            "needs `correct` as true or false, or `score` as a number."
        )
    return float(score)


def _guesses(replies: list[tuple[str, Any, Any]], settings: Line | None) -> Iterator[Guess]:
    """Number the classes as they appear. `1.0` and `1` are one class."""
    decimal = (settings or {}).get("decimal")
    keys = (values.value(label, decimal=decimal).key for label, _, _ in replies)
    classes: dict[values.Key, int] = {}
    truths = [classes.setdefault(key, len(classes)) for key in keys]
    for truth, (_, answer, correct) in zip(truths, replies, strict=True):
        meant = classes.get(values.value(answer).key) if isinstance(answer, str) else None
        yield truth, truth if correct else meant
