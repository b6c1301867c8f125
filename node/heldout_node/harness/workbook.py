"""Reads one sheet of an .xlsx workbook. A formula gives the value that was saved with it."""

import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from . import grid, unpacking
from .grid import Batch, Chunk, Row
from .settings import DatasetError, Settings

_KIND = "a workbook (.xlsx)"


def read(data: bytes, settings: Settings) -> Iterator[Batch]:
    """Yield the rows of the workbook's only sheet, or of the one that `sheet` names."""
    with unpacking.reading(_KIND), warnings.catch_warnings(action="ignore"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        unpacking.check_size(sum(member.file_size for member in archive.infolist()), _KIND)
        if "xl/workbook.xml" not in archive.namelist():
            raise DatasetError(
                "it is a zip archive, and not an .xlsx workbook. Unpack it, or save it as .xlsx."
            )
        load = unpacking.library("openpyxl").load_workbook
        sheet = _the_sheet(load(io.BytesIO(data), read_only=True, data_only=True), settings)
        rows = (
            Row(at, [_as_text(cell, settings) for cell in cells])
            for at, cells in enumerate(sheet.iter_rows(values_only=True), 1)
        )
        first = list(itertools.islice(rows, grid.TITLE_ROWS))
        head = Row(0, settings.columns) if settings.columns else grid.header(first, "row", settings)
        chunks = _chunks(itertools.chain(first[head.line :], rows), len(head.cells))
        yield from grid.select(chunks, head, first[: max(0, head.line - 1)], "row", settings)


def _the_sheet(book: Any, settings: Settings) -> Any:
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be lost.
    if settings.sheet:
        found = [sheet for sheet in book.worksheets if sheet.title == settings.sheet]
    else:
        shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        found = [sheet for sheet in shown if any(map(any, sheet.iter_rows(values_only=True)))]
    if len(found) != 1:
        names = ", ".join(repr(sheet.title) for sheet in book.worksheets)
        what = f"no sheet {settings.sheet!r}" if settings.sheet else f"{len(found)} filled sheets"
        raise DatasetError(f"the workbook has {what}. Set `sheet` to one of {names}.")
    return found[0]


def _chunks(rows: Iterator[Row], size: int) -> Iterator[Chunk]:
    while some := list(itertools.islice(rows, grid.BATCH_ROWS)):
        yield [row.line for row in some], [r.cells + [""] * (size - len(r.cells)) for r in some]


def _as_text(cell: Any, settings: Settings) -> str:
    """The cell as the same sheet would have it in a CSV file."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):  # A spreadsheet shows 15 digits, and so 0.1 + 0.2 as 0.3.
        return f"{cell:.15g}".replace(".", settings.decimal or ".")
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return "" if cell is None else str(cell).replace("_x000D_\n", "\n").replace("\r\n", "\n")
