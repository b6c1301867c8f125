"""An exported ledger: JSON Lines. A `Header`, then one `Entry` or `Hidden` for each leaf, in order.

A `Document` stands once, just before the first entry that names it.
"""

from typing import Annotated, Literal

from pydantic import Field

from heldout.formats.base import Count, Digest, Format, Version

MAX_LINE_BYTES = 2 << 20
MAX_DATASETS = 30_000
MAX_KEPT_BYTES = 256 << 20  # of documents that a later entry still needs


class Header(Format):
    format: Literal["heldout-ledger"]
    version: Version
    checkpoint: str
    datasets: list[Digest] = Field(min_length=1, max_length=MAX_DATASETS)  # their terms


class Hidden(Format):
    """The leaf of another dataset's event."""

    leaf: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]


class Document(Format):
    document: str  # base64
    last: Count  # the last entry that names it, after which a reader may forget it
