"""Remembers the digests of large files, so that unchanged weights are not read for every plan.

A note is only a shortcut. Whatever is sent is hashed again, and the node hashes all that it uses.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from heldout import archive, files
from heldout.encoding import read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.base import Digest, Format, Version

LEAST_BYTES = 8 << 20
# A file system may keep times to 2 s, so a later change to a newer file could leave them alike.
SETTLED_SECONDS = 3


class Digests(Format):
    digest: Digest
    manifest: Digest | None


class _Note(Format):
    version: Version = 1
    state: Digest
    digests: Digests


def note_for(folder: Path, path: Path, kind: str) -> Path:
    """Where the note on this path lies. `kind` tells apart the ways to hash one path."""
    return folder / sha256(b"%b %b" % (kind.encode(), os.fsencode(path.resolve())))


def recall_or_find(
    note: Path | None, entries: Sequence[archive.Entry], find: Callable[[], Digests]
) -> Digests:
    """The noted digests, if no entry has changed since. Otherwise those that `find` gives."""
    large = sum(entry.size for entry in entries) >= LEAST_BYTES
    if not (note and large and (state := _state(entries))):
        return find()
    with suppress(OSError, EvidenceError):
        if (known := _Note.parse(read_json(note.read_bytes()))).state == state:
            return known.digests
    found = find()
    if _state(entries) == state:
        with suppress(OSError):
            note.parent.mkdir(mode=0o700, exist_ok=True)
            files.write(note, _Note(state=state, digests=found).encode(), 0o600)
    return found


def _state(entries: Sequence[archive.Entry]) -> str | None:
    """A digest of all that changes with the files, or None while any is too new to tell.

    `cp -p` and `touch` can set a file's time of modification back, but not its time of change.
    """
    settled, lines = time.time() - SETTLED_SECONDS, []
    for entry in entries:
        facts: tuple[object, ...] = (entry.name, entry.is_dir, entry.executable, entry.size)
        if entry.path and not entry.is_dir:
            try:
                seen = entry.path.stat()
            except OSError:
                return None
            if seen.st_ctime > settled:
                return None
            facts += (seen.st_dev, seen.st_ino, seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns)
        lines.append(facts)
    return sha256(ascii(lines).encode())
