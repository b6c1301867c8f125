"""Reads single files out of a verified bundle's sealed results, without writing them to disk."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from heldout import archive, bundle
from heldout.crypto import age
from heldout.errors import EvidenceError

_LIMITS = archive.Limits(bundle.MAX_RESULTS_BYTES, 2_000_000)


def each(identity: str, path: Path, digest: str) -> Iterator[tuple[str, archive.Member]]:
    """Yield each file's name and contents. Rely on none of them until the last has been yielded.

    Raises EvidenceError if the results are sealed to another key, or do not have this digest.
    """
    seen = hashlib.sha256()
    with bundle.results(path) as sealed:

        def read(size: int) -> bytes:
            piece = sealed.read(size)
            seen.update(piece)
            return piece

        yield from archive.members(age.Decryptor(identity, read).read, _LIMITS)
    if seen.hexdigest() != digest:
        raise EvidenceError("they are not the results that were verified")
