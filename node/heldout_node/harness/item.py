"""One item of a dataset."""

from dataclasses import dataclass
from typing import Any

from .values import Value


@dataclass(frozen=True, slots=True)
class Item:
    line: int | None
    file: str | None  # Its contents stand in for the first input. Its name is never sent.
    inputs: list[Any]
    label: Value
