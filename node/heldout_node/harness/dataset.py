"""The dataset as checked items. The node and the evaluator's own check both read it here."""

import codecs
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from . import table, template, values
from .settings import Mistake, Settings
from .values import Value

_LITTER = re.compile(r"(^|/)(\.|__MACOSX/|Thumbs\.db$|desktop\.ini$)")
_NOTES = re.compile(r"(README|LICEN[CS]E)[^/]*", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL)!)")
_MISSING = {"na", "n/a", "nan", "null", "none", "-", "?"}


class Readable(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


Files = Iterable[tuple[str, Readable]]


@dataclass(frozen=True, slots=True)
class Item:
    line: int | None
    file: str | None  # Its contents stand in for the first input. Its name is never sent.
    inputs: list[Any]
    label: Value


def read(settings: Settings, files: Files) -> list[Item]:
    tables, fit = _survey(settings, files)
    if settings.label is None:
        return _from_folders(settings, fit)
    name, data = _the_table(settings, tables)
    try:
        rows = table.read(name, data, settings)
        items = [_from_row(row, settings, posixpath.dirname(name), fit) for row in rows]
        _check_labels(items, settings)
    except Mistake as mistake:
        raise Mistake(f"the table {name!r}: {mistake}") from None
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
        raise Mistake(
            f"the dataset has no file {settings.file!r}. Give its path within the sealed folder."
        )
    found = f"{len(tables)} tables" if tables else "no .csv, .tsv or .jsonl file"
    raise Mistake(f'the dataset has {found}. Name the table to read, like file = "test.csv".')


def _from_folders(settings: Settings, fit: dict[str, bool]) -> list[Item]:
    names = sorted(name for name in fit if not (_LITTER.search(name) or _NOTES.fullmatch(name)))
    if strays := sum(name.count("/") != 1 for name in names):
        raise Mistake(
            f"{strays} of {len(names)} files are not directly in a label's folder. Seal a folder "
            "laid out as LABEL/FILE, or name a table's columns with `input` and `label`."
        )
    if unfit := sum(not fit[name] for name in names):
        raise Mistake(f'{unfit} of {len(names)} files are not UTF-8 text. Set files = "base64".')
    items = [Item(None, name, [""], _label(name.partition("/")[0], settings)) for name in names]
    if len({item.label.key for item in items}) < 2:
        raise Mistake("the dataset has fewer than two label folders. Lay it out as LABEL/FILE.")
    _check_labels(items, settings)
    return items


def _from_row(row: table.Row, settings: Settings, folder: str, fit: dict[str, bool]) -> Item:
    *inputs, label = row.cells
    try:
        if not any(values.as_text(cell).strip() for cell in inputs):
            raise Mistake(f"{settings.inputs[0]!r} is empty. Fill it in, or remove the row.")
        file = _named_file(inputs, settings, folder, fit) if settings.files else None
        inputs = ["", *inputs[1:]] if file else inputs
        if settings.request:
            template.fill(settings.request, inputs, settings)
        return Item(row.line, file, inputs, _label(label, settings))
    except Mistake as mistake:
        raise Mistake(f"line {row.line}: {mistake}") from None


def _named_file(inputs: list[Any], settings: Settings, folder: str, fit: dict[str, bool]) -> str:
    written, *others = (values.as_text(cell).strip().replace("\\", "/") for cell in inputs)
    name = posixpath.normpath(posixpath.join(folder, written))
    if name not in fit:
        raise Mistake(
            f"{settings.inputs[0]!r} names no file of the dataset. Write the path from the "
            "table's folder, in the same case."
        )
    if not fit[name]:
        raise Mistake('its file is not UTF-8 text. Convert it, or set files = "base64".')
    if {written, name, posixpath.basename(name)} & set(others):
        raise Mistake("another input repeats the file's name, which may hold the label. Drop it.")
    return name


def _label(cell: Any, settings: Settings) -> Value:
    column, text = settings.label or "the folder's name", values.as_text(cell).strip()
    if not text or _FORMULA_ERROR.fullmatch(text):
        raise Mistake(f"{column!r} holds no label. Fill it in, or remove the row.")
    if isinstance(cell, list | dict):
        raise Mistake(f"{column!r} is a list or an object. Give one text or number.")
    decimal = settings.decimal if isinstance(cell, str) else None
    label = values.value(text, settings.ignore_case, decimal)
    if "mae" in settings.metrics:
        if label.number is None:
            raise Mistake(template.not_a_number(column))
        if settings.range and not settings.range[0] <= label.number <= settings.range[1]:
            raise Mistake(f"{column!r} is outside `range`. Correct it, or widen the range.")
    return label


def _check_labels(items: list[Item], settings: Settings) -> None:
    """Refuse labels that would be scored in silence, and probably not as they were meant."""
    firsts = list({item.label.key: item for item in reversed(items)}.values())
    words = sorted((i for i in firsts if isinstance(i.label.key, str)), key=lambda i: i.line or 0)
    if settings.columns and words == items[:1] and len(firsts) > 2 and _is_alone(items):
        raise Mistake(f"{_place(items[0])} looks like a header. Remove it, or remove `columns`.")
    if settings.classifies:
        _check_spellings(words, settings)
        if 0 < len(words) < len(firsts) and all(i.label.text.lower() in _MISSING for i in words):
            raise Mistake(f"{_place(words[0])} marks its label as missing. Fill it in.")
        known = {item.label.key for item in firsts}
        meant = {values.value(text, settings.ignore_case).key for text in settings.answers.values()}
        if meant and not meant & known:
            raise Mistake("`answers` leads to none of its labels. Write it as MODEL_WORD = LABEL.")


def _is_alone(items: list[Item]) -> bool:
    return sum(item.label.key == items[0].label.key for item in items) == 1


def _check_spellings(words: list[Item], settings: Settings) -> None:
    seen: dict[str, Item] = {}
    for item in words:
        plain = unicodedata.normalize("NFKC", item.label.text).casefold().removesuffix(".")
        earlier = seen.setdefault(plain, item)
        if earlier is not item and settings.ignore_case is not False:
            raise Mistake(
                f"the labels of {_place(earlier)} and {_place(item)} differ only in case, letter "
                "width or a full stop. Spell them alike (for case, ignore_case = true will do), "
                "or set ignore_case = false if they are two labels."
            )
    commas = words and all(values.number(item.label.text, ",") is not None for item in words)
    if commas and settings.decimal is None:
        raise Mistake(
            f"the label of {_place(words[0])} may have a decimal comma. Set decimal = "
            '"," if it has, or else decimal = ".".'
        )


def _place(item: Item) -> str:
    return f"line {item.line}" if item.line else "a folder"
