"""Reads the TOML files that people type, and words their mistakes."""

import json
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from heldout import bounded_toml
from heldout.errors import InputError
from heldout.formats.base import MAX_LISTED_FAULTS

M = TypeVar("M", bound=BaseModel)
_MAX_BYTES = 1 << 20


def load(kind: type[M], path: Path, what: str) -> M:
    return validate(kind, read_toml(path, what), f"the {what} {path}")


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is too large to be a {what}: over 1 MiB. Check the path.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InputError(f"the {what} {path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    text = read_text(path, what)
    try:
        return bounded_toml.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except bounded_toml.TooLarge as error:
        raise InputError(f"{path} cannot be a {what}: {error}. Check the path.") from None
    except ValueError as error:
        hint = "Correct that line."
        if set(text) & set("\u201c\u201d\u2018\u2019\u00a0"):
            hint = "It holds curly quotes or no-break spaces: type plain ones."
        raise InputError(f"the {what} {path} is not valid TOML: {error}. {hint}") from None


def validate(kind: type[M], value: Any, what: str) -> M:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        if (count := error.error_count()) > MAX_LISTED_FAULTS:
            raise InputError(f"{what} has {count:,} mistakes. Is it the right file?") from None
        problems = "\n".join(f"  {_describe(kind, problem)}" for problem in error.errors()[:10])
        raise InputError(f"{what} needs correcting:\n{problems}") from None


def _describe(kind: type[BaseModel], problem: ErrorDetails) -> str:
    steps = [str(step) for step in problem["loc"] if step != "[key]"]
    where = ".".join(steps)
    if problem["type"] == "missing":
        return f"{where} is missing; add it"
    if problem["type"] == "extra_forbidden":
        import difflib  # only a mistake needs it

        known = _keys_at(kind, steps[:-1])
        nearest = difflib.get_close_matches(steps[-1].lower(), known, n=1, cutoff=0.5)
        hint = f"did you mean '{nearest[0]}'?" if nearest else f"use {', '.join(known)}"
        return f"unknown key '{where}'; {hint}"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("model_type", "dict_type"):
        message = f"should be a table, written [{where}]"
    if problem["type"] == "string_pattern_mismatch":
        message = _in_words(problem["input"], problem["ctx"]["pattern"]) or message
    if problem["type"] in ("int_type", "float_type") and isinstance(problem["input"], str):
        message = "should be a number, written without quotes"
    if not isinstance(problem["input"], dict):
        message += f" (found {repr(problem['input'])[:80]})"
    return f"{where}: {message}" if where else message


def _in_words(text: str, pattern: str) -> str | None:
    """The commonest reasons why text misses a pattern, which few people read at a glance."""
    if not text:
        return "should not be empty"
    if not text.isprintable():
        return 'holds a control character; within "quotes", write a backslash twice'
    if not text.isascii() and "[^" not in pattern:
        return "should be plain ASCII"
    return None


def _keys_at(kind: type[BaseModel], steps: list[str]) -> list[str]:
    for step in steps:
        # A step that is no field is an index, or a name that the user chose.
        if field := kind.model_fields.get(step):
            kind = _model_in(field.annotation) or kind
    return list(kind.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if not get_args(annotation):
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return annotation if is_model else None
    return next(filter(None, map(_model_in, get_args(annotation))), None)
