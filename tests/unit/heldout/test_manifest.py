"""A folder's manifest, against the format as the manual gives it."""

import hashlib

import pytest

from heldout import archive, manifest
from heldout.errors import InputError


def digest(folder):
    return manifest.digest(archive.scan_image(folder))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/w.bin").write_bytes(b"weights")
    (tmp_path / "a.txt").write_bytes(b"")
    (tmp_path / "run").write_bytes(b"#!/bin/sh\n")
    (tmp_path / "run").chmod(0o755)
    return tmp_path


def test_it_is_made_of_each_files_own_sha256(folder):
    def of(data):
        return hashlib.sha256(data).hexdigest()

    lines = [
        "folder - a",
        f"file {of(b'')} a.txt",
        f"file {of(b'weights')} a/w.bin",
        "program " + of(b"#!/bin/sh\n") + " run",
    ]
    assert digest(folder) == of(("heldout folder v2\n" + "\0".join(lines) + "\0").encode())


@pytest.mark.parametrize(
    "change",
    [
        lambda f: (f / "a/w.bin").write_bytes(b"Weights"),
        lambda f: (f / "a/w.bin").rename(f / "a/x.bin"),
        lambda f: (f / "a.txt").chmod(0o755),
        lambda f: (f / "empty").mkdir(),
    ],
)
def test_each_change_changes_it(folder, change):
    before = digest(folder)
    change(folder)
    assert digest(folder) != before


def test_a_file_that_changes_meanwhile_is_refused(folder):
    entries = archive.scan_image(folder)
    (folder / "a/w.bin").write_bytes(b"longer weights")
    with pytest.raises(InputError, match="changed while"):
        manifest.digest(entries)
