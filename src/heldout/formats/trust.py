"""The trust file: whose keys count, in which role, and until when."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from heldout.crypto.keys import PublicKey
from heldout.formats.base import Count, Format, KeyId, KeyText, SiteKind, Version, Word

KeyRole = Literal["operator", "evaluator", "ledger", "broker", "witness", "provider"]
Name = Annotated[str, Field(pattern=r"^[!-*,-~]{1,200}$")]


class _Listed(Format):
    key: KeyText

    @property
    def public(self) -> PublicKey:
        return PublicKey.from_text(self.key)


class TrustedKey(_Listed):
    role: KeyRole
    name: Name  # a ledger's is its origin
    replaces: list[KeyId] = []  # a broker's earlier keys, which older terms name


class TrustedSite(_Listed):
    name: Word
    kind: SiteKind
    unconfirmed: bool = False  # the key came from the operator, not from the site


class Revocation(Format):
    """Of a listed key or a node's. It counts in the first `kept[origin]` events of a ledger alone.

    A position is used because a signer can backdate a time, but cannot insert into a ledger.
    """

    key: KeyId
    kept: dict[Name, Count] = {}


class Trust(Format):
    version: Version
    witnesses: Count = 0  # how many must have cosigned a checkpoint
    keys: list[TrustedKey] = []
    sites: list[TrustedSite] = []  # a site has one entry for each of its keys
    revoked: list[Revocation] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        listed = [k.key for k in self.keys] + [s.key for s in self.sites]
        if len(set(listed)) != len(listed):
            raise ValueError("a key is listed twice; each key has one role")
        ledgers = [k.name for k in self.keys if k.role == "ledger"]
        if len(set(ledgers)) != len(ledgers):
            raise ValueError("two ledgers have one name; keep one of them")
        if len({(s.name, s.kind) for s in self.sites}) != len({s.name for s in self.sites}):
            raise ValueError("two sites of different kinds have one name; keep one of them")
        if self.witnesses > len({k.name for k in self.keys if k.role == "witness"}):
            raise ValueError("it requires more witnesses than it lists; add their keys")
        return self

    def keys_of(self, role: KeyRole) -> list[PublicKey]:
        return [k.public for k in self.keys if k.role == role]

    def brokers(self, named: str) -> list[PublicKey]:
        """The key that some terms name, and those that have replaced it."""
        brokers = (k for k in self.keys if k.role == "broker")
        return [k.public for k in brokers if named in (k.public.id, *k.replaces)]

    def site(self, name: str) -> TrustedSite | None:
        """Its newest entry."""
        return next((s for s in reversed(self.sites) if s.name == name), None)

    def counts(self, key: str, origin: str = "", index: int = 0) -> bool:
        """Whether a signature that was logged there is unrevoked. With no place: one made now."""
        return all(index < r.kept.get(origin, 0) for r in self.revoked if r.key == key)

    def live(self) -> Self:
        """Without the keys that can no longer sign anything."""
        if not self.revoked:
            return self
        keys = [k for k in self.keys if self.counts(k.public.id)]
        sites = [s for s in self.sites if self.counts(s.public.id)]
        return self.model_copy(update={"keys": keys, "sites": sites})
