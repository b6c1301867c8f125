"""The built-in harness: scores a model on a table, or on a folder of files with labels.

This folder is also a folder image. So its modules use the standard library only, and reach each
other by relative imports.
"""

from typing import Any

from . import dataset, dataset_checks
from .item import Item
from .settings import DatasetError, Settings

_LINES_SHOWN = 10


def check(settings: dict[str, Any], files: dataset.Files, calls: int | None = None) -> str:
    """Read a dataset as the node will, and sum it up. `calls` is the plan's call budget.

    Each file is read at most once, in the order given. A `ValueError` never quotes an item.
    """
    parsed = Settings(**settings)
    items = dataset.read(parsed, files)
    if calls is not None and len(items) > calls:
        raise DatasetError(f"there are {len(items)} items and limits.calls is {calls}. Raise it.")
    labels = len({item.label.key for item in items})
    summary = f"{_counted(len(items), 'item')}, {_counted(labels, 'label')}"
    return summary + (_rare(dataset_checks.alone(items)) if parsed.classifies else "")


def _rare(items: list[Item]) -> str:
    """A label that occurs once is often a slip, or a row that is no item."""
    if not items:
        return ""
    lines = [str(item.line) for item in items if item.line]
    said = f"; {_counted(len(items), 'label')} only once"
    if lines:
        said += f", on line{'s' * (len(lines) > 1)} {', '.join(lines[:_LINES_SHOWN])}"
    return said + (f" and {len(lines) - _LINES_SHOWN} more" if lines[_LINES_SHOWN:] else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
