"""Finds the answer in a reply. The model is hostile: a reply is an answer or it is unanswered."""

import json
import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from . import extract, values
from .settings import Settings
from .values import Value

SHOWN = 200  # characters of an answer or a reply, so that no model can fill /out
LONGEST_JUDGED = 20_000  # characters


class Unanswered(Exception):
    """Raised when a reply gives no usable answer. Its message quotes nothing of the reply."""


class NoAnswerInText(Unanswered):
    """The reply is as the plan expects it, but its text holds no answer."""


def letter(text: str) -> str | None:
    """Return the capital of a label such as `b` or `(B)`, or None if it is no letter."""
    found = re.fullmatch(r"\(?([A-Za-z])[.)]?", text.strip())
    return found[1].upper() if found else None


class Reader:
    """Reads answers out of replies. It knows all the dataset's labels, and never an item's own."""

    def __init__(self, settings: Settings, labels: Iterable[Value]) -> None:
        self._settings = settings
        self._labels = {label.text: label for label in labels}
        self._words = [*self._labels, *settings.answers]
        self._letters = {found: word for word in self._words if (found := letter(word))}
        # Room for any other spelling of a label: more digits, or accents written apart.
        self._longest = SHOWN + 4 * max(map(len, self._words))
        self._meanings = {self._value(w).key: self._value(m) for w, m in settings.answers.items()}
        self._tagged_labels = any(extract.without_reasoning(w) != w for w in self._words)

    def answer(self, body: bytes, choices: Sequence[str] = ()) -> Value:
        """Return the answer in a reply's body, mapped by `answers`, or raise `Unanswered`.

        `choices` are the texts of the item's choices, if the plan names them.
        """
        if not (whole := text_at(body, self._settings.answer).strip()):
            raise Unanswered("the answer is empty")
        text = self._within(whole, choices)
        if self._settings.judge and len(text) > LONGEST_JUDGED:
            raise NoAnswerInText(f"the answer has over {LONGEST_JUDGED} characters to judge")
        if self._settings.judge:
            return Value(text, text)
        if len(text) > self._longest:
            # Too long to be right. Memory is spared, and the cut cannot make it right.
            text = text[: self._longest] + "\N{HORIZONTAL ELLIPSIS}"
        said = self._value(text)
        answer = self._meanings.get(said.key, said)
        if not answer.text:
            raise Unanswered("the answer is empty")
        if "mae" in self._settings.metrics and answer.number is None:
            raise Unanswered("the answer is not a usable number")
        return answer

    def end_of(self, body: bytes) -> str:
        """Return the end of a reply's text, where a chat model mostly puts its answer."""
        return text_at(body, self._settings.answer).strip()[-SHOWN:]

    def _within(self, text: str, choices: Sequence[str]) -> str:
        rule = self._settings.extract
        if rule is None:
            if found := text if self._tagged_labels else extract.without_reasoning(text).strip():
                return found
            raise NoAnswerInText("the reply is all reasoning, perhaps cut short by max_tokens")
        known = self._words
        if rule == "choice":
            count = len(choices) or ascii_uppercase.index(max(["D", *self._letters])) + 1
            known = list(ascii_uppercase[:count])
        mark = self._settings.decimal or "."
        found = (extract.extract(text, rule, known, mark, choices) or "").strip()
        if not found:
            raise NoAnswerInText("`extract` finds no single answer in the reply")
        return self._letters.get(found, found) if rule == "choice" else found

    def _value(self, text: str) -> Value:
        """A model may write a decimal point where the table has commas, as JSON does."""
        settings = self._settings
        said = values.value(text, settings.ignore_case)
        if settings.decimal == ",":
            as_table = values.value(text, settings.ignore_case, ",")
            if as_table.number is not None and ("," in text or settings.extract == "number"):
                return as_table
        return self._labels.get(said.text, said)


def text_at(body: bytes, path: str) -> str:
    """Return the text, number or boolean at a path in a JSON reply, or raise `Unanswered`."""
    found = _find(body, path)
    if not isinstance(found, str | bool):
        raise Unanswered("what `answer` leads to is null, a list or an object")
    return values.as_text(found)


def _find(body: bytes, path: str) -> Any:
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Unanswered("the reply is not UTF-8") from None
    try:
        # Numbers stay as they were written, so none can overflow.
        found = json.loads(text, parse_int=str, parse_float=str, parse_constant=values.no_constant)
    except (ValueError, RecursionError):
        if not path:
            return text
        raise Unanswered("the reply is not JSON") from None
    for step in path.split(".") if path else []:
        index = int(step) if re.fullmatch(r"-?[0-9]{1,9}", step) else None
        if isinstance(found, dict) and step in found:
            found = found[step]
        elif isinstance(found, list) and index is not None and -len(found) <= index < len(found):
            found = found[index]
        else:
            raise Unanswered(f"the reply has no {step!r}, which answer = {path!r} needs")
    return found
