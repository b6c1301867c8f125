"""A plan's `[harness.builtin]` table, and the settings that it gives the built-in harness."""

import json
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from heldout.config.builtin_template import Node, Parser, fold
from heldout.formats.base import Format, Label
from heldout.formats.plan import MOST_METRICS, Bound

METRICS = ("accuracy", "macro_f1", "exact_match", "mae")
_ENDS = ("_low", "_high")
_MAX_SETTINGS = 32_000  # They travel in one environment variable.
_BY_FILE = "{file}"
# These are left out of the settings unless they are used, so that older plans keep their digests.
_LATER = ("sheet", "skip_labels", "extract", "choice_label", "shots", "group", "groups")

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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _spelled(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


Spelled = Annotated[str, BeforeValidator(_spelled)]


class Served(NamedTuple):
    """What the settings need to know of a service."""

    routes: list[str]
    name: str | None  # what its server calls the model


class Judge(Format):
    service: Label
    rubric: Annotated[str, Field(pattern=r"\S")]
    max_tokens: Annotated[int, Field(ge=16)] | None = None

    def settings(self, services: dict[str, Served]) -> dict[str, Any]:
        if (served := services.get(self.service)) is None:
            raise ValueError(f"the judge's service is missing; add [services.{self.service}]")
        chats = [r for r in served.routes if re.fullmatch(r"POST .*/chat/completions", r)]
        if not chats:
            raise ValueError(
                f'a judge needs a chat route; give services.{self.service} protocol = "openai"'
            )
        request = {"model": served.name, "temperature": 0, "max_tokens": self.max_tokens}
        return {
            "service": self.service,
            "route": chats[0],
            "rubric": self.rubric,
            "request": {key: value for key, value in request.items() if value is not None},
        }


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
    answer: Spelled | None = None
    answers: dict[str, Spelled] = {}
    ignore_case: bool | None = None
    range: Annotated[list[Bound], Field(min_length=2, max_length=2)] | None = None
    unanswered: Literal["wrong", "fail"] = "wrong"
    concurrency: Annotated[int, Field(ge=1, le=64)] = 1
    accept: list[Doubt] = []
    sheet: Label | None = None
    skip_labels: list[Spelled] = []
    extract: Any = None
    prompt: str | None = None
    choices: Annotated[list[Label], BeforeValidator(_listed)] = []
    choice_label: Literal["letter", "from-0", "from-1", "text"] = "letter"
    shots: Annotated[int, Field(ge=0, le=100)] = 0
    group: Label | None = None
    groups: list[Annotated[Label, BeforeValidator(_spelled)]] = []
    judge: Judge | None = None

    @field_validator("extract")
    @classmethod
    def _known_rule(cls, rule: Any) -> Any:
        if rule in (None, "choice", "number", "contains"):
            return rule
        pattern = rule.get("regex") if isinstance(rule, dict) and len(rule) == 1 else None
        like = "{ regex = 'Answer: (\\w+)' }"
        if not isinstance(pattern, str):
            raise ValueError(f'write "choice", "number", "contains", or a pattern like {like}')
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError) as error:
            raise ValueError(f"the regex is wrong ({error}); write it like {like}") from None
        if not groups:
            raise ValueError(f"the regex needs brackets around the answer, like {like}")
        return rule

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
        of_table = self.input or self.label or self.file or self.columns or self.choices
        if of_table or self.group or self.sheet or not self.files:
            self._check_columns()
        self._check_groups()
        self._check_prompt()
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
        if fold(self.label) in map(fold, self._inputs):
            raise ValueError(f"the label {self.label!r} would reach the model; take it off `input`")
        lists = {"input": self.input, "columns": self.columns or [], "choices": self.choices}
        for key, names in lists.items():
            if len(set(map(fold, names))) < len(names):
                raise ValueError(f"`{key}` names a column twice; remove one")
        group = [self.group] if self.group and self.group != _BY_FILE else []
        for name in [*self._inputs, *group, self.label]:
            if self.columns is not None and fold(name) not in map(fold, self.columns):
                raise ValueError(f"`columns` lacks {name!r}; name all the columns, in order")

    def _check_groups(self) -> None:
        if bool(self.group) != bool(self.groups):
            raise ValueError(
                '`group` and `groups` go together, like group = "subject" and groups = ["law", '
                '"art"]; the values become public, in the names of metrics'
            )
        names = [name + end for name in self.groups for end in ("", *_ENDS)]
        if len(set(names)) < len(names):
            raise ValueError("`groups` has a value twice, or both X and X_low or X_high; drop one")
        if too_long := [name for name in self.groups if len(name) > 80]:
            raise ValueError(f"the group {too_long[0]!r} has over 80 characters; shorten it")

    def _check_prompt(self) -> None:
        if self.files and (self.shots or self.choices or self.judge) and self.files != "text":
            raise ValueError('`shots`, `choices` and a judge need text; set files = "text"')
        if self.files == "raw" and self.prompt:
            raise ValueError('files = "raw" sends one file and nothing else; remove `prompt`')
        if self.shots and not self.label:
            raise ValueError("`shots` takes a table's first rows; list the files in a table")
        if self.choice_label != "letter" and not self.choices:
            raise ValueError("`choice_label` needs `choices`; name the choices' columns")
        if self.choices and self.extract in ("number", "contains"):
            raise ValueError("with `choices` the answer is a letter; remove `extract`")
        if self.judge and (self.answers or self.extract in ("choice", "contains")):
            raise ValueError("a judge reads the answer itself; remove `answers` and `extract`")
        self._prompt()

    def metrics(self, typed: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The plan's `[metrics.*]` tables with default bounds, each group's, and the intervals."""
        declared = {}
        for name, table in (typed or {"accuracy": {}}).items():
            kind, _, group = name.partition("/")
            if kind in typed and group in self.groups:
                continue
            if name not in METRICS:
                raise ValueError(
                    f"the built-in harness has no metric {name!r}; choose among "
                    f"{', '.join(METRICS)} (each brings its own _low and _high)"
                )
            if not isinstance(table, dict):
                raise ValueError(f"metrics.{name} should be a table, written [metrics.{name}]")
            if name == "mae" and "max" not in table:
                raise ValueError("metrics.mae needs `max`, the largest error to report; add it")
            for scored in (name, *(f"{name}/{group}" for group in self.groups)):
                for end in ("", *_ENDS):
                    declared[scored + end] = {"min": 0, "max": 1} | table | typed.get(scored, {})
        if len(declared) > MOST_METRICS:
            raise ValueError(
                f"with their groups and intervals there are {len(declared)} metrics, and a plan "
                f"holds {MOST_METRICS}; declare fewer groups or metrics"
            )
        return declared

    def settings(
        self,
        routes: list[str],
        protocol: str | None,
        model_name: str | None,
        metrics: list[str],
        services: dict[str, Served] | None = None,
    ) -> dict[str, Any]:
        """The JSON for `$HELDOUT_BUILTIN`. `metrics` may include groups and intervals."""
        route, raw = self._route(routes), self.files == "raw"
        request = self.request
        if request is None and not raw:
            request = self._usual_request(protocol, route, model_name)
        settings = self.model_dump(
            exclude={"input", "request", "prompt", "choices", "judge", *_LATER}
        ) | {
            "inputs": self._inputs,
            "route": route,
            "request": None if raw else self._parse(request),
            "content_type": self.content_type or f"application/{'octet-stream' if raw else 'json'}",
            "answer": _usual_answer(protocol, route) if self.answer is None else self.answer,
            "metrics": [name for name in METRICS if name in metrics],
        }
        settings |= self.model_dump(include=set(_LATER), exclude_defaults=True)
        if prompt := self._prompt():
            settings["prompt"] = prompt[0]
        if self.choices:
            settings["choices"] = self._choice_positions
        if self.choices and not self.judge:
            settings.setdefault("extract", "choice")
        if self.judge:
            settings["judge"] = self.judge.settings(services or {})
        if self.judge and settings["metrics"] != ["accuracy"]:
            raise ValueError("a judge gives accuracy, the share that it passes; remove the others")
        if self.choices and "mae" in metrics:
            raise ValueError("with `choices` the answer is a letter, which has no mae; remove it")
        if self.range and "mae" not in metrics:
            raise ValueError("`range` is for mae alone; remove it, or add [metrics.mae]")
        if len(json.dumps(settings)) > _MAX_SETTINGS:
            raise ValueError(f"the texts and lists take over {_MAX_SETTINGS} bytes; cut them")
        return settings

    @property
    def _inputs(self) -> list[str]:
        named = set(map(fold, self.input))
        return [*self.input, *(c for c in self.choices if fold(c) not in named)] or ["input"]

    @property
    def _choice_positions(self) -> list[int]:
        return [list(map(fold, self._inputs)).index(fold(name)) for name in self.choices]

    def _prompt(self) -> tuple[Node, dict[int, set[str]]] | None:
        """The parsed prompt and the inputs that it sends, if the plan has one or implies one."""
        if not (self.prompt or self.choices or self.shots):
            return None
        chosen = self._choice_positions
        asked = [name for at, name in enumerate(self._inputs) if at not in chosen]
        lines = [f"{name}: " * (len(asked) > 1) + f"{{{name}}}" for name in asked]
        usual = "\n".join([*lines, *["{choices}"] * bool(chosen), "Answer:"])
        parser = Parser("prompt", self._inputs, self.label)
        if chosen:
            parser.special["choices"] = {at: {"text"} for at in chosen}
        if len(asked) == 1:
            parser.aliases["input"] = asked[0]
        return parser.text(self.prompt or usual), parser.used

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
        prompted = self._prompt() is not None
        one, several = ("{prompt}", False) if prompted else ("{input}", several)
        if protocol == "openai" and route.endswith("/completions"):
            text = "\n".join(f"{name}: {{{name}}}" for name in names) if several else one
            chat = {"messages": [{"role": "user", "content": text}]}
            asked = chat if route.endswith("/chat/completions") else {"prompt": text}
            return {**({"model": model_name} if model_name else {}), **asked, "temperature": 0}
        row = [f"{{{name}:number}}" for name in names]
        if protocol == "kserve":
            numbers = {"shape": [1, len(names)], "datatype": "FP64", "data": row}
            words = {"shape": [1], "datatype": "BYTES", "data": [one]}
            return {"inputs": [{"name": "input-0", **(numbers if several else words)}]}
        if protocol == "mlflow":
            frame = {"dataframe_split": {"columns": names, "data": [row]}}
            return frame if several else {"inputs": [one]}
        raise ValueError(f'`request` is missing; add it, like request = {{ text = "{one}" }}')

    def _parse(self, request: Any) -> Node:
        parser = Parser("request", self._inputs, self.label)
        if prompt := self._prompt():
            parser.special["prompt"] = prompt[1]
        node = parser.parse(request)
        if prompt and "prompt" not in parser.special_used:
            raise ValueError(
                'with `prompt`, `choices` or `shots`, `request` must send "{prompt}"; put it in'
            )
        for at, name in enumerate(self._inputs):
            if at not in parser.used:
                key, wanted = (
                    "prompt" if prompt else "request",
                    "choices" if at in self._choice_positions else name,
                )
                raise ValueError(f'`{key}` never sends {name!r}; put "{{{wanted}}}" in it')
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
