"""One evaluation: read the items, ask the model in a hidden order, then score and write."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from . import asking, dataset, judge, results
from .answers import SHOWN
from .asking import Outcome, Questions
from .results import Result
from .settings import DatasetError, Settings
from .values import Key

_LOG_SECONDS = 30


def main() -> None:
    """Run the evaluation that $HELDOUT_BUILTIN describes."""
    given = os.environ
    if "HELDOUT_BUILTIN" not in given:
        sys.exit("This harness has no settings. Write [harness.builtin] in place of harness.image.")
    settings = Settings(**json.loads(given["HELDOUT_BUILTIN"]))
    shard = None
    if "HELDOUT_SHARD" in given:
        shard = int(given["HELDOUT_SHARD"]), int(given["HELDOUT_SHARDS"])
    judge_relay = given[judge.variable(settings)] if settings.judge else ""
    try:
        evaluate(
            settings, Path("/data"), Path("/out"), given["HELDOUT_RELAY_SOCKET"], judge_relay, shard
        )
    except DatasetError as mistake:
        sys.exit(f"No score: {mistake}")


def evaluate(
    settings: Settings,
    data: Path,
    out: Path,
    relay: str,
    judge_relay: str = "",
    shard: tuple[int, int] | None = None,
) -> None:
    """Ask the model about each item in `data`, and write the answers and metrics to `out`.

    `shard` is this shard's number, from 1, and how many there are.
    """
    if shard and (others := [name for name in settings.metrics if name not in results.SHARES]):
        raise DatasetError(f"{others[0]} cannot be combined across shards. Run without --shards.")
    questions = Questions(dataset.read(settings, _walk(data)), data, settings)
    number, total = shard or (1, 1)
    numbers = range(number - 1, len(questions.items), total)
    with _lines(out / "items.jsonl") as file:
        progress = _Progress(questions, len(numbers), file, settings)
        outcomes = asking.ask(questions, numbers, relay, settings, progress.note)
    # Answers meet labels only now, so the timing of calls says nothing of which were right.
    if settings.judge:
        _log("asking the judge")
        judge.grade(questions, outcomes, judge_relay, settings)
    with _lines(out / "items.new") as file:
        for at, outcome in outcomes.items():
            _write_line(results.line(at, questions.items[at], outcome, settings), file)
    (out / "items.new").replace(out / "items.jsonl")  # Being killed meanwhile loses no answer.
    found = [(questions.items[at], outcome) for at, outcome in outcomes.items()]
    labels = {label.key for label in questions.labels}
    warnings = results.warnings(found, labels, settings)
    (out / "summary.json").write_text(json.dumps({"warnings": warnings}))
    _report(found, labels, settings)
    _require_answers(list(outcomes.values()), settings, whole=shard is None)
    scores = results.scores(found, settings)
    (out / "metrics.json").write_text(json.dumps(scores))
    if shard:
        (out / "counts.json").write_text(json.dumps(results.counts(found, settings)))
    _log(json.dumps(scores))
    for warning in warnings:
        _log(f"Warning: {warning}")


def _walk(data: Path) -> Iterator[tuple[str, BinaryIO]]:
    for folder, _, names in os.walk(data):
        for name in names:
            with Path(folder, name).open("rb") as file:
                yield Path(folder, name).relative_to(data).as_posix(), file


def _log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _lines(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def _write_line(line: dict[str, Any], file: TextIO) -> None:
    file.write(json.dumps(line, ensure_ascii=False) + "\n")


class _Progress:
    """Writes each answer as it comes, since a run that is out of time is killed without notice."""

    def __init__(self, questions: Questions, total: int, file: TextIO, settings: Settings) -> None:
        self._items, self._total, self._file, self._settings = (
            questions.items,
            total,
            file,
            settings,
        )
        self._done = self._unanswered = 0
        self._logged = time.monotonic()
        _log(f"asking about {total} items; each answer is added to items.jsonl as it comes")

    def note(self, at: int, outcome: Outcome) -> None:
        _write_line(results.unmarked_line(at, self._items[at], outcome, self._settings), self._file)
        self._file.flush()
        self._done += 1
        self._unanswered += outcome.answer is None
        if self._done.bit_count() == 1 or time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            _log(f"asked about {self._done} of {self._total}, with {self._unanswered} unanswered")


def _report(found: list[Result], labels: set[Key], settings: Settings) -> None:
    """Log the causes of lost items, with samples of the replies."""
    outcomes = [outcome for _, outcome in found]
    answers = [outcome.answer for outcome in outcomes if outcome.answer]
    _log(f"{len(answers)} of {len(outcomes)} items answered")
    replies = {outcome.problem: outcome.judge_reply or outcome.reply for outcome in outcomes}
    for problem, count in Counter(o.problem for o in outcomes if o.problem).most_common(10):
        example = f"; one had {replies[problem]!a}" if replies[problem] else ""
        _log(f"{count} unanswered: {problem}{example}")
    if settings.classifies and (invented := [a for a in answers if a.key not in labels]):
        _log(
            f"{len(invented)} answers are no label of the dataset, such as "
            f"{invented[0].text[:SHOWN]!a}. `answers` maps the model's words to labels."
        )


def _require_answers(outcomes: list[Outcome], settings: Settings, whole: bool) -> None:
    """End the run if it can have no score. One shard may lose all of its few items."""
    if any(o.problem for o in outcomes) and (why := asking.needs_every_answer(settings)):
        raise DatasetError(f"an item is unanswered, and {why}.")
    if whole and not any(outcome.replied for outcome in outcomes):
        raise DatasetError(
            "no item was answered. Check `route`, `request` and `answer` in the plan."
        )
    asked = [outcome for outcome in outcomes if settings.judge and outcome.answer]
    if whole and asked and all(outcome.passed is None for outcome in asked):
        raise DatasetError("the judge graded no answer. See its replies in items.jsonl.")
