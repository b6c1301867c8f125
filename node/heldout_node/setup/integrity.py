"""Checks that an install is the release that it was built as."""

import os
from pathlib import Path

from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout_node import release
from heldout_node.setup import paths

_SHOWN = 20


def verify(install: Path, expected: str | None) -> str:
    """Returns the release digest, in words. Raises EvidenceError with the files that differ."""
    if not (install / "lib/heldout_node").is_dir():
        raise InputError(f"{install} holds no node code. Install it first, or name its folder.")
    if not (install / release.LISTING).is_file():
        raise EvidenceError(f"{install} lacks {release.LISTING}. Install today's release there.")
    try:
        listed = release.listing(install)
    except OSError as error:
        raise EvidenceError(f"{install} is damaged: {error}. Install it again.") from None
    built, found = _digests((install / release.LISTING).read_bytes()), _digests(listed)
    faults = [
        f"{'added' if name not in built else 'changed' if name in found else 'missing'}: {name}"
        for name in sorted(built.keys() | found.keys())
        if built.get(name) != found.get(name)
    ]
    if faults:
        more = [f"and {len(faults) - _SHOWN} more"] if faults[_SHOWN:] else []
        said = [f"{install} is not as it was built. Install it again.", *faults[:_SHOWN], *more]
        raise EvidenceError("\n  ".join(map(printable, said)))
    digest = sha256(listed)
    if expected and expected.lower().removeprefix("sha256:") != digest:
        raise EvidenceError(f"{install} is release {digest}, and not {printable(expected)}.")
    try:
        paths.require_roots_tree(paths.resolved(install))
    except InputError as error:
        raise EvidenceError(str(error)) from None
    caveat = "" if expected else " It was compared with its own list; give --release to pin it."
    return f"{install} is release {digest}, in {len(found)} files.{caveat}"


def _digests(listing: bytes) -> dict[str, str]:
    pairs = (line.partition("  ./") for line in os.fsdecode(listing).splitlines())
    return {name: digest for digest, _, name in pairs}
