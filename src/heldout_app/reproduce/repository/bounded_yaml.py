"""Parses a repository's YAML within stated limits. Aliases can make a few lines into gigabytes."""

from typing import Any

import yaml

MAX_VALUES = 250_000  # with each alias counted as all that it stands for
MAX_DEPTH = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML can be built without libyaml


class TooLarge(ValueError):
    """The text may be valid YAML, but it is past one of the limits."""


def load(text: str) -> Any:
    """The document's value. Raises TooLarge, or what `yaml.safe_load` raises."""
    values, named = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []  # each collection's anchor, and the values before it
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            named[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        values += named.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MAX_VALUES:
            raise TooLarge(f"it holds more than {MAX_VALUES:,} values")
        if len(opened) > MAX_DEPTH:
            raise TooLarge(f"it is nested deeper than {MAX_DEPTH} levels")
    return yaml.load(text, _LOADER)
