"""Lets one step of a large stream, such as its hash, run on another core."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

BATCH = 1 << 20
MOST_WAITING = 4  # batches, so that the other core has work while the writer is held up


@contextmanager
def behind(consume: Callable[[bytes], object]) -> Iterator[Callable[[bytes], None]]:
    """A `write` whose bytes reach `consume` in order, at most a few batches late.

    Leaving without an error means that all have been consumed. An error in `consume` is raised by
    a later write, or on leaving, and nothing is consumed after it. No thread outlives the block.
    """
    pieces: list[bytes] = []
    size = 0
    waiting: deque[Future[None]] = deque()

    def after(previous: Future[None] | None, batch: bytes) -> None:
        if previous:
            previous.result()
        consume(batch)

    def write(piece: bytes) -> None:
        nonlocal size
        pieces.append(piece)
        size += len(piece)
        if size >= BATCH:
            if len(waiting) == MOST_WAITING:
                waiting.popleft().result()
            waiting.append(thread.submit(after, waiting[-1] if waiting else None, b"".join(pieces)))
            pieces.clear()
            size = 0

    with ThreadPoolExecutor(1) as thread:
        yield write
        for batch in waiting:
            batch.result()
        if size:
            consume(b"".join(pieces))
