"""Opens a zip from outside without parsing a directory of any size."""

import zipfile
from typing import IO, cast

from heldout.errors import EvidenceError


class _ShortReads:
    """zipfile reads and parses a directory at once, before we can count its members."""

    def __init__(self, file: IO[bytes], limit: int) -> None:
        self._file, self._limit = file, limit
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > self._limit:
            raise EvidenceError(f"the zip's directory is larger than {self._limit} bytes")
        return self._file.read(size)


def opened(file: IO[bytes], directory_bytes: int) -> zipfile.ZipFile:
    """Raises EvidenceError for a larger directory. No single read of a member may be larger."""
    return zipfile.ZipFile(cast(IO[bytes], _ShortReads(file, directory_bytes)))
