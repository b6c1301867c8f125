"""Tells a key that the trust file lacks from a fault in the evidence, and says how to add it."""

import re
from collections.abc import Collection, Iterable

from heldout.crypto import dsse
from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError
from heldout.formats.base import KEY_ID
from heldout.formats.trust import Trust
from heldout.statements import S, Signed, Verifier

_COMMANDS = {
    "operator": "operator NAME KEY",
    "evaluator": "evaluator NAME KEY",
    "provider": "provider NAME KEY",
    "broker": "broker NAME KEY",
    "site": "site NAME KEY --kind KIND",
    "ledger": "ledger ORIGIN KEY",
}


class MissingKey(EvidenceError):
    """The trust file lacks a key. That says nothing of the evidence, for or against."""

    def __init__(self, fault: str, role: str) -> None:
        super().__init__(
            f"{fault}. If you trust that {role}, get the key from them, and add it with "
            f"`heldout trust add {_COMMANDS[role]} --trust FILE`"
        )


def signed_by(
    role: str,
    kind: type[S],
    envelope: bytes,
    keys: Iterable[PublicKey],
    trust: Trust,
    verified: Verifier,
    among: Collection[str] | None = None,
) -> Signed[S]:
    """Open a statement that one of `keys` must have signed.

    Raises MissingKey if the trust file does not list the signer at all, and otherwise
    EvidenceError. With `among`, only a signer of one of those ids would be worth adding.
    """
    try:
        return verified(kind, envelope, keys)
    except EvidenceError:
        signer = dsse.split(envelope)[1]
        listed = {key.public.id for key in trust.keys} | {site.public.id for site in trust.sites}
        wanted = re.fullmatch(KEY_ID, signer) and (among is None or signer in among)
        if signer in listed or not wanted or not trust.counts(signer):
            raise
    fault = f"it names {signer} as its signer, which is not trusted: the trust file lacks this"
    raise MissingKey(f"{fault} {role}'s key", role)
