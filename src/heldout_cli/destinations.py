"""Checks where a command will write, before the work, so that a wrong path costs nothing."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path

from heldout.errors import InputError
from heldout.formats.record import Member


def check_output(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(
            f"cannot write {path}: its folder is missing or read-only. Check the path."
        )


def check_bundle_output(path: Path) -> None:
    """A bundle may replace another, which `heldout wait` can write again, but no other file."""
    check_output(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_bundle(path))):
        raise InputError(f"{path} exists and is not a bundle. Choose another --bundle.")


def check_folder_output(path: Path) -> None:
    if any(parent.is_file() for parent in path.parents):
        raise InputError(f"{path} lies under a file. Name a new folder with -o.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not empty. Name a new folder with -o.")


def _is_bundle(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return Member.RECORD in archive.namelist()
    return False
