"""Checks where a command will write, before the work, so that a wrong path costs nothing."""

import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heldout import bounded_zip
from heldout.errors import EvidenceError, InputError
from heldout.formats.record import Member


def check_output(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(
            f"cannot write {path}: its folder is missing or read-only. Check the path."
        )


def check_replaceable(path: Path, is_like: Callable[[Path], bool], kind: str, option: str) -> None:
    """An output may replace an earlier one of its kind, but no other file."""
    check_output(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_like(path))):
        raise InputError(f"{path} exists and is not {kind}. Choose another {option}.")


def check_bundle_output(path: Path) -> None:
    check_replaceable(path, zip_with(Member.RECORD), "a bundle", "--bundle")


def check_folder_output(path: Path, option: str = "-o") -> None:
    if any(parent.is_file() for parent in path.parents):
        raise InputError(f"{path} lies under a file. Name a new folder with {option}.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} already exists and is not empty. Name a new folder with {option}."
        )


def zip_with(member: str, directory_bytes: int = 1 << 20) -> Callable[[Path], bool]:
    def holds(path: Path) -> bool:
        with (
            suppress(zipfile.BadZipFile, EvidenceError),
            path.open("rb") as file,
            bounded_zip.opened(file, directory_bytes) as archive,
        ):
            return member in archive.namelist()
        return False

    return holds
