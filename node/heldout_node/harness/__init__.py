"""The built-in harness: scores a model on a table, or on a folder of files with labels.

This folder is also a folder image. So its modules use the standard library only, and reach each
other by relative imports.
"""

from typing import Any

from . import dataset
from .settings import Mistake, Settings


def check(settings: dict[str, Any], files: dataset.Files, calls: int | None = None) -> str:
    """Read a dataset as the node will, and sum it up. `calls` is the plan's call budget.

    Each file is read at most once, in the order given. A `ValueError` never quotes an item.
    """
    parsed = Settings(**settings)
    items = dataset.read(parsed, files)
    if calls is not None and len(items) > calls:
        raise Mistake(f"there are {len(items)} items and limits.calls is {calls}. Raise it.")
    labels = len({item.label.key for item in items})
    return f"{_counted(len(items), 'item')}, {_counted(labels, 'label')}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
