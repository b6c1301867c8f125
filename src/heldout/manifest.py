"""A folder's manifest: the SHA-256 of each file, in one list whose own digest names the folder.

The list starts with the line `heldout folder v2`. Then each file and folder, in the order of the
names' bytes, has `KIND DIGEST NAME` and a zero byte. KIND is `file`, `program` (an executable
file) or `folder`, whose DIGEST is `-`.
"""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from heldout import archive

_MOST_THREADS = 32


def digest(entries: Sequence[archive.Entry]) -> str:
    """The digest of the manifest of a folder that `archive.scan` listed, hashed on every core."""
    ordered = sorted(entries, key=lambda entry: archive.raw_name(entry.name))
    listing = hashlib.sha256(b"heldout folder v2\n")
    threads = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        for line in threads.map(_line, ordered):
            listing.update(line)
    finally:
        threads.shutdown(cancel_futures=True)
    return listing.hexdigest()


def _line(entry: archive.Entry) -> bytes:
    if entry.is_dir:
        start = "folder -"
    else:
        content = hashlib.sha256()
        for piece in archive.contents(entry):
            content.update(piece)
        start = f"{'program' if entry.executable else 'file'} {content.hexdigest()}"
    return b"%b %b\0" % (start.encode(), archive.raw_name(entry.name))
