"""What makes a plan one shard of a set: an ordinary run on part of the items."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from heldout.formats.base import Count, Format, Nonce, Positive

MOST_SHARDS = 1000


class Shard(Format):
    set: Nonce  # the same for all shards of one evaluation
    number: Positive  # from 1
    total: Annotated[int, Field(ge=1, le=MOST_SHARDS)]
    attempt: Positive  # at this shard, from 1

    @model_validator(mode="after")
    def _within_the_set(self) -> Self:
        if self.number > self.total:
            raise ValueError("its number is above its total")
        return self


class Share(Format):
    """What a shard signs for one metric: so many of its items were right."""

    right: Count
    of: Count

    @model_validator(mode="after")
    def _no_more_than_all(self) -> Self:
        if self.right > self.of:
            raise ValueError("more items are right than there are")
        return self
