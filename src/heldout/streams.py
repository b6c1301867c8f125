"""Lets one step of a large stream, such as its hash, run on another core."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

BATCH = 1 << 20


@contextmanager
def behind(consume: Callable[[bytes], object]) -> Iterator[Callable[[bytes], None]]:
    """A `write` whose bytes reach `consume` in order, at most two batches late.

    Leaving without an error means that all have been consumed. An error in `consume` is raised by
    a later write, or on leaving, and nothing is consumed after it. No thread outlives the block.
    """
    pieces: list[bytes] = []
    size = 0
    previous: Future[object] | None = None

    def batch() -> bytes:
        nonlocal size
        joined, size = b"".join(pieces), 0
        pieces.clear()
        if previous:
            previous.result()
        return joined

    def write(piece: bytes) -> None:
        nonlocal size, previous
        pieces.append(piece)
        size += len(piece)
        if size >= BATCH:
            previous = thread.submit(consume, batch())

    with ThreadPoolExecutor(1) as thread:
        yield write
        if rest := batch():
            consume(rest)
