"""A table's bytes as rows of the wanted columns, however it was saved. Ambiguity is refused."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import values
from .settings import DatasetError, Settings
from .values import fold

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")
_DELIMITERS = ",\t;|"
_TITLE_ROWS = 50
# `json.detect_encoding` must be shown ASCII, and a table may start in another script.
_WIDE_ASCII = re.compile(rb"(?s)(?:..){0,65536}?((?:\0[\t-~]){3}|(?:[\t-~]\0){3})")


class Row(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[Any]


class _NoHeader(DatasetError):
    """The first rows do not fit this delimiter. `found` says how near they came."""

    def __init__(self, message: str, found: int) -> None:
        super().__init__(message)
        self.found = found


def read(name: str, data: bytes, settings: Settings) -> list[Row]:
    """Read a table's rows, each with the cells of `settings.wanted`, or raise `DatasetError`."""
    text, name = _decode(data, settings.encoding), name.lower()
    if not text.strip():
        raise DatasetError("it is empty. Check that the right file was sealed.")
    if name.endswith((".jsonl", ".ndjson", ".json")) or re.match(r'\s*\{\s*"', text):
        rows = list(_json_rows(text, settings))
    else:
        tabs = name.endswith((".tsv", ".tab")) or "\t" in text.partition("\n")[0]
        rows = _delimited(text, tabs, settings)
    if not rows:
        raise DatasetError("it has a header and no items. Check that the right file was sealed.")
    return rows


def _decode(data: bytes, declared: str | None) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise DatasetError("it is a workbook, or compressed. Save it as CSV, TSV or JSONL.")
    encoding: str = json.detect_encoding(data)
    if encoding.endswith(("8", "le", "be")):  # there is no byte-order mark
        sample = _WIDE_ASCII.match(data)
        encoding = declared or json.detect_encoding(sample[1] if sample else data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise DatasetError(
            f"line {line} is not {name} text. Save the table as UTF-8, or name its "
            'encoding, like encoding = "cp1252".'
        ) from None
    if "\0" in text:
        raise DatasetError("it holds zero bytes, so it is not text. Save the table as UTF-8.")
    # Files that were joined have a mark at the start of each.
    return re.sub("(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")


def _positions(names: list[str], line: int, settings: Settings) -> list[int]:
    folded = [fold(name) for name in names]
    for name in settings.wanted:
        if folded.count(fold(name)) > 1:
            raise DatasetError(f"line {line} has the column {name!r} twice. Rename one.")
        if fold(name) not in folded:
            raise DatasetError(f"line {line} has no {name!r}. Correct that line, or the plan.")
    return [folded.index(fold(name)) for name in settings.wanted]


def _json_rows(text: str, settings: Settings) -> Iterator[Row]:
    for line, written in enumerate(text.split("\n"), 1):
        if not written.strip():
            continue
        try:
            record = values.strict_json(written)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise DatasetError(
                f"line {line} is not one JSON object. Write one a line, with no NaN, no repeated "
                "key and no comma after it."
            )
        cells = list(record.values())
        yield Row(line, [cells[at] for at in _positions(list(record), line, settings)])


def _delimited(text: str, tabs: bool, settings: Settings) -> list[Row]:
    csv.field_size_limit(2**31 - 1)
    readings: dict[str, list[Row]] = {}
    mistakes: list[DatasetError] = []
    for delimiter in settings.delimiter or sorted(_DELIMITERS, key=lambda d: (d == "\t") != tabs):
        try:
            readings[delimiter] = _with_delimiter(text, delimiter, settings)
        except DatasetError as mistake:
            # Without a header, a broken TSV could pass for a table cut at its commas.
            if settings.columns and not readings and not isinstance(mistake, _NoHeader):
                raise
            mistakes.append(mistake)
        if tabs and "\t" in readings:
            break
    if not readings:
        raise max(mistakes, key=_nearness)
    if len(readings) > 1:
        choices = " or ".join(map(repr, readings)).replace("'", '"')
        raise DatasetError(f"its cells could be separated in two ways. Set delimiter = {choices}.")
    return next(iter(readings.values()))


def _nearness(mistake: DatasetError) -> float:
    return mistake.found if isinstance(mistake, _NoHeader) else float("inf")


def _with_delimiter(text: str, delimiter: str, settings: Settings) -> list[Row]:
    """In CSV, quotes wrap cells. In TSV they do if a spreadsheet saved it, and else are text."""
    if settings.quotes is not None or delimiter != "\t" or '"' not in text:
        return _select(text, delimiter, settings.quotes is not False, settings, wary=True)
    readings, mistakes = {}, []
    for quotes in (True, False):
        try:
            readings[quotes] = _select(text, delimiter, quotes, settings, wary=False)
        except DatasetError as mistake:
            mistakes.append(mistake)
    if not readings:
        raise max(reversed(mistakes), key=_nearness)
    if len(readings) == 1:
        return _select(text, delimiter, True in readings, settings, wary=True)
    wrapped, plain = readings[True], readings[False]
    differing = [b for a, b in zip(wrapped, plain, strict=False) if a != b]
    doubled = any('""' in cell[1:-1] for row in differing for cell in row.cells)
    if differing and not (doubled and len(wrapped) == len(plain)):
        raise DatasetError(
            f"line {differing[0].line} has quotes that may wrap a cell or be part of its text. "
            "Set quotes = true if a spreadsheet or a CSV library saved it, or else quotes = false."
        )
    return wrapped


def _reader(lines: Iterable[str], delimiter: str, quotes: bool, **options: Any) -> Any:
    options["quoting"] = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, **options)


def _split(text: str, delimiter: str, quotes: bool, spaced: bool = False) -> Iterator[Row]:
    """The rows that are not blank."""
    reader = _reader(io.StringIO(text), delimiter, quotes, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if _width(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise DatasetError(
            f"line {line} has a quote that does not close at the end of its cell. Double the "
            "quotes within a quoted cell, or set quotes = false if quotes never wrap cells."
        ) from None


def _width(cells: list[str]) -> int:
    """How many cells there are, without blank ones at the end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _first_rows(text: str, delimiter: str, quotes: bool) -> Iterator[Row]:
    """Read leniently: this may be the wrong delimiter, and a title may hold anything."""
    for line, written in enumerate(itertools.islice(io.StringIO(text), _TITLE_ROWS), 1):
        yield Row(line, next(_reader([written], delimiter, quotes, skipinitialspace=True)))


def _header(text: str, delimiter: str, quotes: bool, settings: Settings) -> Row:
    nearest, missing = 0, settings.wanted
    for row in _first_rows(text, delimiter, quotes):
        names = {fold(cell) for cell in row.cells}
        lacks = [name for name in settings.wanted if fold(name) not in names]
        if not lacks:
            return Row(row.line, row.cells[: _width(row.cells)])
        if len(lacks) < len(missing):
            nearest, missing = row.line, lacks
    listed = ", ".join(map(repr, missing))
    raise _NoHeader(
        f"the header on line {nearest} has no column {listed}. Correct the name in the plan."
        if nearest
        else f"no header row names the columns {listed}. If the table has a header, use its "
        "names for `input` and `label`. Only if its first row is an item, name all its columns "
        "in their order, with columns = [...].",
        len(settings.wanted) - len(missing),
    )


def _no_header(text: str, delimiter: str, quotes: bool, columns: list[str]) -> Row:
    try:
        first = next(_split(text, delimiter, quotes), Row(1, []))
    except DatasetError as mistake:
        raise _NoHeader(str(mistake), 0) from None
    if not _width(first.cells) <= len(columns) <= len(first.cells):
        raise _NoHeader(_misfit(first, len(columns), "`columns` names"), len(first.cells))
    return Row(0, columns)


def _misfit(row: Row, width: int, source: str) -> str:
    return (
        f"line {row.line} has {len(row.cells)} cell{'s' * (len(row.cells) != 1)}, and {source} "
        f"{width}. Quote a cell that holds the delimiter, remove notes, or set `delimiter`."
    )


def _select(text: str, delimiter: str, quotes: bool, settings: Settings, wary: bool) -> list[Row]:
    """`wary` looks for stray quotes, where no second reading would show them."""
    if settings.columns:
        header, source = _no_header(text, delimiter, quotes, settings.columns), "`columns` names"
    else:
        header, source = _header(text, delimiter, quotes, settings), "the header has"
    positions = _positions(header.cells, header.line, settings)
    names, width = [fold(cell) for cell in header.cells], len(header.cells)
    *above, body = text.split("\n", header.line) if text.count("\n") >= header.line else ("", "")
    spaced = bool(above) and f"{delimiter} " in above[-1]
    whole = []
    for row in _split("\n" * header.line + body, delimiter, quotes, spaced):
        if not _width(row.cells) <= width <= len(row.cells):
            raise DatasetError(_misfit(row, width, source))
        # Files that were joined repeat the header.
        if any(fold(row.cells[at]) != names[at] for at in reversed(positions)):
            whole.append(Row(row.line, row.cells[:width]))
    if settings.columns and whole and set(map(fold, whole[0].cells)) & set(names) - {""}:
        settings.doubt(
            "first-row",
            f"line {whole[0].line} holds a name from `columns`, so it looks like a header. Remove "
            "`columns`, and use the header's names for `input` and `label`.",
        )
    labels = {row.cells[positions[-1]].strip() for row in whole} - {""}
    if wary and settings.quotes is None:
        _check_swallowed(whole, delimiter, positions[-1], labels)
    for title in _first_rows("\n".join(above[:-1]), delimiter, quotes):
        if _width(title.cells) == width and title.cells[positions[-1]].strip() in labels:
            raise DatasetError(
                f"line {title.line} is an item above the header. Move the header up."
            )
    return [Row(row.line, [row.cells[at] for at in positions]) for row in whole]


def _check_swallowed(rows: list[Row], delimiter: str, label_at: int, labels: set[str]) -> None:
    """Two stray quotes make one cell of all the rows between them, labels included."""
    for row in rows:
        for cells in _inner_rows(row.cells, delimiter):
            if len(cells) == len(row.cells) and cells[label_at].strip() in labels:
                raise DatasetError(
                    f"line {row.line} opens a quoted cell that seems to hold other rows and "
                    "their labels. Mend the stray quote, or set quotes = false if quotes "
                    "never wrap cells. If the cell is right as it is, set quotes = true."
                )


def _inner_rows(cells: list[str], delimiter: str) -> Iterator[list[str]]:
    """Each line of a multi-line cell as if it were a row, with blanks for the cells around it."""
    for at, cell in enumerate(cells):
        if "\n" in cell:
            padded = delimiter * at + cell + delimiter * (len(cells) - at - 1)
            yield from (line.split(delimiter) for line in padded.split("\n"))
