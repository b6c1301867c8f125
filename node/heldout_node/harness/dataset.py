"""The dataset as checked items. The node and the evaluator's own check both read it here."""

import fnmatch
import io
import posixpath
import shutil
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from . import dataset_checks, folders, label_checks, rows, table, values
from .folders import Readable, Seen
from .item import Item, Source
from .settings import DatasetError, Settings
from .tally import Tally

Files = Iterable[tuple[str, Readable]]


def read(settings: Settings, files: Files) -> list[Item]:
    """Read a dataset's items from its tables or its subfolders, or raise `DatasetError`."""
    return [item for some in Dataset(settings, files).scan() for item in some]


class Dataset:
    """A dataset's files. Each is read once, and only the tables' bytes are kept."""

    def __init__(self, settings: Settings, files: Files) -> None:
        self._settings = settings
        self._seen: dict[str, Seen] = {}
        self.tally = Tally(settings)
        self.left_out = 0  # files that are litter, or rows that `skip_labels` names
        found: dict[str, bytes] = {}
        for name, file in files:
            if _may_be_table(name, settings):
                # Without `file`, a second table of one rank means that neither will be read.
                spare = not settings.file and any(_rank(n) <= _rank(name) for n in found)
                found[name] = b"" if spare else _whole(file)
                if _rank(name) and settings.files:
                    self._seen[name] = folders.look_at(
                        io.BytesIO(found[name] or _whole(file)), settings
                    )
            elif settings.files:
                self._seen[name] = folders.look_at(file, settings)
        self.tables = _chosen(found, settings) if settings.label else {}
        folders.check_tables(set(self.tables), settings)
        self.had_choice = len(found) > len(self.tables)

    @property
    def libraries(self) -> list[str]:
        """The formats among its tables that take a library."""
        return sorted({found for t in self.tables.items() if (found := table.library_for(*t))})

    def scan(self) -> Iterator[Iterable[Item]]:
        """Yield the items, some at a time. They are all checked only once this has ended."""
        settings = self._settings
        if settings.label is None:
            yield self._from_folders()
            return
        labels, many = rows.Labels(settings), len(self.tables) > 1
        for name, data in self.tables.items():
            with _within(f"the table {name!r}"):
                for batch in table.read(name, data, settings):
                    source = Source(name, batch.unit, many)
                    some = rows.Rows(batch, source, self._seen, labels, settings)
                    self.left_out += len(batch.lines) - len(some.lines)
                    self.tally.add(some)
                    yield some
        with _within("the tables" if many else f"the table {next(iter(self.tables))!r}"):
            if not self.tally.rows:
                raise DatasetError("`skip_labels` leaves no item. Seal a set that has its labels.")
            dataset_checks.check_rows(self.tally, settings)
            label_checks.check(self.tally, settings)
            self._check_groups()

    def scored(self) -> int:
        """Count the scanned items that are not set aside as few-shot examples."""
        sizes = [self.tally.groups[name] for name in self._settings.groups]
        sizes.append(self.tally.rows - sum(sizes))
        return sum(max(0, size - self._settings.shots) for size in sizes)

    def _check_groups(self) -> None:
        settings = self._settings
        for name in settings.groups:
            if not self.tally.groups[name]:
                raise DatasetError(
                    f"no item is in the group {name!r}. Spell it as {settings.group!r} has it, or "
                    "take it off `groups`."
                )
            if self.tally.groups[name] <= settings.shots:
                raise DatasetError(f"the examples take the whole group {name!r}. Lower `shots`.")
        declared = {_plain_group(name): name for name in settings.groups}
        for other in sorted(self.tally.groups.keys() - set(settings.groups)):
            if meant := declared.get(_plain_group(other)):
                raise DatasetError(
                    f"some rows spell the group {meant!r} another way, and would be left out of "
                    "its score. Spell them alike, or list both spellings in `groups`."
                )
        if not self.scored():
            raise DatasetError("the examples take every item. Lower `shots`.")

    def _from_folders(self) -> list[Item]:
        settings, items = self._settings, []
        for name in folders.item_names(self._seen, settings):
            if (folder := name.partition("/")[0]) not in settings.skip_labels:
                items.append(Item(None, name, [""], rows.label(folder, settings), folder))
                self.tally.add_file(items[-1])
        self.left_out = len(self._seen) - len(items)
        if len(self.tally.counts()) < 2:
            raise DatasetError(
                "the dataset has fewer than two label folders. Lay it out as LABEL/FILE."
            )
        label_checks.check(self.tally, settings)
        return items


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except DatasetError as mistake:
        raise DatasetError(f"{place}: {mistake}") from None


def _plain_group(name: str) -> values.Key:
    """`Law.` is `law`, and `1.0` is `1`, but `-1` is not `1`."""
    key = values.value(unicodedata.normalize("NFKC", name).removesuffix(".")).key
    return values.fold(key) if isinstance(key, str) else key


def _whole(file: Readable) -> bytes:
    """Read in pieces, since one read of a decrypted stream holds the file twice."""
    kept = io.BytesIO()
    shutil.copyfileobj(file, kept)
    return kept.getvalue()


def _may_be_table(name: str, settings: Settings) -> bool:
    if settings.file:
        pattern = posixpath.normpath(settings.file)
        matches = _matches(name.split("/"), pattern.split("/")) and not folders.is_litter(name)
        return name == pattern or matches
    plausible = name.lower().endswith(table.SUFFIXES + table.JSON_SUFFIXES)
    return plausible and not folders.is_litter(name) and settings.label is not None


def _matches(path: list[str], pattern: list[str]) -> bool:
    """As in a shell: `*` stays within one folder, and `**` stands for any number of folders."""
    if not (path and pattern):
        return path == pattern
    if pattern[0] == "**":
        return any(_matches(path[at:], pattern[1:]) for at in range(len(path) + 1))
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _rank(name: str) -> int:
    """Without `file`, a plain table is preferred to a compressed one, and that to a .json file."""
    name = name.lower()
    return (
        2
        if name.endswith(table.JSON_SUFFIXES)
        else int(name.endswith((".gz", ".parquet", ".xlsx")))
    )


def _chosen(found: dict[str, bytes], settings: Settings) -> dict[str, bytes]:
    if settings.file:
        if not found:
            raise DatasetError(
                f"the dataset has no file {settings.file!r}. Give its path in the sealed folder."
            )
        exact = posixpath.normpath(settings.file)
        return {exact: found[exact]} if exact in found else dict(sorted(found.items()))
    best = min(map(_rank, found), default=0)
    names = [name for name in found if _rank(name) == best]
    if len(names) == 1:
        return {names[0]: found[names[0]]}
    said = (
        f"{len(names)} tables" if names else "no .csv, .tsv, .jsonl, .json, .parquet or .xlsx file"
    )
    raise DatasetError(
        f'the dataset has {said}. Name the table to read, like file = "test.csv", or several, like '
        'file = "test/*.csv".'
    )
