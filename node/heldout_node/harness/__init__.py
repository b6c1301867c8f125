"""The built-in harness: scores a model on a table, or on a folder of files with labels.

This folder is also a folder image. So its modules reach each other by relative imports, and use
the standard library only, apart from the readers that `unpacking.library` loads.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from . import dataset
from .item import Item
from .settings import DatasetError, Settings

_LINES_SHOWN = 10
_RESULT_BYTES = 110  # a line of items.jsonl, apart from its input


@dataclass(frozen=True)
class Checked:
    """What the node will find in a dataset."""

    items: int  # those that are scored, so without few-shot examples
    summary: str
    libraries: list[str]  # the formats whose readers must travel with the harness


def check(
    settings: dict[str, Any],
    files: dataset.Files,
    calls: int | None = None,
    out_bytes: int | None = None,
    shards: int = 1,
) -> Checked:
    """Read a dataset as the node will, and hold it against the limits of each shard.

    Each file is read at most once, in the order given. A `ValueError` never quotes an item.
    """
    parsed = Settings(**settings)
    found = dataset.Dataset(parsed, files)
    deque(found.scan(), 0)
    items = found.scored()
    if shards > items:
        raise DatasetError(f"there are {items} items for {shards} shards. Use fewer shards.")
    if calls is not None and (most := math.ceil(items / shards)) > calls:
        where = " in a shard" * (shards > 1)
        raise DatasetError(f"there are {most} items{where} and limits.calls is {calls}. Raise it.")
    results = (found.tally.input_bytes + items * _RESULT_BYTES) // shards
    if out_bytes is not None and results > out_bytes:
        raise DatasetError(
            f"the results repeat each input, and will take about {results} bytes, but "
            f"limits.out_bytes is {out_bytes}. Raise it, with room for the answers."
        )
    return Checked(items, _summary(found, parsed), found.libraries)


def _summary(found: dataset.Dataset, settings: Settings) -> str:
    tally, items = found.tally, found.scored()
    said = [f"{_counted(items, 'item')}, {_counted(len(tally.counts()), 'label')}"]
    if len(found.tables) > 1:
        said[0] += f", from {len(found.tables)} tables"
    elif found.had_choice:
        said[0] += f", from {next(iter(found.tables))!r}"
    if tally.rows > items:
        said.append(f"{_counted(tally.rows - items, 'example')} set aside")
    if found.left_out:
        said.append(f"{_counted(found.left_out, 'row' if found.tables else 'file')} left out")
    if apart := sum(n for name, n in tally.groups.items() if name not in settings.groups):
        said.append(f"{_counted(apart, 'row')} in none of the groups")
    if settings.classifies and (alone := tally.alone()):
        said.append(_rare(alone))
    return "; ".join(said)


def _rare(items: list[Item]) -> str:
    """A label that occurs once is often a slip, or a row that is no item."""
    said, source = f"{_counted(len(items), 'label')} only once", items[0].source
    if not source:
        return said
    if source.one_of_many:
        return f"{said}, first on {items[0].place}"
    lines = ", ".join(str(item.line) for item in items[:_LINES_SHOWN])
    more = f" and {len(items) - _LINES_SHOWN} more" if items[_LINES_SHOWN:] else ""
    return f"{said}, on {source.unit}{'s' * (len(items) > 1)} {lines}{more}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
