"""A bundle is a zip. This reads one without unpacking it to disk, and writes one."""

import hashlib
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from heldout import bounded_zip, files
from heldout.errors import EvidenceError, InputError
from heldout.formats.record import Member

MAX_MEMBERS = 64
MAX_MEMBER_BYTES = 1 << 20
MAX_RESULTS_BYTES = 17 << 30
_FILE_MANAGER = ("__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini")
_BROKEN = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    OSError,
    OverflowError,
    ValueError,
)


@dataclass(frozen=True)
class Bundle:
    content: dict[str, bytes]  # every member but the sealed results
    digests: dict[str, str]


def read(path: Path) -> Bundle:
    with opened(path) as file:
        return read_from(file)


def read_from(file: IO[bytes]) -> Bundle:
    bundle = Bundle({}, {})
    try:
        size = file.seek(0, os.SEEK_END)
        with bounded_zip.opened(file, MAX_MEMBER_BYTES) as archive:
            for member in _members(archive, size):
                _take(archive, member, bundle)
    except _BROKEN as error:
        raise EvidenceError(f"not a readable zip ({error}); fetch the bundle again") from None
    return bundle


@contextmanager
def results(path: Path) -> Iterator[IO[bytes]]:
    """The sealed results of a bundle that `read` accepted."""
    with (
        opened(path) as file,
        zipfile.ZipFile(file) as zipped,
        zipped.open(Member.RESULTS) as data,
    ):
        yield data


def write(path: Path, members: Mapping[str, bytes | Path]) -> None:
    with files.replacing(path) as file:
        for _ in zipping(file, members):
            pass


def zipping(file: IO[bytes], members: Mapping[str, bytes | Path]) -> Iterator[None]:
    """Writes the zip, and pauses after each MiB, so that a caller can pass it on as it grows."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in sorted(members.items()):
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            if isinstance(data, bytes):
                archive.writestr(info, data)
                continue
            info.file_size = data.stat().st_size
            with data.open("rb") as source, archive.open(info, "w") as target:
                while piece := source.read(1 << 20):
                    target.write(piece)
                    yield


def opened(path: Path, what: str = "bundle") -> IO[bytes]:
    try:
        return path.open("rb")
    except IsADirectoryError:
        raise InputError(
            f"cannot read the {what} {path}: it is a folder. Name one file"
            + (", such as a shard-N.zip in a folder of shards." if what == "bundle" else ".")
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from None


def _take(archive: zipfile.ZipFile, member: zipfile.ZipInfo, bundle: Bundle) -> None:
    name, digest, size = member.filename, hashlib.sha256(), 0
    with archive.open(member) as source:
        while chunk := source.read(1 << 20):  # zipfile stops at the size that the member declares
            digest.update(chunk)
            size += len(chunk)
            if name != Member.RESULTS:
                bundle.content[name] = bundle.content.get(name, b"") + chunk
    if size != member.file_size:
        raise EvidenceError(f"member {name!r} is shorter than it declares")
    bundle.digests[name] = digest.hexdigest()


def _members(archive: zipfile.ZipFile, zip_size: int) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    names = [member.orig_filename for member in members]
    if len(members) > MAX_MEMBERS:
        raise EvidenceError(f"more than {MAX_MEMBERS} members")
    if extras := [n for n in names if any(part in _FILE_MANAGER for part in n.split("/"))]:
        raise EvidenceError(f"a file manager added {extras[0]!r}; zip the original members alone")
    if Member.RECORD not in names and any(n.endswith(f"/{Member.RECORD}") for n in names):
        raise EvidenceError("the members are inside a wrapping folder; zip them without it")
    for member, name in zip(members, names, strict=True):
        limit = MAX_RESULTS_BYTES if name == Member.RESULTS else MAX_MEMBER_BYTES
        faults = {
            "does not belong in a bundle": name not in Member.ALL or name != member.filename,
            "is repeated": names.count(name) > 1,
            "is empty": member.file_size == 0,
            f"is larger than {limit} bytes": member.file_size > limit,
            "misstates its size": member.compress_size > zip_size
            or (member.compress_type == 0 and member.compress_size != member.file_size),
            # Ciphertext does not compress, so this bounds the work by the file's own size.
            "inflates too far": member.file_size > max(MAX_MEMBER_BYTES, 2 * member.compress_size),
            "is encrypted": member.flag_bits & 1,
            "is neither stored nor deflated": member.compress_type not in (0, 8),
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise EvidenceError(f"member {name[:80]!r} {fault}")
    return members
