"""Reads the formats whose cells have types: JSONL, a JSON array, and Parquet."""

import datetime
import decimal
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from . import grid, unpacking, values
from .grid import Batch
from .settings import DatasetError, Settings
from .text import Text


def of_json_lines(text: Text, settings: Settings) -> Iterator[Batch]:
    """Yield the rows of a file with one JSON object on each line."""

    def parsed() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, written in enumerate(text.lines(), 1):
            if written.isspace():
                continue
            try:
                record = values.strict_json(written)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise DatasetError(
                    f"line {line} is not one JSON object. Write one a line, with no repeated key "
                    "and no comma after it, or make the whole file one JSON array of objects."
                )
            yield line, record

    return _of_records(parsed(), "line", settings)


def of_json_array(text: Text, settings: Settings) -> Iterator[Batch]:
    """Yield the rows of a JSON array of objects."""
    whole = "".join(text.blocks())
    try:
        found = values.strict_json(whole)
    except ValueError as error:
        why = f"line {error.lineno} is wrong" if isinstance(error, json.JSONDecodeError) else error
        raise DatasetError(f"it cannot be read as a JSON array: {why}. Correct that.") from None
    for row, record in enumerate(found, 1):
        if not isinstance(record, dict):
            raise DatasetError(f"row {row} of its JSON array is not an object. Name its cells.")
    return _of_records(enumerate(found, 1), "row", settings)


def _of_records(
    records: Iterator[tuple[int, dict[str, Any]]], unit: str, settings: Settings
) -> Iterator[Batch]:
    while some := list(itertools.islice(records, grid.BATCH_ROWS)):
        keys: dict[tuple[str, ...], list[str]] = {}
        rows = []
        for line, record in some:
            if (names := tuple(record)) not in keys:
                found = grid.positions(list(names), f"{unit} {line}", settings)
                keys[names] = [names[at] for at in found]
            rows.append([record[key] for key in keys[names]])
        columns = list(map(list, zip(*rows, strict=True)))
        yield _batch([line for line, _ in some], columns, unit, settings)


def of_parquet(data: bytes, settings: Settings) -> Iterator[Batch]:
    """Yield the rows of a Parquet file."""
    if not data.endswith(b"PAR1"):  # The library would print a panic of its own for a cut download.
        raise unpacking.damaged("Parquet")
    read_parquet = unpacking.library("arro3.io").read_parquet
    done = size = 0
    with unpacking.reading("Parquet"):
        reader = read_parquet(data, batch_size=grid.BATCH_ROWS)
        wanted = grid.positions(reader.schema.names, "its schema", settings)
        for found in reader:
            unpacking.check_size(size := size + found.nbytes, "Parquet")
            rows = list(range(done + 1, (done := done + found.num_rows) + 1))
            if rows:
                yield _batch(rows, [found.column(at).to_pylist() for at in wanted], "row", settings)


def _batch(lines: list[int], columns: list[list[Any]], unit: str, settings: Settings) -> Batch:
    kinds = [set(map(type, column)) for column in columns]
    for at, name in enumerate(settings.wanted):
        if not kinds[at] <= {str, int, bool, type(None)}:
            is_label = at == len(columns) - 1
            plain = functools.partial(_as_json, name=name, unit=unit, is_label=is_label)
            columns[at] = list(map(plain, columns[at], lines))
    return Batch(lines, columns, all(kind == {str} for kind in kinds), unit)


def _as_json(cell: Any, line: int, *, name: str, unit: str, is_label: bool) -> Any:
    """The cell as JSON can hold it, which is how it is sent."""
    if is_label and cell != cell:  # NaN is how pandas leaves a label out
        return "NaN"
    try:
        return json.loads(json.dumps(cell, allow_nan=False, default=_spelled))
    except (ValueError, TypeError, RecursionError):
        raise DatasetError(
            f"{unit} {line}: {name!r} holds NaN, infinity, bytes or something else that JSON "
            "lacks. Write text or a number there."
        ) from None


def _spelled(cell: Any) -> str:
    if isinstance(cell, decimal.Decimal | datetime.date | datetime.time):
        return str(cell)
    raise TypeError
