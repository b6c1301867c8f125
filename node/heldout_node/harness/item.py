"""One item of a dataset."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .values import Value, as_text


class Source(NamedTuple):
    """The table that an item is from."""

    name: str
    unit: str  # what its rows are counted in: "line" or "row"
    one_of_many: bool


@dataclass(frozen=True, slots=True)
class Item:
    line: int | None
    file: str | None  # Its contents stand in for the first input. Its name is never sent.
    inputs: list[Any]
    label: Value
    written: str  # the label as the dataset has it, for a few-shot example or a judge
    group: str | None = None
    source: Source | None = None

    @property
    def place(self) -> str:
        """Where it is, in words that quote nothing of it."""
        if not self.source:
            return "a folder"
        return (
            f"{self.source.unit} {self.line}"
            + f" of {self.source.name!r}" * self.source.one_of_many
        )

    @property
    def texts(self) -> list[str]:
        """Its file's name and its inputs, as text."""
        return [self.file or "", *(as_text(cell).strip() for cell in self.inputs)]
