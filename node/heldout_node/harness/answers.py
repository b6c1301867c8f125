"""Finds the answer in a reply. The model is hostile: a reply is an answer or it is unanswered."""

import json
import re
from typing import Any

from . import values
from .settings import Settings
from .values import Value


class Unanswered(Exception):
    """Raised when a reply gives no usable answer. Its message quotes nothing of the reply."""


class Reader:
    """Reads answers out of replies. One longer than `longest` characters is cut short."""

    def __init__(self, settings: Settings, longest: int) -> None:
        self._settings = settings
        self._longest = longest
        self._meanings = {self._value(w).key: self._value(m) for w, m in settings.answers.items()}

    def answer(self, body: bytes) -> Value:
        """Return the answer in a reply's body, mapped by `answers`, or raise `Unanswered`."""
        found = self._find(body)
        if not isinstance(found, str | bool):
            raise Unanswered("what `answer` leads to is null, a list or an object")
        text = values.as_text(found).strip()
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

    def _value(self, text: str) -> Value:
        return values.value(text, self._settings.ignore_case)

    def _find(self, body: bytes) -> Any:
        path = self._settings.answer
        try:
            text = body.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise Unanswered("the reply is not UTF-8") from None
        try:
            # Numbers stay as they were written, so none can overflow.
            found = json.loads(
                text, parse_int=str, parse_float=str, parse_constant=values.no_constant
            )
        except (ValueError, RecursionError):
            if not path:
                return text
            raise Unanswered("the reply is not JSON") from None
        for step in path.split(".") if path else []:
            index = int(step) if re.fullmatch(r"-?[0-9]{1,9}", step) else None
            if isinstance(found, dict) and step in found:
                found = found[step]
            elif (
                isinstance(found, list) and index is not None and -len(found) <= index < len(found)
            ):
                found = found[index]
            else:
                raise Unanswered(f"the reply has no {step!r}, which answer = {path!r} needs")
        return found
