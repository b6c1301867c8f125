"""What the plan tells the harness. `builtin_harness` checks it and fills in the defaults."""

from dataclasses import dataclass, field
from typing import Any


class DatasetError(ValueError):
    """Ends the evaluation. Its message names the cause and the fix, and quotes no item."""


@dataclass(frozen=True)
class Settings:
    """The plan's `[harness.builtin]` table, with its defaults filled in."""

    inputs: list[str]
    label: str | None  # None: each subfolder is a label
    file: str | None
    files: str | None
    columns: list[str] | None
    delimiter: str | None
    quotes: bool | None
    encoding: str | None
    decimal: str | None
    route: str
    request: list[Any] | None  # see `template`; None sends a file's bytes
    content_type: str
    answer: str
    answers: dict[str, str]
    ignore_case: bool | None
    range: list[float] | None
    unanswered: str
    concurrency: int
    metrics: list[str]
    accept: list[str] = field(default_factory=list)

    def doubt(self, kind: str, message: str) -> None:
        """Refuse what is probably a mistake, unless the plan says that it is meant."""
        if kind not in self.accept:
            raise DatasetError(f'{message} If it is right as it is, set accept = ["{kind}"].')

    @property
    def wanted(self) -> list[str]:
        """The columns that are read: the inputs, then the label."""
        return [*self.inputs, self.label or ""]

    @property
    def classifies(self) -> bool:
        """Whether a metric treats the labels as classes."""
        return "accuracy" in self.metrics or "macro_f1" in self.metrics
