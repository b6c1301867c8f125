"""A plan's `[harness.builtin]` table, and the settings that it gives the built-in harness."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from heldout.formats.base import Format, Label
from heldout.formats.plan import Bound

METRICS = ("accuracy", "macro_f1", "exact_match", "mae")
_ENDS = ("_low", "_high")
_PLACEHOLDER = re.compile(r'\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+?)(?::(number|json))?\}')
_MAX_SETTINGS = 32_000  # They travel in one environment variable.

Doubt = Literal[
    "first-row",
    "last-row",
    "swapped",
    "label-in-input",
    "missing",
    "equal-numbers",
    "answers",
    "notes",
    "dot-folders",
]
Node = list[Any]  # a parsed request, as `heldout_node.harness.template` describes it


def _fold(name: str) -> str:
    """Column names match as they do in the table's header."""
    return re.sub(r"[\s_-]+", " ", name.strip().casefold())


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _spelled(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


class Builtin(Format):
    input: Annotated[list[Label], BeforeValidator(_listed)] = []
    label: Label | None = None
    file: Label | None = None
    files: Literal["raw", "base64", "text"] | None = None
    columns: list[Label] | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    quotes: bool | None = None
    encoding: Label | None = None
    decimal: Literal[".", ","] | None = None
    route: Label | None = None
    request: Any = None
    content_type: Annotated[str, Field(pattern=r"^[!-~][ -~]*$", max_length=200)] | None = None
    answer: Annotated[str, BeforeValidator(_spelled)] | None = None
    answers: dict[str, Annotated[str, BeforeValidator(_spelled)]] = {}
    ignore_case: bool | None = None
    range: Annotated[list[Bound], Field(min_length=2, max_length=2)] | None = None
    unanswered: Literal["wrong", "fail"] = "wrong"
    concurrency: Annotated[int, Field(ge=1, le=64)] = 1
    accept: list[Doubt] = []

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError('no such encoding; write it like "cp1252"') from None
        return name

    @field_validator("answer")
    @classmethod
    def _dotted(cls, path: str | None) -> str | None:
        if path and (not all(path.split(".")) or re.search(r"\[-?\d+\]|^\$\.", path)):
            raise ValueError('write keys and indexes between dots, like "choices.0.text"')
        return path

    @field_validator("range")
    @classmethod
    def _ordered(cls, span: list[float] | None) -> list[float] | None:
        if span and span[0] >= span[1]:
            raise ValueError("write the lowest answer, then the highest")
        return span

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.input or self.label or self.file or self.columns or not self.files:
            self._check_columns()
        if self.files == "raw" and (self.request is not None or len(self.input) > 1):
            raise ValueError(
                'files = "raw" sends one file and nothing else; to put it in a request, set '
                'files = "base64" or "text"'
            )
        if self.request is not None:
            self._parse(self.request)
        return self

    def _check_columns(self) -> None:
        if not (self.input and self.label):
            raise ValueError(
                'name the table\'s columns, like input = "text" and label = "label"; or, for one '
                'subfolder a label, give neither and set files = "raw", "base64" or "text"'
            )
        if _fold(self.label) in map(_fold, self.input):
            raise ValueError(f"the label {self.label!r} would reach the model; take it off `input`")
        for key, names in (("input", self.input), ("columns", self.columns or [])):
            if len(set(map(_fold, names))) < len(names):
                raise ValueError(f"`{key}` names a column twice; remove one")
        for name in [*self.input, self.label]:
            if self.columns is not None and _fold(name) not in map(_fold, self.columns):
                raise ValueError(f"`columns` lacks {name!r}; name all the columns, in order")

    def metrics(self, typed: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The plan's `[metrics.*]` tables with default bounds, and each interval's two ends."""
        declared = {}
        for name, table in (typed or {"accuracy": {}}).items():
            if name not in METRICS:
                raise ValueError(
                    f"the built-in harness has no metric {name!r}; choose among "
                    f"{', '.join(METRICS)} (each brings its own _low and _high)"
                )
            if not isinstance(table, dict):
                raise ValueError(f"metrics.{name} should be a table, written [metrics.{name}]")
            if name == "mae" and "max" not in table:
                raise ValueError("metrics.mae needs `max`, the largest error to report; add it")
            for end in ("", *_ENDS):
                declared[name + end] = {"min": 0, "max": 1} | table
        return declared

    def settings(
        self, routes: list[str], protocol: str | None, model_name: str | None, metrics: list[str]
    ) -> dict[str, Any]:
        """The JSON for `$HELDOUT_BUILTIN`. `metrics` may include the intervals' names."""
        route, raw = self._route(routes), self.files == "raw"
        request = self.request
        if request is None and not raw:
            request = self._usual_request(protocol, route, model_name)
        settings = self.model_dump(exclude={"input", "request"}) | {
            "inputs": self._inputs,
            "route": route,
            "request": None if raw else self._parse(request),
            "content_type": self.content_type or f"application/{'octet-stream' if raw else 'json'}",
            "answer": _usual_answer(protocol, route) if self.answer is None else self.answer,
            "metrics": [name for name in METRICS if name in metrics],
        }
        if self.range and "mae" not in metrics:
            raise ValueError("`range` is for mae alone; remove it, or add [metrics.mae]")
        if len(json.dumps(settings)) > _MAX_SETTINGS:
            raise ValueError(f"`request` and `answers` take over {_MAX_SETTINGS} bytes; cut them")
        return settings

    @property
    def _inputs(self) -> list[str]:
        return self.input or ["input"]

    def _route(self, routes: list[str]) -> str:
        if self.route is None:
            for route in routes:
                if route.startswith("POST "):
                    return route
            raise ValueError("the plan admits no POST route; add one to model.routes")
        route = f"POST {self.route}" if self.route.startswith("/") else self.route
        if route not in routes:
            raise ValueError(f"the plan does not admit {route!r}; use one of {', '.join(routes)}")
        return route

    def _usual_request(self, protocol: str | None, route: str, model_name: str | None) -> Any:
        names, several = self._inputs, len(self._inputs) > 1
        if protocol == "openai" and route.endswith("/completions"):
            text = "\n".join(f"{name}: {{{name}}}" for name in names) if several else "{input}"
            chat = {"messages": [{"role": "user", "content": text}]}
            asked = chat if route.endswith("/chat/completions") else {"prompt": text}
            return {**({"model": model_name} if model_name else {}), **asked, "temperature": 0}
        row = [f"{{{name}:number}}" for name in names]
        if protocol == "kserve":
            numbers = {"shape": [1, len(names)], "datatype": "FP64", "data": row}
            words = {"shape": [1], "datatype": "BYTES", "data": ["{input}"]}
            return {"inputs": [{"name": "input-0", **(numbers if several else words)}]}
        if protocol == "mlflow":
            frame = {"dataframe_split": {"columns": names, "data": [row]}}
            return frame if several else {"inputs": ["{input}"]}
        raise ValueError('`request` is missing; add it, like request = { text = "{input}" }')

    def _parse(self, request: Any) -> Node:
        parser = _Parser(self._inputs, self.label)
        node = parser.parse(request)
        for at, name in enumerate(self._inputs):
            if at not in parser.used:
                raise ValueError(f'`request` never sends {name!r}; put "{{{name}}}" in it')
        if self.files and "number" in parser.used[0]:
            raise ValueError("a file is not a number; remove :number from its placeholder")
        return node


def _usual_answer(protocol: str | None, route: str) -> str:
    if protocol == "openai" and route.endswith("/completions"):
        chat = route.endswith("/chat/completions")
        return "choices.0.message.content" if chat else "choices.0.text"
    if protocol in ("kserve", "mlflow"):
        return "outputs.0.data.0" if protocol == "kserve" else "predictions.0"
    raise ValueError(
        '`answer` is missing; add its path in the reply, like answer = "0.label", or answer = "" '
        "for the whole reply"
    )


class _Parser:
    """Turns placeholders into positions among the inputs, so that no other column can be sent."""

    def __init__(self, inputs: list[str], label: str | None) -> None:
        self._inputs, self._label = [_fold(name) for name in inputs], label
        self.used: dict[int, set[str]] = {}

    def parse(self, value: Any) -> Node:
        if isinstance(value, dict):
            if any(_PLACEHOLDER.search(key) for key in value):
                raise ValueError("`request` has a placeholder in a key; move it to a value")
            return ["object", {key: self.parse(child) for key, child in value.items()}]
        if isinstance(value, list):
            return ["list", [self.parse(child) for child in value]]
        if isinstance(value, str):
            return self._text(value)
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"`request` holds {value}, which JSON lacks; quote it") from None
        return ["value", value]

    def _text(self, text: str) -> Node:
        if re.match(r'\s*\[?\s*\{\s*".*[}\]]\s*$', text, re.DOTALL) and _PLACEHOLDER.search(text):
            raise ValueError('write `request` as TOML, not JSON in quotes: { text = "{input}" }')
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
        if _fold(name) in self._inputs:
            at = self._inputs.index(_fold(name))
            self.used.setdefault(at, set()).add(kind)
            return ["cell", at, kind]
        if name == "input":
            cells = [self._cell(column, kind) for column in self._inputs]
            return cells[0] if len(cells) == 1 else ["list", cells]
        if self._label and _fold(name) == _fold(self._label):
            raise ValueError(f"the label {name!r} would reach the model; take it out of `request`")
        raise ValueError(
            f"`request` has {{{name}}}, which is no input; add that column to `input`, or write "
            f"{{{{{name}}}}} to send the braces as text"
        )
