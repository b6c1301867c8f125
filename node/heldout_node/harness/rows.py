"""Checks a table's rows, a batch at a time, and makes items of them when they are needed."""

import posixpath
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, TypeVar

from . import choices, template, values
from .folders import Seen
from .grid import Batch
from .item import Item, Source
from .settings import BY_FILE, DatasetError, Settings
from .values import Value

T = TypeVar("T")
Spelling = str | tuple[str]  # A label's cell. One that was no string is in a tuple, as JSON.


class Labels(dict[Spelling, Value]):
    """Each spelling's label, which is worked out only once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __missing__(self, spelling: Spelling) -> Value:
        found = self[spelling] = label(spelling, self._settings)
        return found


class Rows:
    """A batch whose inputs have been checked, without the rows that `skip_labels` names."""

    def __init__(
        self,
        batch: Batch,
        source: Source,
        seen: dict[str, Seen],
        labels: Labels,
        settings: Settings,
    ) -> None:
        self._source, self._labels, self._settings = source, labels, settings
        batch = _without_skipped(batch, settings)
        self.lines, self.textual = batch.lines, batch.textual
        self.inputs = batch.columns[: len(settings.inputs)]
        self.groups = self._groups(batch.columns[-2])
        self.files: list[str] | None = None
        if not (batch.textual and all(map(str.strip, self.inputs[0]))):
            self._each(_require_input, *self.inputs)
        _check_cells(batch, settings)
        if settings.files:
            folder = posixpath.dirname(source.name)
            self.files = self._each(
                lambda _, *row: _named_file(list(row), settings, folder, seen), *self.inputs
            )
            self.inputs[0] = [""] * len(self.lines)
        for at in template.numbers_in(settings.request) | template.numbers_in(settings.prompt):
            name = settings.inputs[at]
            self._each(template.as_number, [name] * len(self.lines), self.inputs[at])
        self.spellings: list[Spelling] = batch.columns[-1]
        if settings.choices:
            self.spellings = self._each(choices.right_letter, self.spellings, *self.inputs)
        elif not batch.textual:
            self.spellings = self._each(_spelling, self.spellings)

    def _each(self, work: Callable[..., T], *columns: list[Any]) -> list[T]:
        """Call `work` with the settings and each row's cells. A mistake gains its line."""
        done: list[T] = []
        try:
            for cells in zip(*columns, strict=True):
                done.append(work(self._settings, *cells))
        except DatasetError as mistake:
            raise self._at(len(done), mistake) from None
        return done

    def _at(self, at: int, mistake: DatasetError) -> DatasetError:
        return DatasetError(f"{self._source.unit} {self.lines[at]}: {mistake}")

    def _groups(self, cells: list[Any]) -> list[str] | None:
        if self._settings.group == BY_FILE:
            name = posixpath.basename(self._source.name).removesuffix(".gz")
            return [posixpath.splitext(name)[0]] * len(cells)
        return [values.as_text(cell).strip() for cell in cells] if self._settings.group else None

    def item(self, at: int) -> Item:
        """Make the item of the row at this position, or raise `DatasetError` for its label."""
        spelling = self.spellings[at]
        try:
            found = self._labels[spelling]
        except DatasetError as mistake:
            raise self._at(at, mistake) from None
        return Item(
            line=self.lines[at],
            file=self.files[at] if self.files else None,
            inputs=[column[at] for column in self.inputs],
            label=found,
            written=spelling if isinstance(spelling, str) else spelling[0],
            group=self.groups[at] if self.groups else None,
            source=self._source,
        )

    def __iter__(self) -> Iterator[Item]:
        return map(self.item, range(len(self.lines)))


def _without_skipped(batch: Batch, settings: Settings) -> Batch:
    if not settings.skip_labels:
        return batch
    skipped = {values.value(text).key for text in settings.skip_labels}
    texts = list(map(values.as_text, batch.columns[-1]))
    kept = {text for text in set(texts) if values.value(text).key not in skipped}
    keep = [text in kept for text in texts]
    columns = [list(compress(column, keep)) for column in batch.columns]
    return batch._replace(lines=list(compress(batch.lines, keep)), columns=columns)


def _require_input(settings: Settings, *inputs: Any) -> None:
    if not any(values.as_text(cell).strip() for cell in inputs):
        raise DatasetError(f"{settings.inputs[0]!r} is empty. Fill it in, or remove the row.")


def _check_cells(batch: Batch, settings: Settings) -> None:
    """Refuse an input that is a spreadsheet's error, or that holds the label's key."""
    for name, cells in zip(settings.inputs, batch.columns, strict=False):
        if batch.textual and not values.FORMULA_ERROR.search("".join(cells)):
            continue
        for line, cell in zip(batch.lines, cells, strict=True):
            place = f"{batch.unit} {line}: {name!r}"
            if isinstance(cell, str) and values.FORMULA_ERROR.fullmatch(cell.strip()):
                settings.doubt("missing", f"{place} holds a spreadsheet's error. Fill it in.")
            if _has_key(cell, values.fold(settings.label or "")):
                settings.doubt(
                    "label-in-input",
                    f"{place} holds the key {settings.label!r}, which would reach the model. "
                    "Take it out.",
                )


def _has_key(cell: Any, key: str) -> bool:
    waiting = [cell]
    while waiting:
        found = waiting.pop()
        if isinstance(found, dict):
            if key in map(values.fold, found):
                return True
            waiting += found.values()
        elif isinstance(found, list):
            waiting += found
    return False


def _named_file(inputs: list[Any], settings: Settings, folder: str, seen: dict[str, Seen]) -> str:
    written, *others = (values.as_text(cell).strip().replace("\\", "/") for cell in inputs)
    name = posixpath.normpath(posixpath.join(folder, written))
    if name not in seen:
        raise DatasetError(
            f"{settings.inputs[0]!r} names no file of the dataset. Write the path from the "
            "table's folder, in the same case."
        )
    if seen[name].pointer:
        raise DatasetError("its file is a Git LFS pointer. Run `git lfs pull`, and seal again.")
    if not seen[name].fit:
        raise DatasetError('its file is not UTF-8 text. Convert it, or set files = "base64".')
    if {written, name, posixpath.basename(name)} & set(others):
        raise DatasetError(
            "another input repeats the file's name, which may hold the label. Drop it."
        )
    return name


def _spelling(settings: Settings, cell: Any) -> Spelling:
    if isinstance(cell, list | dict):
        raise DatasetError(f"{settings.label!r} is a list or an object. Give one text or number.")
    return cell if isinstance(cell, str) else (values.as_text(cell),)


def label(spelling: Spelling, settings: Settings) -> Value:
    """Read a label, or raise `DatasetError`."""
    column = settings.label or "the folder's name"
    text, decimal = (
        (spelling, settings.decimal) if isinstance(spelling, str) else (spelling[0], None)
    )
    if settings.extract == "number":
        text = text.rpartition("####")[2]  # GSM8K's worked solutions end with "#### 18".
    if not text.strip() or values.FORMULA_ERROR.fullmatch(text.strip()):
        raise DatasetError(
            f"{column!r} holds no label. Fill it in, remove the row, or list what it holds in "
            "`skip_labels`."
        )
    found = values.value(text, settings.ignore_case, decimal)
    if "mae" in settings.metrics:
        if found.number is None:
            raise DatasetError(template.not_a_number(column))
        if settings.range and not settings.range[0] <= found.number <= settings.range[1]:
            raise DatasetError(f"{column!r} is outside `range`. Correct it, or widen the range.")
    return found
