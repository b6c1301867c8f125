"""What reaches node memory from the spool is hashed as it arrives, whatever the spool holds."""

import errno
import hashlib
import io
import os
import threading
from contextlib import contextmanager

import pytest

from heldout import archive, manifest, spool, streams
from heldout.encoding import sha256
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.plan import Blob
from heldout_node import spool_pipe
from heldout_node.runner import copying

LARGE = hashlib.shake_128(b"weights").digest(3 * streams.BATCH + 5)


def packed(large=LARGE):
    entries = [
        archive.Entry("a", is_dir=True),
        archive.Entry("a/empty", data=b""),
        archive.Entry("a/large", data=large),
        archive.Entry("run", data=b"#!/bin/sh\n", executable=True),
    ]
    archive.pack(entries, (stream := io.BytesIO()).write)
    return stream.getvalue(), manifest.digest(entries)


def pinned(data, listed):
    return Blob(kind="folder", digest=sha256(data), size=len(data), files=4, manifest=listed)


@contextmanager
def spool_with(folder, digest, data):
    """A pipe to a real batch job's loop, which must still be in step afterwards."""
    spool.blob(folder, digest).parent.mkdir()
    spool.blob(folder, digest).write_bytes(data)
    (message := spool.run_folder(folder, "0") / "next").parent.mkdir(parents=True)
    message.write_bytes(b"the next message")
    (requests, our_requests), (our_replies, replies) = os.pipe(), os.pipe()
    with open(requests, "rb") as asked, open(replies, "wb") as given:
        job = threading.Thread(target=spool_pipe.serve, args=(folder, "0", asked, given))
        job.start()
        with open(our_replies, "rb") as source, open(our_requests, "wb") as sink:
            yield (pipe := spool_pipe.SpoolPipe(source, sink))
            assert pipe.message("next") == b"the next message"
        job.join()


def test_a_folder_gets_the_digests_of_what_lies_in_memory(tmp_path):
    data, listed = packed()
    with spool_with(tmp_path, sha256(data), data) as pipe:
        found = copying.folder(pipe, pinned(data, "0" * 64), tmp_path / "copy")
    assert found == (sha256(data), listed)
    assert manifest.digest(archive.scan(tmp_path / "copy")) == listed
    assert (tmp_path / "copy/a/large").read_bytes() == LARGE


def test_a_plan_that_pins_no_manifest_gets_none(tmp_path):
    data, _ = packed()
    with spool_with(tmp_path, sha256(data), data) as pipe:
        assert copying.folder(pipe, pinned(data, None), tmp_path / "copy") == (sha256(data), None)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: packed(LARGE[:-1] + b"!")[0],
        lambda data: b"!" + data[1:],  # no longer an archive, from its first byte on
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
    ],
)
def test_other_bytes_are_told_by_their_own_digest(tmp_path, change):
    data, listed = packed()
    with spool_with(tmp_path, sha256(data), other := change(data)) as pipe:
        found = copying.folder(pipe, pinned(data, listed), tmp_path / "copy")
    assert found == (sha256(other), None)


def test_pinned_bytes_that_are_no_archive_are_refused(tmp_path):
    with (
        spool_with(tmp_path, sha256(LARGE), LARGE) as pipe,
        pytest.raises(EvidenceError, match="malformed header"),
    ):
        copying.folder(pipe, pinned(LARGE, None), tmp_path / "copy")


def test_full_node_memory_is_the_reason_only_for_the_pinned_bytes(tmp_path, monkeypatch):
    def full(read, *_, **__):
        read(100)
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(archive, "unpack", full)
    with spool_with(tmp_path, sha256(LARGE), LARGE) as pipe, pytest.raises(OSError, match="full"):
        copying.folder(pipe, pinned(LARGE, None), tmp_path / "copy")
    (second := tmp_path / "second").mkdir()
    with spool_with(second, sha256(LARGE), b"other") as pipe:
        assert copying.folder(pipe, pinned(LARGE, None), second / "copy") == (
            sha256(b"other"),
            None,
        )


def test_a_missing_blob_is_named(tmp_path):
    with spool_with(tmp_path, "other", b"") as pipe, pytest.raises(ReasonError, match="missing"):
        copying.file(pipe, "0" * 64, 1, tmp_path / "copy")


@pytest.mark.parametrize("working", [0, 1, 1000])
def test_a_file_arrives_whole_wherever_the_file_system_stops_splicing(
    tmp_path, monkeypatch, working
):
    splice, turns = os.splice, iter(range(working))

    def limited(*arguments):
        if next(turns, None) is None:
            raise OSError(errno.EINVAL, "not here")
        return splice(*arguments)

    monkeypatch.setattr(os, "splice", limited)
    with spool_with(tmp_path, sha256(LARGE), LARGE) as pipe:
        assert copying.file(pipe, sha256(LARGE), len(LARGE), tmp_path / "copy") == sha256(LARGE)
    assert (tmp_path / "copy").read_bytes() == LARGE
