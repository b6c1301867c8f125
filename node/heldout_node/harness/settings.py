"""What the plan tells the harness. `builtin_harness` checks it and fills in the defaults."""

from dataclasses import dataclass, field
from typing import Any

BY_FILE = "{file}"  # as `group`: each table's name is its rows' group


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
    sheet: str | None = None
    skip_labels: list[str] = field(default_factory=list)
    extract: str | dict[str, str] | None = None
    prompt: list[Any] | None = None  # see `template`
    choices: list[int] = field(default_factory=list)  # positions among the inputs
    choice_label: str = "letter"
    shots: int = 0
    group: str | None = None
    groups: list[str] = field(default_factory=list)
    judge: dict[str, Any] | None = None  # service, route, rubric, and the request's other keys

    def doubt(self, kind: str, message: str) -> None:
        """Refuse what is probably a mistake, unless the plan says that it is meant."""
        if kind not in self.accept:
            raise DatasetError(f'{message} If it is right as it is, set accept = ["{kind}"].')

    @property
    def wanted(self) -> list[str]:
        """The columns that are read: the inputs, any group's, and last the label."""
        group = [self.group] if self.group and self.group != BY_FILE else []
        return [*self.inputs, *group, self.label or ""]

    @property
    def classifies(self) -> bool:
        """Whether a metric treats the labels as classes."""
        return not self.judge and ("accuracy" in self.metrics or "macro_f1" in self.metrics)
