"""A folder's manifest: the SHA-256 of each file, in one list whose own digest names the folder.

The list starts with the line `heldout folder v2`. Then each file and folder, in the order of the
names' bytes, has `KIND DIGEST NAME` and a zero byte. KIND is `file`, `program` (an executable
file) or `folder`, whose DIGEST is `-`.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from heldout import archive

_MOST_THREADS = 32


def digest(entries: Sequence[archive.Entry]) -> str:
    """The digest of the manifest of a folder that `archive.scan` listed, hashed on every core."""
    files = [entry for entry in entries if not entry.is_dir]
    threads = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        return digest_from(entries, dict(threads.map(_hashed, files)))
    finally:
        threads.shutdown(cancel_futures=True)


def digest_from(entries: Sequence[archive.Entry], digests: Mapping[str, str]) -> str:
    """The same, from each file's SHA-256 as `archive.pack` or `archive.unpack` found it."""
    listing = hashlib.sha256(b"heldout folder v2\n")
    for entry in sorted(entries, key=lambda entry: archive.raw_name(entry.name)):
        if entry.is_dir:
            start = "folder -"
        else:
            start = f"{'program' if entry.executable else 'file'} {digests[entry.name]}"
        listing.update(b"%b %b\0" % (start.encode(), archive.raw_name(entry.name)))
    return listing.hexdigest()


def _hashed(entry: archive.Entry) -> tuple[str, str]:
    content = hashlib.sha256()
    for piece in archive.contents(entry):
        content.update(piece)
    return entry.name, content.hexdigest()
