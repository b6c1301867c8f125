"""Recognises a Linux kernel for x86, by the header of its boot protocol."""

from pathlib import Path

_MAGIC_AT = 0x202


def is_bzimage(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(_MAGIC_AT)
        return file.read(4) == b"HdrS"
