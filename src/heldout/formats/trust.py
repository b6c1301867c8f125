"""The trust file: whose keys count, in which role, and until when."""

from base64 import b64decode
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError
from heldout.formats.attestation import Der, RevokedNode
from heldout.formats.base import Count, Digest, Format, KeyId, KeyText, SiteKind, Version, Word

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


class _Root(Format):
    certificate: Der

    @field_validator("certificate")
    @classmethod
    def _of_an_authority(cls, text: str) -> str:
        from heldout.tpm import endorsement  # slow to load

        try:
            if endorsement.is_authority(endorsement.certificate(b64decode(text))):
                return text
        except EvidenceError as error:
            raise ValueError(str(error)) from None
        raise ValueError("it is not an authority's certificate; give the root")


class TpmRoot(_Root):
    """The certificate of a maker whose TPMs count at one site."""

    site: Word


class TimeAuthority(_Root):
    """The root certificate of an RFC 3161 time-stamping authority."""

    name: Word
    # In an operator's own file: where its control plane asks for stamps.
    url: Annotated[str, Field(pattern=r"^https?://[!-~]{1,500}$")] | None = None


class EndorsementKey(Format):
    """Once a site has any of these, only the TPMs that they name count there."""

    site: Word
    key: Digest


class Boot(Format):
    """The reference values of one good boot; see `heldout.tpm.boot_values`."""

    site: Word
    name: Word
    firmware: Digest
    kernel: Digest
    initrd: Digest
    command_line: Digest
    registers: Digest


class NodeRevocation(RevokedNode):
    """An entry of a site's signed list. It binds only the nodes that this site certified."""

    site: Word


class Trust(Format):
    version: Version
    witnesses: Count = 0  # how many must have cosigned a checkpoint
    keys: list[TrustedKey] = []
    sites: list[TrustedSite] = []  # a site has one entry for each of its keys
    revoked: list[Revocation] = []
    # A control plane sends none of these to its clients: the first release would refuse them.
    tpm_roots: list[TpmRoot] = Field(default=[], exclude=True)
    endorsement_keys: list[EndorsementKey] = Field(default=[], exclude=True)
    boots: list[Boot] = Field(default=[], exclude=True)
    revoked_nodes: list[NodeRevocation] = Field(default=[], exclude=True)
    time_authorities: list[TimeAuthority] = Field(default=[], exclude=True)
    require_time_stamp: bool = Field(default=False, exclude=True)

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
        if self.require_time_stamp and not self.time_authorities:
            raise ValueError("it requires a time stamp, and lists no authority; add one")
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

    def node_revoked_since(self, site: str, key: str) -> int | None:
        """The time from which a site has revoked the node with this key id, if it has."""
        listed = (r.since for r in self.revoked_nodes if (r.site, r.key) == (site, key))
        return min(listed, default=None)

    def for_one_record(self) -> Self:
        """Without what only a bundle that was fetched late enough can show."""
        return self.model_copy(update={"witnesses": 0, "require_time_stamp": False})

    def live(self) -> Self:
        """Without the keys that can no longer sign anything."""
        if not self.revoked:
            return self
        keys = [k for k in self.keys if self.counts(k.public.id)]
        sites = [s for s in self.sites if self.counts(s.public.id)]
        return self.model_copy(update={"keys": keys, "sites": sites})
