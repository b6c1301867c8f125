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
from heldout.formats.offer import Offer
from heldout.formats.plan import Terms
from heldout.formats.trust import KeyRole
from heldout.formats.v1 import convert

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
    """The envelope of a statement, in its own version. Raises NeedsLaterVersion."""
    if body.version == 1:
        fields = convert.downgraded(body)
        subjects = convert.STATEMENTS[body.KIND].model_construct(**fields).subjects()
    else:
        fields, subjects = body.model_dump(), body.subjects()
    return dsse.sign(key, dsse.statement(body.KIND, subjects, fields, body.version))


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


def kind_of_terms(envelope: bytes) -> type[Terms]:
    """Whether an envelope claims to be a provider's offer, or else a dataset's terms."""
    return Offer if is_of_kind(Offer, envelope) else Terms


def terms_in(envelope: bytes) -> Terms:
    """What a dataset's terms or an offer say, whoever signed them."""
    return unverified(kind_of_terms(envelope), envelope)


def owners_role(kind: type[Terms]) -> KeyRole:
    return "provider" if kind is Offer else "evaluator"


def is_of_kind(kind: type[Statement], envelope: bytes) -> bool:
    """Whether an envelope claims to be of this kind, in a version that this release reads."""
    return _predicate_type(read_json(dsse.split(envelope)[0])) in _versions(kind)


def _predicate_type(content: object) -> str:
    return str(content.get("predicateType") if isinstance(content, dict) else None)


def _versions(kind: type[Statement]) -> dict[str, int]:
    return {dsse.predicate_type(kind.KIND, version): version for version in kind.VERSIONS}


def _parse(kind: type[S], payload: bytes) -> S:
    """Read a payload by the rules of its own version, and return it in the current format."""
    content, known = read_json(payload), _versions(kind)
    found = _predicate_type(content)
    if (version := known.get(found)) is None:
        later = found.startswith(dsse.predicate_type(kind.KIND, 0)[:-1])
        raise EvidenceError(
            f"its type is {found[:60]!r}; this release reads {' and '.join(known)}"
            + (". Upgrade heldout" if later else "")
        )
    predicate = content.get("predicate")
    if isinstance(predicate, dict) and "version" in predicate:
        raise EvidenceError("version: only the predicate type may give it")
    if version == 1:
        written = convert.STATEMENTS[kind.KIND].parse(predicate)
        body = kind.parse(convert.upgraded(written))
    else:
        fields = predicate | {"version": version} if isinstance(predicate, dict) else predicate
        written = body = kind.parse(fields)
    if content != dsse.statement(kind.KIND, written.subjects(), predicate, version):
        raise EvidenceError("its subjects or fields are not those of its content")
    return body
