"""Asks the model about each item, in an order that it cannot predict, and notes its answers."""

import base64
import hashlib
import hmac
import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import choices, template, values
from .answers import SHOWN, NoAnswerInText, Reader, Unanswered
from .client import Client, require_success
from .item import Item
from .settings import Settings
from .values import Value


@dataclass(frozen=True, slots=True)
class Outcome:
    """The model's answer to one item, or why there is none."""

    answer: Value | None = None
    problem: str | None = None
    reply: str = ""
    replied: bool = False  # whether the reply had text where the plan expects it
    passed: bool | None = None  # the judge's grade, if it gave one
    judge_reply: str = ""


class Questions:
    """A whole dataset's items to score, numbered from 0, and what is sent for each."""

    def __init__(self, rows: list[Item], data: Path, settings: Settings) -> None:
        self._data, self._settings = data, settings
        self.labels = list({row.label.text: row.label for row in rows}.values())
        self.secret = _secret(rows, data)
        self.items: list[Item] = []
        self._examples: dict[str | None, str] = {}
        taken = Counter[str | None]()
        for row in rows:
            if taken[pool := self._pool(row)] < settings.shots:
                taken[pool] += 1
                self._examples[pool] = self._examples.get(pool, "") + self._example(row)
            else:
                self.items.append(row)

    def in_hidden_order(self, numbers: Iterable[int]) -> list[int]:
        """The same for one dataset, and unknown to whoever lacks any input or label of it."""
        return sorted(numbers, key=lambda at: hmac.digest(self.secret, b"%d" % at, "sha256"))

    def body(self, item: Item) -> bytes:
        """Return the request's body for an item."""
        settings = self._settings
        if settings.request is None:
            return (self._data / (item.file or "")).read_bytes()
        examples = self._examples.get(self._pool(item), "")
        request = template.fill(settings.request, self._inputs(item), settings, examples)
        return json.dumps(request).encode()

    def in_words(self, item: Item) -> Any:
        """Return what the model was asked, without examples, for a judge to read."""
        if self._settings.prompt:
            return template.prompt(self._inputs(item), self._settings)
        return named(self._inputs(item), self._settings)

    def _inputs(self, item: Item) -> list[Any]:
        if not item.file:
            return item.inputs
        content = (self._data / item.file).read_bytes()
        content = content if self._settings.files == "text" else base64.b64encode(content)
        return [content.decode("utf-8-sig"), *item.inputs[1:]]

    def _pool(self, item: Item) -> str | None:
        return item.group if item.group in self._settings.groups else None

    def _example(self, item: Item) -> str:
        """The item's prompt, and its label in the model's own word for it."""
        settings = self._settings
        words = (
            word
            for word, meaning in settings.answers.items()
            if values.value(meaning, settings.ignore_case).key == item.label.key
        )
        asked = template.prompt(self._inputs(item), settings)
        gap = "" if asked[-1:].isspace() else " "
        return f"{asked}{gap}{next(words, item.written.strip())}\n\n"


def named(inputs: list[Any], settings: Settings) -> Any:
    """Return the only input, or several by their columns' names."""
    return inputs[0] if len(inputs) == 1 else dict(zip(settings.inputs, inputs, strict=True))


def _secret(items: list[Item], data: Path) -> bytes:
    secret = hashlib.sha256()
    for item in items:
        secret.update(json.dumps([item.file, item.inputs, item.label.text]).encode())
        if item.file:
            with (data / item.file).open("rb") as file:
                secret.update(hashlib.file_digest(file, "sha256").digest())
    return secret.digest()


def needs_every_answer(settings: Settings) -> str | None:
    """Say why one unanswered item fails the run, if it does."""
    if settings.unanswered == "fail":
        return 'the plan says unanswered = "fail". Mend the cause above'
    if "mae" in settings.metrics and not settings.range:
        return "mae has no worst answer to put in its place. Set range = [LOW, HIGH]"
    return None


def ask(
    questions: Questions,
    numbers: Iterable[int],
    relay: str,
    settings: Settings,
    note: Callable[[int, Outcome], None],
) -> dict[int, Outcome]:
    """Ask about each of these items once. `note` is told of each outcome as it comes."""
    reader = Reader(settings, questions.labels)
    outcomes = dict.fromkeys(numbers, Outcome(problem="not asked, as the run had failed"))
    alone = threading.Lock()  # One parsed reply in memory at a time.

    def one(client: Client, at: int) -> bool:
        item, reply = questions.items[at], b""
        offered = choices.of(item.inputs, settings) if settings.choices else []
        try:
            status, reply = client.call(questions.body(item))
            require_success(status)
            with alone:
                outcome = Outcome(reader.answer(reply, offered), replied=True)
                if settings.extract:
                    outcome = Outcome(outcome.answer, None, reader.end_of(reply), True)
        except NoAnswerInText as problem:
            with alone:
                outcome = Outcome(None, str(problem), reader.end_of(reply), True)
        except Unanswered as problem:
            outcome = Outcome(None, str(problem), reply[:SHOWN].decode(errors="replace"))
        with alone:
            outcomes[at] = outcome
            note(at, outcome)
        return not (outcome.problem and needs_every_answer(settings))

    def connect() -> Client:
        return Client(relay, settings.route, settings.content_type)

    in_threads(questions.in_hidden_order(outcomes), connect, one, settings.concurrency)
    return outcomes


def in_threads(
    numbers: list[int],
    connect: Callable[[], Client],
    work: Callable[[Client, int], bool],
    threads: int,
) -> None:
    """Call `work` for each number, with its thread's own client, until it returns False."""
    waiting = deque(numbers)

    def take() -> int | None:
        try:
            return waiting.popleft()
        except IndexError:
            return None

    def loop() -> None:
        client = connect()
        try:
            while (at := take()) is not None and work(client, at):
                pass
        finally:
            waiting.clear()  # Whatever ends one thread early ends the others.
            client.close()

    with ThreadPoolExecutor(threads) as pool:
        for worker in [pool.submit(loop) for _ in range(threads)]:
            worker.result()
