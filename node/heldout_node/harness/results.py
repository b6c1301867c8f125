"""What an evaluation writes: each item's line, the metrics or a shard's counts, and warnings."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import metrics
from .answers import SHOWN
from .asking import Outcome, named
from .item import Item
from .settings import Settings
from .values import Key

Result = tuple[Item, Outcome]
SHARES = ("accuracy", "exact_match")  # the metrics that mark each item as right or wrong


def unmarked_line(at: int, item: Item, outcome: Outcome, settings: Settings) -> dict[str, Any]:
    """An item's line as far as it can be written without a look at its label."""
    table = item.source.name if item.source and item.source.one_of_many else None
    where = {"item": at + 1, "line": item.line, "file": item.file or table, "group": item.group}
    line: dict[str, Any] = {key: value for key, value in where.items() if value}
    line["input"] = named([item.file, *item.inputs[1:]] if item.file else item.inputs, settings)
    answer = outcome.answer.text if outcome.answer else None
    line["answer"] = answer if settings.judge else answer and answer[:SHOWN]
    if outcome.problem:
        line["problem"] = outcome.problem
    if outcome.reply or not outcome.answer:
        line["reply"] = outcome.reply
    return line


def line(at: int, item: Item, outcome: Outcome, settings: Settings) -> dict[str, Any]:
    """An item's whole line in items.jsonl."""
    found = unmarked_line(at, item, outcome, settings) | {"label": item.label.text}
    if settings.classifies or settings.judge:
        found["correct"] = _is_right("accuracy", item, outcome, settings)
    if "exact_match" in settings.metrics:
        found["exact"] = _is_right("exact_match", item, outcome, settings)
    if "mae" in settings.metrics and (outcome.answer or settings.range):
        found["error"] = metrics.error(item.label, outcome.answer, settings.range)
    if outcome.judge_reply:
        found["judge"] = outcome.judge_reply
    return found


def _is_right(metric: str, item: Item, outcome: Outcome, settings: Settings) -> bool:
    if settings.judge:
        return outcome.passed is True
    is_right = metrics.is_correct if metric == "accuracy" else metrics.is_exact
    return is_right(item.label, outcome.answer)


def _each_metric(
    results: list[Result], settings: Settings
) -> Iterator[tuple[str, str, list[Result]]]:
    """Each declared metric's kind, its name, and the results that it covers."""
    groups: dict[str | None, list[Result]] = {name: [] for name in settings.groups}
    for result in results:
        groups.get(result[0].group, []).append(result)
    for kind in settings.metrics:
        yield kind, kind, results
        yield from ((kind, f"{kind}/{group}", some) for group, some in groups.items())


def scores(results: list[Result], settings: Settings) -> dict[str, float]:
    """Compute each metric that has items, for all of them and for each group, with intervals."""
    found: dict[str, float] = {}
    for kind, name, some in _each_metric(results, settings):
        if some and kind in SHARES:
            found |= metrics.share(name, [_is_right(kind, *result, settings) for result in some])
        elif some:
            pairs = [(item.label, outcome.answer) for item, outcome in some]
            estimate = metrics.score([kind], pairs, settings.range)
            found |= {name + key.removeprefix(kind): value for key, value in estimate.items()}
    return found


def counts(results: list[Result], settings: Settings) -> dict[str, dict[str, int]]:
    """Count a shard's right answers and items for each metric."""
    return {
        name: {"right": sum(_is_right(kind, *result, settings) for result in some), "of": len(some)}
        for kind, name, some in _each_metric(results, settings)
    }


def warnings(results: list[Result], labels: set[Key], settings: Settings) -> list[str]:
    """Word what the evaluator must know beside the score. These quote nothing of a reply."""
    said, total = [], len(results)
    answers = [outcome.answer for _, outcome in results if outcome.answer]
    invented = sum(answer.key not in labels for answer in answers)
    advice = (
        "Compare them in items.jsonl, then check `answer`, `answers` and `extract` in the plan."
    )
    if settings.judge or settings.metrics == ["mae"]:
        pass
    elif invented == len(answers):
        said.append(
            f"no answer was a label of the dataset, so the score may say nothing of the "
            f"model. {advice}"
        )
    elif invented and len(labels) * 2 <= total and settings.extract != "number":
        said.append(
            f"{invented} of {total} answers were no label of the dataset, and count as wrong. "
            f"{advice}"
        )
    problems = Counter((o.problem, o.answer is None) for _, o in results if o.problem)
    for (problem, unanswered), count in problems.most_common(5):
        state = "unanswered" if unanswered else "not graded"
        said.append(f"{count} of {total} items were {state}, and count as wrong: {problem}.")
    return said
