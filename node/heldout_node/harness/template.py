"""Fills a request with one item's inputs. `builtin_harness` has already parsed the template:

["value", JSON]   ["object", {KEY: NODE}]   ["list", [NODE]]   ["join", [NODE]]
["cell", INDEX, "text" | "number" | "json"]   ["choices", null]   ["prompt", null]

So no text from an item is ever searched for placeholders, and only inputs can be named.
"""

from typing import Any

from . import choices, values
from .settings import DatasetError, Settings


def fill(node: list[Any], inputs: list[Any], settings: Settings, examples: str = "") -> Any:
    """Return the JSON value of a template's node. `examples` is the text before the prompt."""
    kind, content = node[:2]
    if kind == "value":
        return content
    if kind == "object":
        return {key: fill(child, inputs, settings, examples) for key, child in content.items()}
    if kind == "cell" and node[2] == "number":
        return as_number(settings, settings.inputs[content], inputs[content])
    if kind == "cell":
        return inputs[content] if node[2] == "json" else values.as_text(inputs[content])
    if kind == "choices":
        return choices.listed(inputs, settings)
    if kind == "prompt":
        return examples + prompt(inputs, settings)
    children = [fill(child, inputs, settings, examples) for child in content]
    return children if kind == "list" else "".join(map(values.as_text, children))


def prompt(inputs: list[Any], settings: Settings) -> str:
    """Return one item's prompt, without examples."""
    assert settings.prompt
    return values.as_text(fill(settings.prompt, inputs, settings))


def numbers_in(node: list[Any] | None) -> set[int]:
    """Return the positions of the inputs that a template sends as numbers."""
    if node and node[0] in ("object", "list", "join"):
        children = node[1].values() if node[0] == "object" else node[1]
        return {at for child in children for at in numbers_in(child)}
    return {node[1]} if node and node[0] == "cell" and node[2] == "number" else set()


def as_number(settings: Settings, column: str, cell: Any) -> int | float:
    """Return a cell as a JSON number, or raise `DatasetError`."""
    text = values.as_text(cell).strip()
    decimal = settings.decimal if isinstance(cell, str) else "."
    exact = values.number(text, decimal)
    unsure = {None: ",", ",": "."}.get(decimal)  # the mark that may not separate thousands
    if exact is None or values.as_float(exact) is None or "%" in text:
        raise DatasetError(not_a_number(column))
    if unsure and unsure in text and values.has_two_readings(text):
        raise DatasetError(not_a_number(column))
    whole = exact == int(exact) and not any(mark in text for mark in (decimal or ".", "e", "E"))
    return int(exact) if whole else float(exact)


def not_a_number(column: str) -> str:
    """Word the complaint about a cell of this column that is not a number."""
    return (
        f"{column!r} is not a number. Write it like 1234.5, with no unit; for decimal commas set "
        'decimal = ",", and for commas between thousands decimal = ".".'
    )
