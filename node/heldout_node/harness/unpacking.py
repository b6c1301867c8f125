"""What the readers of compressed formats share: a limit on size, and their libraries."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from .settings import DatasetError

MOST_BYTES = 1 << 30


def check_size(size: int, kind: str) -> None:
    """Refuse a file that unpacks to more than `MOST_BYTES`."""
    if size > MOST_BYTES:
        raise DatasetError(
            f"as {kind} it unpacks to over {MOST_BYTES >> 20} MiB, which is the limit for one "
            "compressed file. Split it, and name the parts by a pattern in `file`."
        )


def damaged(kind: str) -> DatasetError:
    """Make the error for a file that its reader refused. The reader's words could quote it."""
    return DatasetError(
        f"it cannot be read as {kind}: it is damaged or cut short. Save or download it again, or "
        "convert it to CSV or JSONL."
    )


@contextmanager
def reading(kind: str) -> Iterator[None]:
    """Turn whatever a library raises into `damaged`. A panic in Rust is not an `Exception`."""
    try:
        yield
    except (DatasetError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException:
        raise damaged(kind) from None


def library(name: str) -> ModuleType:
    """Import a reader, which only the datasets that need it pay for."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DatasetError(
            f"its reader, {name}, cannot be loaded: {error}. Convert it to CSV or JSONL."
        ) from None
