"""An offer as a provider types it. Sealing turns it into `heldout.formats.offer.Offer`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from heldout.config import config_files, planfile
from heldout.config.planfile import FilePath, Size
from heldout.formats.base import (
    Digest,
    Format,
    KeyText,
    Label,
    Level,
    Positive,
    Property,
    SiteKind,
    Version,
    Word,
)
from heldout.formats.plan import Allowance
from heldout.formats.trust import Name


class Admitted(planfile.Part):
    """A harness, service or sandbox that the offer admits, exactly as a plan must give it."""

    image: FilePath  # or a SHA-256; or "builtin" for a harness, and "any" for the others


def _image_alone(value: Any) -> Any:
    return {"image": value} if isinstance(value, str) else value


Listed = Annotated[list[Annotated[Admitted, BeforeValidator(_image_alone)]], Field(max_length=100)]


class Terms(Format):
    # Each one's public key, or their name in trust.toml. In an embedded home, by default its own.
    evaluators: list[Name | KeyText] = Field(default=[], max_length=100)
    harnesses: Listed = []
    services: Listed = []
    sandboxes: Listed = []
    as_service: bool = False
    approve: bool = False
    min_level: Level = "centre"
    site_kinds: list[SiteKind] = []
    sites: list[Word] = Field(default=[], max_length=100)
    allow: list[Allowance] = []
    require: list[Property] = []
    endorsement_keys: list[Digest] = Field(default=[], max_length=4000)
    node_releases: list[Digest] = Field(default=[], max_length=100)
    max_runs: Positive | None = None
    max_calls: Positive = 100_000
    max_reply_bytes: Size = 64 << 20
    results: Literal["items", "metrics"] = "items"
    max_metric_bits: Annotated[int, Field(ge=1, le=100_000)] = 256
    share_log: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.harnesses or self.approve):
            raise ValueError('list harnesses, like harnesses = ["builtin"], or set approve = true')
        if self.results == "metrics" and self.share_log:
            raise ValueError('with results = "metrics" no log leaves the node; remove share_log')
        if self.results == "metrics" and {"node-network", "allow-list"} & set(self.allow):
            raise ValueError("a harness with a network could send more than metrics; allow none")
        return self


class OfferFile(Format):
    version: Version = 1
    name: Label
    model: planfile.Model
    terms: Terms

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if "microvm" in self.terms.require and self.model.isolation != "microvm":
            raise ValueError('to require microvm, give [model] isolation = "microvm"')
        return self


def read(path: Path) -> OfferFile:
    return config_files.load(OfferFile, path, "offer")
