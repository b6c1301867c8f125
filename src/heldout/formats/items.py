"""The root that a run signs over its items' results, and a disclosure of some of them."""

from typing import Annotated, Literal

from pydantic import Field

from heldout.formats.base import Count, Digest, Format, Label, Positive
from heldout.formats.plan import MetricName

MOST_ITEMS = 10_000_000
MOST_DISCLOSED = 10_000


class ItemRoot(Format):
    root: Digest
    count: Annotated[int, Field(ge=1, le=MOST_ITEMS)]
    # The runner found that the mean of the items' marks is the signed value of each of these.
    metrics: list[MetricName] = Field(min_length=1)


class ItemResult(Format):
    """What the harness recorded for one item. Any value that was not text is JSON here."""

    item: Positive
    input: str | None
    label: str | None
    answer: str | None
    marks: dict[MetricName, float]


class ProvenItem(ItemResult):
    position: Count  # of its leaf
    salt: Digest
    path: list[Digest] = Field(max_length=64)


class Sample(Format):
    size: Positive
    seed: Label


class Disclosure(Format):
    format: Literal["heldout-disclosure"]
    version: Literal[1]
    sample: Sample | None
    items: list[ProvenItem] = Field(min_length=1, max_length=MOST_DISCLOSED)
