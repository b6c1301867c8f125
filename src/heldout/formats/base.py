"""What the formats share: a strict base model and the constrained field types."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema

from heldout.crypto.keys import PublicKey
from heldout.encoding import canonical
from heldout.errors import EvidenceError
from heldout.reasons import REASONS

Level = Literal["simulated", "operator", "centre"]
LEVELS: tuple[Level, ...] = get_args(Level)
SiteKind = Literal["simulator", "account", "lab", "centre"]
HIGHEST_LEVEL: dict[SiteKind, Level] = {
    "simulator": "simulated",
    "account": "operator",
    "lab": "centre",
    "centre": "centre",
}
Property = Literal["tpm", "measured-boot", "cleared-memory", "microvm"]
PROPERTIES: tuple[Property, ...] = get_args(Property)
Outcome = Literal["succeeded", "failed", "refused"]
Role = Literal["model", "relay", "harness"]
ROLES: tuple[Role, ...] = get_args(Role)
PLAN_VERSIONS = (1, 2)  # also of the statements that take their version from the plan
MAX_LISTED_FAULTS = 10_000  # pydantic lists all of a value's faults or none, at a kilobyte each


def _key(text: str) -> str:
    PublicKey.from_text(text)
    return text


def _reason(code: str) -> str:
    if code not in REASONS:
        raise ValueError("not a known reason code")
    return code


def _version(number: int) -> int:
    if number != 1:
        raise ValueError(f"this release reads version 1, not {number}; upgrade heldout")
    return number


Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Nonce = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Base64 = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")
]
KEY_ID = r"^SHA256:[A-Za-z0-9+/]{43}$"
KeyId = Annotated[str, Field(pattern=KEY_ID)]
KeyText = Annotated[str, AfterValidator(_key)]
Recipient = Annotated[str, Field(pattern=r"^age1[a-z0-9]{58}$")]
Reason = Annotated[str, AfterValidator(_reason)]
Version = Annotated[int, AfterValidator(_version)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")]
# No control characters, so that text from a bundle is safe to print.
Label = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=200)]
Text = Annotated[str, Field(pattern=r"^[^\p{Cc}]*$", max_length=1000)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Positive = Annotated[int, Field(ge=1, lt=2**53)]


def printable(text: str, limit: int = 1000) -> str:
    """Any text, made fit for a `Text` field."""
    text = text.strip()[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def _stop_at_first_bad_item(schema: Any) -> None:
    """Otherwise a list of empty objects costs an error for each field of each of them."""
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        for inner in schema.values():
            _stop_at_first_bad_item(inner)


class Format(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def __get_pydantic_core_schema__(cls, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(kind)
        _stop_at_first_bad_item(schema)
        return schema

    @classmethod
    def parse(cls, value: Any) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            if (count := error.error_count()) > MAX_LISTED_FAULTS:
                raise EvidenceError(f"{cls.__name__}: it has {count:,} faults") from None
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or cls.__name__
            raise EvidenceError(printable(f"{where}: {first['msg']}", 300)) from None

    def encode(self) -> bytes:
        return canonical(self.model_dump())


class Statement(Format):
    """The predicate of a signed statement. Its version is part of the predicate type."""

    KIND: ClassVar[str]
    SUBJECT: ClassVar[str]  # the digest field that is the in-toto subject
    VERSIONS: ClassVar[tuple[int, ...]] = (1,)  # those that this release reads and writes

    version: SkipJsonSchema[int] = Field(default=1, exclude=True)

    def subjects(self) -> dict[str, str]:
        return {self.SUBJECT: getattr(self, self.SUBJECT)}
