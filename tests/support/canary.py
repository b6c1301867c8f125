"""Looks for a secret in bytes and in folders, in the encodings that software commonly uses."""

import base64
import io
import os
import re
import stat
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

_DEPTH = 4  # a bundle, its envelope, the payload, and one more inside that
_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{24,}")
_JSON_ESCAPES = re.compile(rb'\\u00([0-9a-fA-F]{2})|\\(["\\/])')
_WRAPPED = re.compile(rb"\r?\n")


def _cores(secret, encode, group, bits):
    """For each alignment, the characters that do not depend on the secret's neighbours."""
    for shift in range(group):
        first, last = -(-8 * shift // bits), 8 * (shift + len(secret)) // bits
        yield encode(bytes(shift) + secret)[first:last]


def _spellings(text):
    raw = text.encode()
    base32 = list(_cores(raw, base64.b32encode, 5, 5))
    return {
        raw,
        raw.hex().encode(),
        raw.hex().upper().encode(),
        *_cores(raw, base64.b64encode, 3, 6),
        *_cores(raw, base64.urlsafe_b64encode, 3, 6),
        *base32,
        *map(bytes.lower, base32),
        text.encode("utf-16-le"),
        text.encode("utf-16-be"),
    }


def _unescaped(data):
    yield data
    yield _WRAPPED.sub(b"", data)
    yield unquote_to_bytes(data)
    yield unquote_to_bytes(data.replace(b"+", b" "))
    yield _JSON_ESCAPES.sub(lambda m: m[2] or chr(int(m[1], 16)).encode(), data)


def _contents(data):
    """What is packed inside: zip members, gzip streams, and base64 such as a DSSE payload."""
    if b"PK\x05\x06" in data:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield from map(archive.read, archive.namelist())
    for start in re.finditer(b"\x1f\x8b\x08", data):
        with suppress(zlib.error):
            yield zlib.decompressobj(wbits=31).decompress(data[start.start() :])
    for run in _BASE64.findall(data):
        yield base64.urlsafe_b64decode(run + b"A" * (-len(run) % 4))


class Search:
    def __init__(self, secret):
        self._spellings = _spellings(secret)
        self._clean = set()  # versions of files: an image is read once, however many runs use it

    def finds(self, data, depth=_DEPTH):
        if b"SIF_MAGIC" in data[:64]:  # an image is large, and holds no text to unescape
            return any(word in data for word in self._spellings)
        if any(word in view for view in set(_unescaped(data)) for word in self._spellings):
            return True
        return depth > 0 and any(self.finds(part, depth - 1) for part in set(_contents(data)))

    def under(self, *folders, since=0):
        """The paths whose name, link text or content holds it. Files older than `since` don't."""
        found = []
        for folder in folders:
            for parent, inner, names in os.walk(folder):
                paths = (Path(parent, name) for name in inner + names)
                found += [path for path in paths if self._holds(path, since)]
        return found

    def _holds(self, path, since):
        try:
            info = path.lstat()
            version = (info.st_dev, info.st_ino, info.st_size, info.st_ctime_ns, path.name)
            if info.st_ctime < since or version in self._clean:
                return False
            data = path.read_bytes() if stat.S_ISREG(info.st_mode) else b""
            if stat.S_ISLNK(info.st_mode):
                data = os.fsencode(os.readlink(path))
        except FileNotFoundError:
            return False
        if self.finds(os.fsencode(path.name)) or self.finds(data):
            return True
        self._clean.add(version)
        return False

    def processes(self):
        """The pids whose name or command line holds it, as root sees them."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(FileNotFoundError, ProcessLookupError):
                shown = (Path("/proc", pid, name).read_bytes() for name in ("comm", "cmdline"))
                if any(map(self.finds, shown)):
                    found.append(int(pid))
        return found
