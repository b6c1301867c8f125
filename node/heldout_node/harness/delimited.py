"""Reads CSV and TSV, however they were saved. What can be read in two ways is refused."""

import csv
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from . import grid
from .grid import Batch, Chunk, NoHeader, Row
from .settings import DatasetError, Settings
from .text import Text

_DELIMITERS = ",\t;|"


def read(text: Text, tabs: bool, settings: Settings) -> Iterator[Batch]:
    """Yield a table's rows. It is read more than once only if its start leaves a doubt."""
    csv.field_size_limit(2**31 - 1)
    tried = list(settings.delimiter or sorted(_DELIMITERS, key=lambda d: (d == "\t") != tabs))
    fitting = [delimiter for delimiter in tried if _may_fit(text, delimiter, settings)]
    delimiter = fitting[0] if len(fitting) == 1 else _by_trial(text, tried, tabs, settings)
    return _with_delimiter(text, delimiter, settings)


def _may_fit(text: Text, delimiter: str, settings: Settings) -> bool:
    both = settings.quotes is None and delimiter == "\t"
    for quotes in (True, False) if both else (settings.quotes is not False,):
        try:
            _head(text, delimiter, quotes, settings)
        except NoHeader:
            continue
        return True
    return False


def _by_trial(text: Text, tried: list[str], tabs: bool, settings: Settings) -> str:
    working: list[str] = []
    mistakes: list[DatasetError] = []
    for delimiter in tried:
        try:
            deque(_with_delimiter(text, delimiter, settings), 0)
            working.append(delimiter)
        except DatasetError as mistake:
            # Without a header, a broken TSV could pass for a table cut at its commas.
            if settings.columns and not working and not isinstance(mistake, NoHeader):
                raise
            mistakes.append(mistake)
        if tabs and "\t" in working:
            break
    if not working:
        raise max(mistakes, key=_nearness)
    if len(working) > 1:
        choices = " or ".join(map(repr, working)).replace("'", '"')
        raise DatasetError(f"its cells could be separated in two ways. Set delimiter = {choices}.")
    return working[0]


def _nearness(mistake: DatasetError) -> float:
    return mistake.found if isinstance(mistake, NoHeader) else float("inf")


def _with_delimiter(text: Text, delimiter: str, settings: Settings) -> Iterator[Batch]:
    """In CSV, quotes wrap cells. In TSV they do if a spreadsheet saved it, and else are text."""
    if settings.quotes is not None or delimiter != "\t" or not text.holds('"'):
        return _select(text, delimiter, settings.quotes is not False, settings, wary=True)
    counts, mistakes = {}, []
    for quotes in (True, False):
        try:
            batches = _select(text, delimiter, quotes, settings, wary=False)
            counts[quotes] = sum(len(batch.lines) for batch in batches)
        except DatasetError as mistake:
            mistakes.append(mistake)
    if not counts:
        raise max(reversed(mistakes), key=_nearness)
    if len(counts) == 1:
        return _select(text, delimiter, True in counts, settings, wary=True)
    readings = (_rows(_select(text, delimiter, q, settings, wary=False)) for q in (True, False))
    differing, doubled = 0, False
    for wrapped, plain in zip(*readings, strict=False):
        if wrapped != plain:
            differing = differing or plain[0]
            if doubled := any('""' in cell[1:-1] for cell in plain[1:]):
                break
    if differing and not (doubled and counts[True] == counts[False]):
        raise DatasetError(
            f"line {differing} has quotes that may wrap a cell or be part of its text. "
            "Set quotes = true if a spreadsheet or a CSV library saved it, or else quotes = false."
        )
    return _select(text, delimiter, True, settings, wary=False)


def _rows(batches: Iterator[Batch]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(batch.lines, *batch.columns, strict=True)


def _reader(lines: Iterable[str], delimiter: str, quotes: bool, **options: Any) -> Any:
    options["quoting"] = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, **options)


def _chunks(reader: Any, above: int, size: int = grid.BATCH_ROWS) -> Iterator[Chunk]:
    """The reader's rows, each with the line on which it starts."""
    while True:
        start, broken = above + reader.line_num + 1, False
        rows: list[list[str]] = []
        try:
            rows.extend(itertools.islice(reader, size))
        except csv.Error:
            broken = True
        if not broken and above + reader.line_num + 1 - start == len(rows):
            if not rows:
                return
            yield range(start, start + len(rows)), rows
            continue
        heights = ("".join(cells).count("\n") + 1 for cells in rows)
        *lines, after = itertools.accumulate(heights, initial=start)
        yield lines, rows
        if broken:
            raise DatasetError(
                f"line {after} has a quote that does not close at the end of its cell. Double the "
                "quotes within a quoted cell, or set quotes = false if quotes never wrap cells."
            )


def _first_rows(text: Text, delimiter: str, quotes: bool) -> Iterator[Row]:
    """Read leniently: this may be the wrong delimiter, and a title may hold anything."""
    for line, written in enumerate(text.start, 1):
        yield Row(line, next(_reader([written], delimiter, quotes, skipinitialspace=True)))


def _head(text: Text, delimiter: str, quotes: bool, settings: Settings) -> Row:
    """The header, or `columns` as if they stood above the first line."""
    if not settings.columns:
        return grid.header(_first_rows(text, delimiter, quotes), "line", settings)
    chunks = _chunks(_reader(text.lines(), delimiter, quotes, strict=True), 0, 1)
    rows = (row for chunk in chunks for row in map(Row, *chunk) if grid.width(row.cells))
    try:
        first = next(rows, Row(1, []))
    except DatasetError as mistake:
        raise NoHeader(str(mistake), 0) from None
    if not grid.width(first.cells) <= len(settings.columns) <= len(first.cells):
        message = grid.misfit(first, len(settings.columns), "line", settings)
        raise NoHeader(message, len(first.cells))
    return Row(0, settings.columns)


def _select(
    text: Text, delimiter: str, quotes: bool, settings: Settings, wary: bool
) -> Iterator[Batch]:
    """`wary` looks for stray quotes, where no second reading would show them."""
    head = _head(text, delimiter, quotes, settings)
    label_at = grid.positions(head.cells, f"line {head.line}", settings)[-1]
    spaced = bool(head.line) and f"{delimiter} " in text.start[head.line - 1]
    body = itertools.islice(text.lines(), head.line, None)
    reader = _reader(body, delimiter, quotes, skipinitialspace=spaced, strict=True)
    titles = [row for row in _first_rows(text, delimiter, quotes) if row.line < head.line]
    labels: set[str] = set()
    inner: dict[str, int] = {}  # would-be labels within multi-line cells, and their lines

    def watched() -> Iterator[Chunk]:
        for lines, rows in _chunks(reader, head.line):
            if not isinstance(lines, range):
                for line, cells in zip(lines, rows, strict=True):
                    for found in _inner_rows(cells[: len(head.cells)], delimiter):
                        if len(found) == len(head.cells):
                            inner.setdefault(found[label_at].strip(), line)
            yield lines, rows

    wary = wary and settings.quotes is None
    chunks = watched() if wary else _chunks(reader, head.line)
    for batch in grid.select(chunks, head, titles, "line", settings):
        labels.update(map(str.strip, set(batch.columns[-1])))
        yield batch
    # Two stray quotes make one cell of all the rows between them, labels included.
    if swallowed := [line for label, line in inner.items() if label and label in labels]:
        raise DatasetError(
            f"line {min(swallowed)} opens a quoted cell that seems to hold other rows and "
            "their labels. Mend the stray quote, or set quotes = false if quotes "
            "never wrap cells. If the cell is right as it is, set quotes = true."
        )


def _inner_rows(cells: list[str], delimiter: str) -> Iterator[list[str]]:
    """Each line of a multi-line cell as if it were a row, with blanks for the cells around it."""
    for at, cell in enumerate(cells):
        if "\n" in cell:
            padded = delimiter * at + cell + delimiter * (len(cells) - at - 1)
            yield from (line.split(delimiter) for line in padded.split("\n"))
