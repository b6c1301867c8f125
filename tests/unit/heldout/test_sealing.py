"""Sealing, and opening sealed results."""

import errno
import io
import os

import pytest

from heldout import sealing, streams
from heldout.encoding import sha256
from heldout.errors import EvidenceError


def test_results_with_another_digest_leave_nothing_behind(tmp_path):
    (tmp_path / "item").write_text("text")
    file = io.BytesIO()
    sealed = sealing.seal(tmp_path / "item", file)
    with pytest.raises(EvidenceError, match="not the results that were verified"):
        sealing.open_results(sealed.key, io.BytesIO(file.getvalue()), "0" * 64, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["item"]
    sealing.open_results(sealed.key, io.BytesIO(file.getvalue()), sealed.digest, tmp_path / "out")
    assert (tmp_path / "out/item").read_text() == "text"


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_large_file_is_sealed_whole_with_its_digest_and_progress(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(sealing, "_FLUSH_EVERY", streams.BATCH)
    data, steps = os.urandom(3 * streams.BATCH + 1), []
    (tmp_path / "item").write_bytes(data)
    with (tmp_path / "sealed").open("w+b") if on_disk else io.BytesIO() as file:
        sealed = sealing.seal(tmp_path / "item", file, lambda *step: steps.append(step))
        file.seek(0)
        written = file.read()
    assert (sealed.digest, sealed.extent.size) == (sha256(written), len(written))
    assert len(steps) > 1 and steps[-1] == (len(written), len(written))
    sealing.open_results(sealed.key, io.BytesIO(written), sealed.digest, tmp_path / "out")
    assert (tmp_path / "out/item").read_bytes() == data


def test_a_full_disk_fails_the_seal(tmp_path):
    (tmp_path / "item").write_bytes(bytes(3 * streams.BATCH))
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError) as raised:
        sealing.seal(tmp_path / "item", full)
    assert raised.value.errno == errno.ENOSPC
