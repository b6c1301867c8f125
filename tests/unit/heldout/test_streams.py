"""A step that runs behind its stream loses no byte and no error."""

import os
import threading
import time

import pytest

from heldout.streams import BATCH, behind


@pytest.mark.parametrize("sizes", [[], [0], [1], [BATCH], [BATCH - 1, 1, 1], [BATCH // 3] * 60])
def test_every_byte_arrives_in_order(sizes):
    pieces, got = [os.urandom(size) for size in sizes], []

    def slowly(batch):
        time.sleep(0.01 * (len(batch) >= BATCH))
        got.append(batch)

    with behind(slowly) as write:
        for count, piece in enumerate(pieces, 1):
            write(piece)
            assert sum(sizes[:count]) - sum(map(len, got)) < 7 * BATCH  # four batches, and a part
    assert b"".join(got) == b"".join(pieces)


@pytest.mark.parametrize("sizes", [[1], [BATCH], [BATCH, 1], [BATCH] * 9])
def test_an_error_reaches_the_writer_and_ends_the_work(sizes):
    calls = []

    def failing(batch):
        calls.append(len(batch))
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"), behind(failing) as write:
        for size in sizes:
            write(bytes(size))
    assert calls == sizes[:1]


def test_the_thread_has_ended_when_the_writer_fails():
    threads = []

    def slowly(batch):
        time.sleep(0.05)
        threads.append(threading.current_thread())

    with pytest.raises(KeyboardInterrupt), behind(slowly) as write:
        write(bytes(BATCH))
        raise KeyboardInterrupt
    assert [thread.is_alive() for thread in threads] == [False]
