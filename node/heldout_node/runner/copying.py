"""Copies one blob from the spool into node memory, and hashes it on the way.

Each digest returned is that of what arrived, whatever was asked for.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from heldout import archive, manifest, streams
from heldout.errors import EvidenceError
from heldout.formats.plan import Blob
from heldout_node.spool_pipe import SpoolPipe


def file(pipe: SpoolPipe, digest: str, size: int, path: Path) -> str:
    """Write the blob to a new file, and return its digest."""
    seen = hashlib.sha256()
    with path.open("xb") as copy, _reading(pipe, digest, size, seen.update) as read:
        while piece := read(streams.BATCH):
            copy.write(piece)
    return seen.hexdigest()


def folder(pipe: SpoolPipe, blob: Blob, path: Path) -> tuple[str, str | None]:
    """Unpack the blob as it arrives. Return its digest, and its manifest's if the plan pins one.

    Raises EvidenceError, TooLarge or OSError if the pinned bytes cannot be unpacked. Other bytes
    raise nothing, since their digest is the better reason to refuse them.
    """
    seen, fault = hashlib.sha256(), None
    digests: dict[str, str] | None = {} if blob.manifest else None
    path.mkdir()
    with _reading(pipe, blob.digest, blob.size, seen.update) as read:
        try:
            archive.unpack(read, path, archive.Limits(blob.size, blob.files), digests=digests)
        except (EvidenceError, OSError) as error:
            fault = error
            while read(streams.BATCH):
                pass
    if seen.hexdigest() != blob.digest:
        return seen.hexdigest(), None
    if fault:
        raise fault
    found = None if digests is None else manifest.digest_from(archive.scan(path), digests)
    return seen.hexdigest(), found


@contextmanager
def _reading(
    pipe: SpoolPipe, digest: str, size: int, update: Callable[[bytes], None]
) -> Iterator[archive.Read]:
    with pipe.blob(digest, size) as unhashed, streams.behind(update) as hash_later:

        def read(most: int) -> bytes:
            hash_later(piece := unhashed(most))
            return piece

        yield read
