"""One evaluation: read the items, ask the model in a hidden order, then score and write."""

import base64
import hashlib
import hmac
import json
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from . import dataset, metrics, template
from .answers import Reader, Unanswered
from .client import Client, require_success
from .item import Item
from .settings import DatasetError, Settings
from .values import Value

_SHOWN = 200  # characters of an answer or a reply, so that no model can fill /out


@dataclass(frozen=True, slots=True)
class Outcome:
    """The model's answer to one item, or why there is none."""

    answer: Value | None = None
    problem: str | None = None
    reply: str = ""


def main() -> None:
    """Run the evaluation that $HELDOUT_BUILTIN describes."""
    if "HELDOUT_BUILTIN" not in os.environ:
        sys.exit("This harness has no settings. Write [harness.builtin] in place of harness.image.")
    settings = Settings(**json.loads(os.environ["HELDOUT_BUILTIN"]))
    try:
        evaluate(settings, Path("/data"), Path("/out"), os.environ["HELDOUT_RELAY_SOCKET"])
    except DatasetError as mistake:
        sys.exit(f"No score: {mistake}")


def evaluate(settings: Settings, data: Path, out: Path, relay: str) -> None:
    """Ask the model about each item in `data`, and write the answers and metrics to `out`."""
    items = dataset.read(settings, _walk(data))
    outcomes = _Survey(settings, items, data, relay).run()
    # Answers meet labels only now, so the timing of calls says nothing of which were right.
    with (out / "items.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
        for item, outcome in zip(items, outcomes, strict=True):
            print(json.dumps(_result(item, outcome, settings), ensure_ascii=False), file=file)
    _report(items, outcomes, settings)
    pairs = [(item.label, outcome.answer) for item, outcome in zip(items, outcomes, strict=True)]
    scores = metrics.score(settings.metrics, pairs, settings.range)
    print(json.dumps(scores), file=sys.stderr)
    (out / "metrics.json").write_text(json.dumps(scores))
    labels = {item.label.key for item in items}
    if settings.metrics != ["mae"] and not any(a and a.key in labels for _, a in pairs):
        print(
            "Warning: no answer was a label of the dataset, so the score may say nothing of the "
            "model. Compare them in items.jsonl, then check `answer` and `answers` in the plan.",
            file=sys.stderr,
        )


def _walk(data: Path) -> Iterator[tuple[str, BinaryIO]]:
    for folder, _, names in os.walk(data):
        for name in names:
            with Path(folder, name).open("rb") as file:
                yield Path(folder, name).relative_to(data).as_posix(), file


def _hidden_order(items: list[Item], data: Path) -> list[int]:
    """The same for one dataset, and unknown to whoever lacks any input or label of it."""
    secret = hashlib.sha256()
    for item in items:
        secret.update(json.dumps([item.file, item.inputs, item.label.text]).encode())
        if item.file:
            with (data / item.file).open("rb") as file:
                secret.update(hashlib.file_digest(file, "sha256").digest())
    key = secret.digest()
    return sorted(range(len(items)), key=lambda at: hmac.digest(key, b"%d" % at, "sha256"))


def _needs_every_answer(settings: Settings) -> str | None:
    if settings.unanswered == "fail":
        return 'the plan says unanswered = "fail". Mend the cause above'
    if "mae" in settings.metrics and not settings.range:
        return "mae has no worst answer to put in its place. Set range = [LOW, HIGH]"
    return None


class _Survey:
    """Asks about each item once, from `concurrency` threads."""

    def __init__(self, settings: Settings, items: list[Item], data: Path, relay: str) -> None:
        self._settings, self._items, self._data, self._relay = settings, items, data, relay
        texts = [*settings.answers, *(item.label.text for item in items)]
        # Room for any other spelling of a label: more digits, or accents written apart.
        self._reader = Reader(settings, _SHOWN + 4 * max(map(len, texts)))
        self._waiting = deque(_hidden_order(items, data))
        self._outcomes = [Outcome(problem="not asked, as the run had failed")] * len(items)
        self._parsing = threading.Lock()  # One parsed reply in memory at a time.

    def run(self) -> list[Outcome]:
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            for worker in [pool.submit(self._work) for _ in range(self._settings.concurrency)]:
                worker.result()
        return self._outcomes

    def _work(self) -> None:
        client = Client(self._relay, self._settings)
        try:
            while (at := self._next()) is not None:
                outcome = self._outcomes[at] = self._ask(client, self._items[at])
                if outcome.problem and _needs_every_answer(self._settings):
                    return
        finally:
            self._waiting.clear()  # Whatever ends one thread early ends the others.
            client.close()

    def _next(self) -> int | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _ask(self, client: Client, item: Item) -> Outcome:
        reply = b""
        try:
            status, reply = client.call(self._body(item))
            require_success(status)
            with self._parsing:
                return Outcome(self._reader.answer(reply))
        except Unanswered as problem:
            return Outcome(None, str(problem), reply[:_SHOWN].decode(errors="replace"))

    def _body(self, item: Item) -> bytes:
        settings, inputs = self._settings, item.inputs
        content = (self._data / item.file).read_bytes() if item.file else b""
        if settings.request is None:
            return content
        if item.file:
            content = content if settings.files == "text" else base64.b64encode(content)
            inputs = [content.decode("utf-8-sig"), *inputs[1:]]
        return json.dumps(template.fill(settings.request, inputs, settings)).encode()


def _result(item: Item, outcome: Outcome, settings: Settings) -> dict[str, Any]:
    label, answer = item.label, outcome.answer
    result: dict[str, Any] = {k: v for k, v in (("line", item.line), ("file", item.file)) if v}
    result |= {"label": label.text, "answer": answer.text[:_SHOWN] if answer else None}
    if settings.classifies:
        result["correct"] = metrics.is_correct(label, answer)
    if "exact_match" in settings.metrics:
        result["exact"] = metrics.is_exact(label, answer)
    if "mae" in settings.metrics and (answer or settings.range):
        result["error"] = metrics.error(label, answer, settings.range)
    if outcome.problem:
        result |= {"problem": outcome.problem, "reply": outcome.reply}
    return result


def _report(items: list[Item], outcomes: list[Outcome], settings: Settings) -> None:
    """Write the log, and end the run if it can have no score."""
    answers = [outcome.answer for outcome in outcomes if outcome.answer]
    print(f"{len(answers)} of {len(items)} items answered", file=sys.stderr)
    replies = {outcome.problem: outcome.reply for outcome in outcomes}
    for problem, count in Counter(o.problem for o in outcomes if o.problem).most_common(10):
        example = f"; one began {replies[problem]!a}" if replies[problem] else ""
        print(f"{count} unanswered: {problem}{example}", file=sys.stderr)
    labels = {item.label.key for item in items}
    if settings.classifies and (invented := [a for a in answers if a.key not in labels]):
        print(
            f"{len(invented)} answers are no label of the dataset, such as "
            f"{invented[0].text[:_SHOWN]!a}. `answers` maps the model's words to labels.",
            file=sys.stderr,
        )
    if len(answers) < len(items) and (why := _needs_every_answer(settings)):
        raise DatasetError(f"an item is unanswered, and {why}.")
    if not answers:
        raise DatasetError(
            "no item was answered. Check `route`, `request` and `answer` in the plan."
        )
