"""Fills a request with one item's inputs. `builtin_harness` has already parsed the template:

["value", JSON]   ["object", {KEY: NODE}]   ["list", [NODE]]   ["join", [NODE]]
["cell", INDEX, "text" | "number" | "json"]

So no text from an item is ever searched for placeholders, and only inputs can be named.
"""

from typing import Any

from . import values
from .settings import DatasetError, Settings


def fill(node: list[Any], inputs: list[Any], settings: Settings) -> Any:
    """Return the JSON value of a template's node, with an item's inputs in place."""
    kind, content = node[:2]
    if kind == "value":
        return content
    if kind == "object":
        return {key: fill(child, inputs, settings) for key, child in content.items()}
    if kind == "cell":
        return _cell(inputs[content], node[2], settings.inputs[content], settings.decimal)
    children = [fill(child, inputs, settings) for child in content]
    return children if kind == "list" else "".join(map(values.as_text, children))


def _cell(cell: Any, kind: str, column: str, decimal: str | None) -> Any:
    if kind == "text":
        return values.as_text(cell)
    if kind == "json":
        return cell
    text = values.as_text(cell).strip()
    exact = values.number(text, decimal if isinstance(cell, str) else None)
    if exact is None or values.as_float(exact) is None:
        raise DatasetError(not_a_number(column))
    return int(exact) if text.lstrip("+-").isdigit() else float(exact)


def not_a_number(column: str) -> str:
    """Word the complaint about a cell of this column that is not a number."""
    return (
        f"{column!r} is not a number. Write it like 1234.5, with no unit or thousands separator; "
        'for decimal commas set decimal = ",".'
    )
