"""Unchanged files are not read again for a plan, and changed ones always are."""

import os
import time
from types import SimpleNamespace

import pytest

from heldout import archive, manifest
from heldout.errors import InputError
from heldout_app.evaluator import artifacts, known_digests
from heldout_app.progress import silent
from heldout_control.storage.file_store import FileStore


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A folder that counts as large, and as last changed a minute ago."""
    monkeypatch.setattr(known_digests, "LEAST_BYTES", 5)
    monkeypatch.setattr(known_digests, "time", SimpleNamespace(time=lambda: time.time() + 60))
    (folder := tmp_path / "weights").mkdir()
    (folder / "w.bin").write_bytes(b"weights")
    return folder


def pin(path, version=2, meanwhile=lambda: None):
    """The blob, and whether any file was read for it."""
    reports = []

    def report(doing, fraction):
        reports.append(doing)
        if fraction == 1:
            meanwhile()

    notes = path.parent / "digests"
    if path.is_dir():
        return artifacts.packed(path, "it", report, version, notes).blob(), bool(reports)
    return artifacts.file(path, "it", report, notes).blob(), bool(reports)


def afresh(path):
    return artifacts.packed(path, "it", silent, 2).blob()


def rewrite_keeping_size_and_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock moves in steps
        path.write_bytes(b"Weights")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_unchanged_folder_or_file_is_read_once(weights):
    assert afresh(weights).manifest == manifest.digest(archive.scan(weights))
    assert [pin(weights), pin(weights)] == [(afresh(weights), True), (afresh(weights), False)]
    file = (weights / "w.bin").rename(weights.with_name("image"))
    blob = artifacts.file(file, "it", silent).blob()
    assert [pin(file), pin(file)] == [(blob, True), (blob, False)]


def test_each_version_has_its_own_note(weights):
    assert pin(weights, version=1)[0].manifest is None
    assert pin(weights)[0] == afresh(weights)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: rewrite_keeping_size_and_time(folder / "w.bin"),
        lambda folder: (folder / "w.bin").rename(folder / "x.bin"),
        lambda folder: (folder / "w.bin").chmod(0o755),
        lambda folder: (folder / "empty").mkdir(),
    ],
)
def test_each_change_is_noticed(weights, change):
    before, _ = pin(weights)
    change(weights)
    assert pin(weights)[0] == afresh(weights) != before


def test_a_file_that_has_only_just_been_written_is_not_remembered(weights, monkeypatch):
    monkeypatch.setattr(known_digests, "time", SimpleNamespace(time=lambda: started))
    started = (weights / "w.bin").stat().st_ctime + 1
    assert [pin(weights)[1], pin(weights)[1]] == [True, True]


def test_a_file_that_changes_while_it_is_hashed_is_not_remembered(weights):
    pin(weights, meanwhile=lambda: rewrite_keeping_size_and_time(weights / "w.bin"))
    assert not list(weights.parent.glob("digests/*"))


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}'])
def test_a_note_that_cannot_be_read_is_written_again(weights, text):
    pin(weights)
    [note] = weights.parent.glob("digests/*")
    note.write_text(text)
    assert [pin(weights), pin(weights)] == [(afresh(weights), True), (afresh(weights), False)]


def test_a_wrong_note_sends_nothing_and_is_forgotten(weights, tmp_path):
    right, _ = pin(weights)
    [note] = tmp_path.glob("digests/*")
    note.write_text(note.read_text().replace(right.digest, "0" * 64))
    (tmp_path / "blobs").mkdir()
    source = artifacts.packed(weights, "it", silent, 2, note.parent)
    with pytest.raises(InputError, match="changed while it was being read"):
        artifacts.send(FileStore(tmp_path / "blobs"), source, silent)
    assert not any((tmp_path / "blobs").iterdir())
    assert pin(weights) == (right, True)
