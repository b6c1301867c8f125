"""Parses the built-in harness's `request` and `prompt`, whose texts hold placeholders."""

import json
import re
from typing import Any

_PLACEHOLDER = re.compile(r'\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+?)(?::(number|json))?\}')

Node = list[Any]  # a parsed request, as `heldout_node.harness.template` describes it


def fold(name: str) -> str:
    """Column names match as they do in the table's header."""
    return re.sub(r"[\s_-]+", " ", name.strip().casefold())


class Parser:
    """Turns placeholders into positions among the inputs, so that no other column can be sent."""

    def __init__(self, key: str, inputs: list[str], label: str | None) -> None:
        self._inputs, self._label = [fold(name) for name in inputs], label
        self._key = key
        self.used: dict[int, set[str]] = {}
        self.special: dict[str, dict[int, set[str]]] = {}  # placeholders of ours, and their inputs
        self.special_used: set[str] = set()
        self.aliases: dict[str, str] = {}

    def parse(self, value: Any) -> Node:
        if isinstance(value, dict):
            if any(_PLACEHOLDER.search(key) for key in value):
                raise ValueError("`request` has a placeholder in a key; move it to a value")
            return ["object", {key: self.parse(child) for key, child in value.items()}]
        if isinstance(value, list):
            return ["list", [self.parse(child) for child in value]]
        if isinstance(value, str):
            return self._string(value)
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"`request` holds {value}, which JSON lacks; quote it") from None
        return ["value", value]

    def _string(self, text: str) -> Node:
        if re.match(r'\s*\[?\s*\{\s*".*[}\]]\s*$', text, re.DOTALL) and _PLACEHOLDER.search(text):
            raise ValueError('write `request` as TOML, not JSON in quotes: { text = "{input}" }')
        return self.text(text)

    def text(self, text: str) -> Node:
        parts: list[Node] = []
        at = 0
        for match in _PLACEHOLDER.finditer(text):
            escaped, name, kind = match.groups()
            part = ["value", escaped] if escaped else self._cell(name, kind or "text")
            if match[0] == text:
                return part
            if part[0] == "list":
                raise ValueError('"{input}" is a list of columns; within a text, name each column')
            parts += [["value", text[at : match.start()]], part]
            at = match.end()
        return ["join", [*parts, ["value", text[at:]]]] if parts else ["value", text]

    def _cell(self, name: str, kind: str) -> Node:
        if name in self.special:
            self.special_used.add(name)
            for at, kinds in self.special[name].items():
                self.used.setdefault(at, set()).update(kinds)
            return [name, None]
        if fold(name) in self._inputs:
            at = self._inputs.index(fold(name))
            self.used.setdefault(at, set()).add(kind)
            return ["cell", at, kind]
        if name in self.aliases:
            return self._cell(self.aliases[name], kind)
        if name == "input":
            cells = [self._cell(column, kind) for column in self._inputs]
            return cells[0] if len(cells) == 1 else ["list", cells]
        if self._label and fold(name) == fold(self._label):
            raise ValueError(
                f"the label {name!r} would reach the model; take it out of `{self._key}`"
            )
        raise ValueError(
            f"`{self._key}` has {{{name}}}, which is no input; add that column to `input`, or "
            f"write {{{{{name}}}}} to send the braces as text"
        )
