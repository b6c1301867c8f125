"""Picks the wanted columns out of rows of text cells, such as a CSV file's or a worksheet's."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .settings import DatasetError, Settings
from .values import fold

TITLE_ROWS = 50
BATCH_ROWS = 500  # Enough to leave the loops to C, and few enough to stay in the CPU's cache.


class Row(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[Any]


class Batch(NamedTuple):
    """Some rows, as one list for each column of `settings.wanted`."""

    lines: Sequence[int]
    columns: list[list[Any]]
    textual: bool = True  # whether every cell is a string
    unit: str = "line"  # what `lines` counts


Chunk = tuple[Sequence[int], list[list[str]]]  # lines, and their rows


class NoHeader(DatasetError):
    """The first rows do not fit. `found` says how near they came."""

    def __init__(self, message: str, found: int) -> None:
        super().__init__(message)
        self.found = found


def width(cells: list[str]) -> int:
    """Count the cells, without blank ones at the end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def positions(names: list[str], place: str, settings: Settings) -> list[int]:
    """Find each wanted column among the names that stand at `place`."""
    folded = [fold(name) for name in names]
    for name in settings.wanted:
        if folded.count(fold(name)) > 1:
            raise DatasetError(f"{place} has the column {name!r} twice. Rename one.")
        if fold(name) not in folded:
            raise DatasetError(f"{place} has no {name!r}. Correct that, or the plan.")
    return [folded.index(fold(name)) for name in settings.wanted]


def header(first_rows: Iterable[Row], unit: str, settings: Settings) -> Row:
    """Find the first row that names all the wanted columns."""
    nearest, missing = 0, settings.wanted
    for row in first_rows:
        names = {fold(cell) for cell in row.cells}
        lacks = [name for name in settings.wanted if fold(name) not in names]
        if not lacks:
            return Row(row.line, row.cells[: width(row.cells)])
        if len(lacks) < len(missing):
            nearest, missing = row.line, lacks
    listed = ", ".join(map(repr, missing))
    raise NoHeader(
        f"the header on {unit} {nearest} has no column {listed}. Correct the name in the plan."
        if nearest
        else f"no header row names the columns {listed}. If the table has a header, use its "
        "names for `input` and `label`. Only if its first row is an item, name all its columns "
        "in their order, with columns = [...].",
        len(settings.wanted) - len(missing),
    )


def misfit(row: Row, size: int, unit: str, settings: Settings) -> str:
    """Word the complaint about a row that does not have `size` cells."""
    source = "`columns` names" if settings.columns else "the header has"
    return (
        f"{unit} {row.line} has {len(row.cells)} cell{'s' * (len(row.cells) != 1)}, and {source} "
        f"{size}. Quote a cell that holds the delimiter, remove notes, or set `delimiter`."
    )


def select(
    chunks: Iterable[Chunk], head: Row, titles: list[Row], unit: str, settings: Settings
) -> Iterator[Batch]:
    """Yield the items below the header. `titles` are the rows above it."""
    wanted = positions(head.cells, f"{unit} {head.line}", settings)
    names, label_of = [fold(cell) for cell in head.cells], itemgetter(wanted[-1])
    above = {label_of(t.cells).strip(): t.line for t in titles if width(t.cells) == len(names)}
    above.pop("", None)

    def is_item(row: Row) -> bool:
        if not (filled := width(row.cells)):
            return False
        if not filled <= len(names) <= len(row.cells):
            raise DatasetError(misfit(row, len(names), unit, settings))
        # Files that were joined repeat the header.
        return any(fold(row.cells[at]) != names[at] for at in reversed(wanted))

    first = True
    for lines, rows in chunks:
        labels = list(map(label_of, rows)) if set(map(len, rows)) == {len(names)} else [""]
        if any(fold(label) in ("", names[wanted[-1]]) for label in set(labels)):
            kept = list(filter(is_item, map(Row, lines, rows)))
            lines, rows = [row.line for row in kept], [row.cells for row in kept]
            labels = list(map(label_of, rows))
        if not rows:
            continue
        if first and settings.columns:
            _check_first(Row(lines[0], rows[0]), names, unit, settings)
        first = False
        if above and (found := above.keys() & map(str.strip, labels)):
            line = min(above[label] for label in found)
            raise DatasetError(f"{unit} {line} is an item above the header. Move the header up.")
        columns = [list(map(itemgetter(at), rows)) for at in wanted[:-1]]
        yield Batch(lines, [*columns, labels], unit=unit)


def _check_first(row: Row, names: list[str], unit: str, settings: Settings) -> None:
    """Columns named A to D are no sign of a header, since a label or a choice may be a letter."""
    if set(map(fold, row.cells)) & {name for name in names if len(name) > 1}:
        settings.doubt(
            "first-row",
            f"{unit} {row.line} holds a name from `columns`, so it looks like a header. Remove "
            "`columns`, and use the header's names for `input` and `label`.",
        )
