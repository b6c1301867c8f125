"""The dataset as checked items. The node and the evaluator's own check both read it here."""

import codecs
import posixpath
import re
from collections.abc import Iterable
from typing import Any, Protocol

from . import dataset_checks, table, template, values
from .item import Item
from .settings import DatasetError, Settings
from .values import Value

_LITTER = re.compile(r"(^|/)(\.|__MACOSX/|Thumbs\.db$|desktop\.ini$)")
_NOTES = re.compile(r"(README|LICEN[CS]E)[^/]*", re.IGNORECASE)
_PAPERS = re.compile(
    r"(README|LICEN[CS]E)(\.(md|txt|rst))?|(labels?|metadata|annotations?)\.(txt|json|xlsx?|csv)",
    re.IGNORECASE,
)
_TOOL_FOLDER = re.compile(
    r"\.(git|github|hg|svn|dvc|idea|vscode|venv|fseventsd|Trash.*|ipynb_checkpoints|.*cache)"
)


class Readable(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


Files = Iterable[tuple[str, Readable]]


def read(settings: Settings, files: Files) -> list[Item]:
    """Read a dataset's items from its table or its subfolders, or raise `DatasetError`."""
    tables, fit = _survey(settings, files)
    if settings.label is None:
        return _from_folders(settings, fit)
    name, data = _the_table(settings, tables)
    try:
        rows = table.read(name, data, settings)
        items = [_from_row(row, settings, posixpath.dirname(name), fit) for row in rows]
        dataset_checks.check_rows(items, settings)
        dataset_checks.check_labels(items, settings)
    except DatasetError as mistake:
        raise DatasetError(f"the table {name!r}: {mistake}") from None
    return items


def _survey(settings: Settings, files: Files) -> tuple[dict[str, bytes], dict[str, bool]]:
    """The possible tables (only the first is read), and whether each other file can be sent."""
    tables: dict[str, bytes] = {}
    fit = {}
    for name, file in files:
        if _is_table(name, settings):
            tables[name] = b"" if tables else file.read()
        elif settings.files:
            fit[name] = settings.files != "text" or _is_text(file)
    return tables, fit


def _is_table(name: str, settings: Settings) -> bool:
    if settings.file:
        return name == posixpath.normpath(settings.file)
    plausible = name.lower().endswith(table.SUFFIXES) and not _LITTER.search(name)
    return plausible and settings.label is not None


def _is_text(file: Readable) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while piece := file.read(1 << 20):
            decoder.decode(piece)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _the_table(settings: Settings, tables: dict[str, bytes]) -> tuple[str, bytes]:
    if len(tables) == 1:
        return next(iter(tables.items()))
    if settings.file:
        raise DatasetError(
            f"the dataset has no file {settings.file!r}. Give its path within the sealed folder."
        )
    found = f"{len(tables)} tables" if tables else "no .csv, .tsv or .jsonl file"
    raise DatasetError(f'the dataset has {found}. Name the table to read, like file = "test.csv".')


def _from_folders(settings: Settings, fit: dict[str, bool]) -> list[Item]:
    names = [name for name in fit if not (_LITTER.search(name) or _NOTES.fullmatch(name))]
    if dotted := [name for name in fit if _in_dotted_label(name)]:
        settings.doubt(
            "dot-folders",
            "a folder whose name starts with a dot holds files, so it may be a label. Remove it "
            "if it is none.",
        )
    names = sorted(names + dotted)
    if strays := sum(name.count("/") != 1 for name in names):
        raise DatasetError(
            f"{strays} of {len(names)} files are not directly in a label's folder. Seal a folder "
            "laid out as LABEL/FILE, or name a table's columns with `input` and `label`."
        )
    if unfit := sum(not fit[name] for name in names):
        raise DatasetError(
            f'{unfit} of {len(names)} files are not UTF-8 text. Set files = "base64".'
        )
    items = [Item(None, name, [""], _label(name.partition("/")[0], settings)) for name in names]
    if len({item.label.key for item in items}) < 2:
        raise DatasetError(
            "the dataset has fewer than two label folders. Lay it out as LABEL/FILE."
        )
    _check_papers(names, settings)
    dataset_checks.check_labels(items, settings)
    return items


def _in_dotted_label(name: str) -> bool:
    folder, _, rest = name.partition("/")
    dotted = folder.startswith(".") and not _TOOL_FOLDER.fullmatch(folder)
    return dotted and bool(rest) and not _LITTER.search(rest)


def _check_papers(names: list[str], settings: Settings) -> None:
    """A note or a list of labels in a label's folder would be sent as an item."""
    tables = {name for name in names if name.lower().endswith(table.SUFFIXES)}
    papers = {name for name in names if _PAPERS.fullmatch(posixpath.basename(name))}
    if len(tables) * 2 < len(names):  # Otherwise the items themselves are tables.
        papers |= tables
    if papers:
        settings.doubt(
            "notes",
            f"a README, a licence or a table is in a label's folder ({len(papers)} of {len(names)} "
            "files), and would be sent as an item. Move it out.",
        )


def _from_row(row: table.Row, settings: Settings, folder: str, fit: dict[str, bool]) -> Item:
    *inputs, label = row.cells
    try:
        if not any(values.as_text(cell).strip() for cell in inputs):
            raise DatasetError(f"{settings.inputs[0]!r} is empty. Fill it in, or remove the row.")
        file = _named_file(inputs, settings, folder, fit) if settings.files else None
        inputs = ["", *inputs[1:]] if file else inputs
        if settings.request:
            template.fill(settings.request, inputs, settings)
        return Item(row.line, file, inputs, _label(label, settings))
    except DatasetError as mistake:
        raise DatasetError(f"line {row.line}: {mistake}") from None


def _named_file(inputs: list[Any], settings: Settings, folder: str, fit: dict[str, bool]) -> str:
    written, *others = (values.as_text(cell).strip().replace("\\", "/") for cell in inputs)
    name = posixpath.normpath(posixpath.join(folder, written))
    if name not in fit:
        raise DatasetError(
            f"{settings.inputs[0]!r} names no file of the dataset. Write the path from the "
            "table's folder, in the same case."
        )
    if not fit[name]:
        raise DatasetError('its file is not UTF-8 text. Convert it, or set files = "base64".')
    if {written, name, posixpath.basename(name)} & set(others):
        raise DatasetError(
            "another input repeats the file's name, which may hold the label. Drop it."
        )
    return name


def _label(cell: Any, settings: Settings) -> Value:
    column, text = settings.label or "the folder's name", values.as_text(cell).strip()
    if not text or values.FORMULA_ERROR.fullmatch(text):
        raise DatasetError(f"{column!r} holds no label. Fill it in, or remove the row.")
    if isinstance(cell, list | dict):
        raise DatasetError(f"{column!r} is a list or an object. Give one text or number.")
    decimal = settings.decimal if isinstance(cell, str) else None
    label = values.value(text, settings.ignore_case, decimal)
    if "mae" in settings.metrics:
        if label.number is None:
            raise DatasetError(template.not_a_number(column))
        if settings.range and not settings.range[0] <= label.number <= settings.range[1]:
            raise DatasetError(f"{column!r} is outside `range`. Correct it, or widen the range.")
    return label
