"""The trust file: whose keys count, and in which role."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from heldout.formats.base import Format, KeyText, SiteKind, Version, Word
from heldout.keys import PublicKey

KeyRole = Literal["operator", "evaluator", "ledger", "broker"]


class TrustedKey(Format):
    role: KeyRole
    name: Annotated[str, Field(pattern=r"^[!-*,-~]{1,200}$")]  # a ledger's is its origin
    key: KeyText


class TrustedSite(Format):
    name: Word
    kind: SiteKind
    key: KeyText
    unconfirmed: bool = False  # the key came from the operator, not from the site


class Trust(Format):
    version: Version
    keys: list[TrustedKey] = []
    sites: list[TrustedSite] = []

    @model_validator(mode="after")
    def _one_role_each(self) -> Self:
        listed = [k.key for k in self.keys] + [s.key for s in self.sites]
        if len(set(listed)) != len(listed):
            raise ValueError("a key is listed twice; each key has one role")
        ledgers = [k.name for k in self.keys if k.role == "ledger"]
        for names in (ledgers, [s.name for s in self.sites]):
            if len(set(names)) != len(names):
                raise ValueError("two sites or two ledgers have one name; keep one of them")
        return self

    def keys_of(self, role: KeyRole) -> list[PublicKey]:
        return [PublicKey.from_text(k.key) for k in self.keys if k.role == role]

    def site(self, name: str) -> TrustedSite | None:
        return next((s for s in self.sites if s.name == name), None)
