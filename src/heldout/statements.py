"""Signs our formats as statements, and opens them again: signature first, then content."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.base import Statement
from heldout.formats.node import Certificate

S = TypeVar("S", bound=Statement)


@dataclass(frozen=True)
class Signed(Generic[S]):
    """A statement whose signature has been checked. `digest` is the envelope's."""

    body: S
    signer: PublicKey
    digest: str


class Verifier(Protocol):
    """`verified`, or something that gives the same answers."""

    def __call__(self, kind: type[S], envelope: bytes, keys: Iterable[PublicKey]) -> Signed[S]: ...


def sign(key: PrivateKey, body: Statement) -> bytes:
    return dsse.sign(key, dsse.statement(body.KIND, body.subjects(), body.model_dump()))


def verified(kind: type[S], envelope: bytes, keys: Iterable[PublicKey]) -> Signed[S]:
    payload, signer = dsse.verify(envelope, keys)
    return Signed(_parse(kind, payload), signer, sha256(envelope))


def unverified(kind: type[S], envelope: bytes) -> S:
    """What an envelope says, whoever signed it."""
    return _parse(kind, dsse.split(envelope)[0])


def certify_node(
    site_key: PrivateKey, *, site: str, node: str, key: PublicKey, expires: int | None = None
) -> bytes:
    return sign(site_key, Certificate(site=site, node=node, key=key.text, expires=expires))


def _parse(kind: type[S], payload: bytes) -> S:
    content = read_json(payload)
    expected = dsse.statement(kind.KIND, {}, None)["predicateType"]
    found = content.get("predicateType") if isinstance(content, dict) else None
    if found != expected:
        raise EvidenceError(f"its type is {str(found)[:60]!r}; this release reads {expected}")
    body = kind.parse(content.get("predicate"))
    if content != dsse.statement(kind.KIND, body.subjects(), content["predicate"]):
        raise EvidenceError("its subjects or fields are not those of its content")
    return body
