"""Large files, moved beside the courier's loop so that no key request waits for one."""

import threading
import time
from collections.abc import Callable
from concurrent import futures

from heldout.errors import InputError
from heldout_control.courier.retry import Clock, SiteUnavailable
from heldout_control.interface import Receiver
from heldout_control.storage.file_store import PIECE, is_full

_AT_ONCE = 2
_BRIEF_SECONDS = 0.1  # a small file need not wait for the next step
_REST_FACTOR, _LONGEST_REST = 10, 900  # after a transfer that filled a disk; see `Worker.poll`


def copy(read: Callable[[int, int], bytes], size: int, receiver: Receiver, digest: str) -> None:
    """Send a file to `receiver` in pieces, reading only those that it lacks."""
    held = receiver.held(digest)
    if held.whole:
        return
    offset = held.size
    while offset < size:
        if not (piece := read(offset, min(PIECE, size - offset))):
            raise SiteUnavailable(f"file {digest} ends after {offset} of its {size} bytes")
        receiver.append(digest, offset, piece)
        offset += len(piece)
    try:
        receiver.commit(digest)
    except InputError:
        raise SiteUnavailable(f"file {digest} was changed on its way, and goes again") from None


class Worker:
    """Runs named transfers in threads. They end with the process, and the next one resumes them."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._tasks: dict[str, futures.Future[str | None]] = {}
        self._rest_until: dict[str, float] = {}
        self._turns = threading.Semaphore(_AT_ONCE)

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def poll(self, name: str, task: Callable[[], str | None]) -> futures.Future[str | None] | None:
        """Start the task, unless one of this name is under way. None until it has ended.

        A task that ran out of room starts again from nothing. So its failure stands for several
        times as long as it took, and the disk is not kept full by one try after another.
        """
        if name not in self._tasks:
            future = self._tasks[name] = futures.Future()
            threading.Thread(target=self._work, args=(name, task, future), daemon=True).start()
            futures.wait([future], _BRIEF_SECONDS)
        if not self._tasks[name].done():
            return None
        if self._clock() < self._rest_until.get(name, 0):
            return self._tasks[name]
        self._rest_until.pop(name, None)
        return self._tasks.pop(name)

    def drain(self, name: str) -> None:
        """Wait for the task of this name, if there is one, and forget it."""
        if name in self._tasks:
            futures.wait([self._tasks.pop(name)])

    def _work(
        self, name: str, task: Callable[[], str | None], future: futures.Future[str | None]
    ) -> None:
        with self._turns:
            began = self._clock()
            try:
                future.set_result(task())
            except BaseException as error:
                if is_full(error) or is_full(error.__cause__):
                    rest = min(_REST_FACTOR * (self._clock() - began), _LONGEST_REST)
                    self._rest_until[name] = self._clock() + rest
                future.set_exception(error)
