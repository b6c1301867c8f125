"""Seals a file or folder, and opens sealed results: age around a tar stream."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from heldout import archive, files, streams
from heldout.bundle import MAX_RESULTS_BYTES
from heldout.crypto import age
from heldout.errors import EvidenceError, InputError
from heldout.formats.plan import Extent

Progress = Callable[[int, int], None]  # bytes done, and in all

_MOST_RESULTS = archive.Limits(MAX_RESULTS_BYTES, 2_000_000)
_LOG = re.compile(r"logs/(model|harness|runner|relay|(?:service|relay)-[a-z0-9-]+)\.log")
_MOST_LOG_BYTES = 16 << 20  # the highest `limits.log_bytes`
_FLUSH_EVERY = 16 << 20


@dataclass(frozen=True)
class Sealed:
    key: str
    digest: str
    extent: Extent


def _entries(path: Path) -> list[archive.Entry]:
    # The path itself may be a link. A link within a folder could seal what nobody meant to.
    entries = archive.scan(path.resolve()) if path.is_dir() else archive.scan(path, links="inside")
    if not any(entry.size for entry in entries):
        raise InputError(f"{path} holds no data. Check the path.")
    return entries


def seal(path: Path | None, output: IO[bytes], progress: Progress = lambda *_: None) -> Sealed:
    """Without a path, the archive is empty."""
    return seal_entries(_entries(path) if path else [], output, progress)


def seal_entries(entries: list[archive.Entry], output: IO[bytes], progress: Progress) -> Sealed:
    """Encrypt an archive of these entries under a fresh key."""
    key, digest = age.generate_identity(), hashlib.sha256()
    size, done, flushed = age.encrypted_size(archive.packed_size(entries)), 0, 0

    def store(batch: bytes) -> None:
        nonlocal done, flushed
        hash_later(batch)
        done += output.write(batch)
        if done - flushed >= _FLUSH_EVERY:
            files.start_writing_out(output)
            flushed = done
        progress(done, size)

    # Without SHA instructions hashing is the slowest step, so its thread does nothing else.
    with streams.behind(digest.update) as hash_later, streams.behind(store) as write:
        encryptor = age.Encryptor(age.recipient_of(key), write)
        archive.pack(entries, encryptor.write)
        encryptor.close()
    return Sealed(key, digest.hexdigest(), Extent(size=done, files=len(entries)))


def open_results(identity: str, sealed: IO[bytes], digest: str, folder: Path) -> None:
    """`folder` appears only once every byte has been authenticated, and has this digest."""
    seen = hashlib.sha256()

    def read(size: int) -> bytes:
        piece = sealed.read(size)
        seen.update(piece)
        return piece

    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(prefix=".opening-", dir=folder.parent))
    try:
        archive.unpack(age.Decryptor(identity, read).read, partial, _MOST_RESULTS, private=True)
        if seen.hexdigest() != digest:
            raise EvidenceError("they are not the results that were verified")
        partial.replace(folder)
    except BaseException:
        shutil.rmtree(partial)
        raise


def read_logs(identity: str, sealed: IO[bytes]) -> dict[str, bytes]:
    """The logs in sealed results, by container, read to the end and without touching disk."""
    opened = age.Decryptor(identity, sealed.read).read
    return {
        log[1]: body.read(_MOST_LOG_BYTES)
        for name, body in archive.members(opened, _MOST_RESULTS)
        if (log := _LOG.fullmatch(name))
    }
