"""What a provider signs: a sealed model, and the terms on which it may be run."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from heldout.config import protocols
from heldout.formats.base import Digest, Format, Label, Positive, Word
from heldout.formats.plan import Argument, Folder, Model, Terms, Variable

PROVIDER: Final = "provider"  # the role of an offer's signer, who also holds its key
# The names within an offer's ciphertext. The last is a `Start`.
IMAGE, INPUTS, KERNEL, START = "image", "inputs", "kernel", "start.json"


class Offer(Terms):
    """Terms, as for a dataset, in which `signers` are the evaluators who may run the model."""

    KIND = "offer"
    VERSIONS = (2,)

    key_holder: Literal["provider"]  # type: ignore[assignment]
    model: Model  # exactly as a plan must have it
    protocol: protocols.Protocol | None  # this and the next help the built-in harness to call it
    served_name: Label | None
    sites: list[Word] = Field(max_length=100)  # by name; any, if it is empty
    # "builtin", or the digest of an image or of a whole harness. With `approve`, none means any.
    harnesses: list[Literal["builtin"] | Digest] = Field(max_length=100)
    # What else may stand in the run, each by the digest of its image or of the whole container.
    services: list[Literal["any"] | Digest] = Field(default=[], max_length=100)
    sandboxes: list[Literal["any"] | Digest] = Field(default=[], max_length=100)
    as_service: bool = False  # whether it may itself be a service, beside the evaluator's model
    approve: bool  # the provider's broker answers only plans that they have approved by hand
    max_calls: Positive  # this and the next two are for each run
    max_reply_bytes: Positive
    max_metric_bits: Annotated[int, Field(ge=1, le=100_000)]  # where only metrics leave the node

    @model_validator(mode="after")
    def _of_its_ciphertext(self) -> Self:
        image = self.model.image
        sealed = (self.ciphertext, self.data.size, self.data.files)
        if not self.model.offered or (image.digest, image.size, image.files) != sealed:
            raise ValueError("its model must be its own ciphertext")
        if not (self.harnesses or self.approve):
            raise ValueError("it must name its harnesses, or require approval")
        return self


class Start(Format):
    """How an offered model is started. It is sealed with the weights."""

    command: list[Argument] = []
    workdir: Folder | None = None
    env: dict[Variable, Argument] = {}
