"""Spares an audit from checking one statement twice: a record names its terms and plan again."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, cast

from heldout.crypto.keys import PublicKey
from heldout.statements import S, Signed, verified

_STATEMENTS = 256
_MAX_BYTES = 8 << 10  # of an envelope that is kept, so that memory stays small


class Remembering:
    """A `Verifier`. An answer is used again only for the same kind, bytes and trusted keys."""

    def __init__(self) -> None:
        self._recent: Any = lru_cache(_STATEMENTS)(verified)

    def __reduce__(self) -> tuple[type["Remembering"], tuple[()]]:
        """A pickled copy remembers nothing."""
        return Remembering, ()

    def __call__(self, kind: type[S], envelope: bytes, keys: Iterable[PublicKey]) -> Signed[S]:
        check = self._recent if len(envelope) <= _MAX_BYTES else verified
        return cast(Signed[S], check(kind, envelope, tuple(keys)))
