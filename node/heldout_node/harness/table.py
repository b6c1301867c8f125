"""Tells a table's format from its first bytes and its name, and reads its rows in batches."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator

from . import delimited, records, unpacking, workbook
from .folders import LFS_POINTER
from .grid import Batch
from .settings import DatasetError, Settings
from .text import Text

_PLAIN = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")
SUFFIXES = (*_PLAIN, *(f"{suffix}.gz" for suffix in _PLAIN), ".parquet", ".xlsx")
JSON_SUFFIXES = (".json", ".json.gz")  # These are as often notes beside a table as the table.

_GZIP = b"\x1f\x8b"
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"SQLite format 3": "an SQLite database",
    b"\x89HDF": "an HDF5 file",
}


def library_for(name: str, data: bytes) -> str | None:
    """Return "parquet" or "xlsx" if the table is in that format, which takes a library."""
    if data.startswith(b"PAR1") and (b"\0" in data or name.lower().endswith(".parquet")):
        return "parquet"
    return "xlsx" if data.startswith(b"PK\x03\x04") else None


def read(name: str, data: bytes, settings: Settings) -> Iterator[Batch]:
    """Yield a table's rows, with the columns of `settings.wanted`, or raise `DatasetError`."""
    empty = True
    for batch in _batches(name.lower(), data, settings):
        empty = False
        yield batch
    if empty:
        raise DatasetError("it has a header and no items. Check that the right file was sealed.")


def _batches(name: str, data: bytes, settings: Settings) -> Iterator[Batch]:
    if library := library_for(name, data):
        return (records.of_parquet if library == "parquet" else workbook.read)(data, settings)
    opened = _opener(data)
    _check_format(name, opened().read(512))
    text, name = Text(opened, settings.encoding), name.removesuffix(".gz")
    start = next((block for block in text.blocks() if block.strip()), None)
    if start is None:
        raise DatasetError("it is empty. Check that the right file was sealed.")
    is_json = name.endswith((".jsonl", ".ndjson", ".json"))
    if re.match(r"\s*\[" if is_json else r'\s*\[\s*\{\s*"', start):
        return records.of_json_array(text, settings)
    if is_json or re.match(r'\s*\{\s*"', start):
        return records.of_json_lines(text, settings)
    return delimited.read(text, name.endswith((".tsv", ".tab")) or "\t" in text.start[0], settings)


def _check_format(name: str, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise DatasetError("it is a Git LFS pointer. Run `git lfs pull`, and seal again.")
    found = next((what for magic, what in _UNREAD.items() if start.startswith(magic)), None)
    if start[257:263] in (b"ustar\0", b"ustar "):
        found = "a tar archive"
    elif start.startswith(_GZIP) or library_for(name.removesuffix(".gz"), start):
        found = "compressed twice"
    elif not found and name.endswith((".parquet", ".xlsx")):
        found = f"not the {'Parquet file' if name.endswith('t') else 'workbook'} that its name says"
    if found:
        raise DatasetError(
            f"it is {found}. Unpack it, or convert it to CSV, JSONL, Parquet or .xlsx, and "
            "seal again."
        )


def _opener(data: bytes) -> Callable[[], io.BufferedIOBase]:
    """A function that opens the table's text. A gzip file is first measured, and kept packed."""
    if not data.startswith(_GZIP):
        return lambda: io.BytesIO(data)
    file, size = gzip.GzipFile(fileobj=io.BytesIO(data)), 0
    try:
        while piece := file.read(1 << 20):
            unpacking.check_size(size := size + len(piece), "gzip")
    except (OSError, EOFError, zlib.error):
        raise unpacking.damaged("gzip") from None
    return lambda: gzip.GzipFile(fileobj=io.BytesIO(data))
