"""What the checks need to know of a dataset. It grows with the labels, and not with the rows."""

import json
from collections import Counter

from . import values
from .item import Item
from .rows import Rows, Spelling
from .settings import Settings

FEW = 50  # More distinct values than this are hardly a set of labels.


class Tally:
    def __init__(self, settings: Settings) -> None:
        self.rows = 0
        self.firsts: dict[Spelling, Item] = {}  # the first item with each spelling of a label
        self.last: Item | None = None
        self.groups = Counter[str]()
        self.some_inputs: set[tuple[str, ...]] = set()  # all of them, until they are not few
        self.copies = set(range(len(settings.inputs)))  # inputs that have always been the label
        self.input_bytes = 0
        self._spellings = Counter[Spelling]()

    def add(self, rows: Rows) -> None:
        """Count a batch of a table's rows, or raise `DatasetError` for a label."""
        if not rows.lines:
            return
        self.rows += len(rows.lines)
        self._spellings.update(rows.spellings)
        if len(self._spellings) > len(self.firsts):
            for at, spelling in enumerate(rows.spellings):
                if spelling not in self.firsts:
                    self.firsts[spelling] = rows.item(at)
        self.last = rows.item(-1)
        self.groups.update(rows.groups or ())
        for column in rows.inputs:
            text = "".join(column) if rows.textual else json.dumps(column, ensure_ascii=False)
            self.input_bytes += len(text.encode(errors="replace"))
        if len(self.some_inputs) <= FEW:
            cells = (
                map(values.as_text, column) for column in [rows.files or [], *rows.inputs] if column
            )
            self.some_inputs.update(zip(*cells, strict=True))
        self.copies = {at for at in self.copies if all(_is_copy(item, at) for item in rows)}

    def add_file(self, item: Item) -> None:
        """Count an item whose label is its folder."""
        self.rows += 1
        self._spellings[item.written] += 1
        self.firsts.setdefault(item.written, item)

    def counts(self) -> Counter[values.Key]:
        """Count the items of each label."""
        found = Counter[values.Key]()
        for spelling, count in self._spellings.items():
            found[self.firsts[spelling].label.key] += count
        return found

    def alone(self) -> list[Item]:
        """List the items whose label occurs only once."""
        counts = self.counts()
        return [item for item in self.firsts.values() if counts[item.label.key] == 1]


def _is_copy(item: Item, at: int) -> bool:
    text = values.as_text(item.inputs[at])
    return values.value(text, True).key == values.value(item.label.text, True).key
