"""Large files, moved beside the courier's loop so that no key request waits for one."""

import threading
from collections.abc import Callable
from concurrent import futures

from heldout.errors import InputError
from heldout_control.courier.trouble import SiteTrouble
from heldout_control.filestore import PIECE
from heldout_control.interface import Receiver

_AT_ONCE = 2
_BRIEF_SECONDS = 0.1  # a small file need not wait for the next step


def copy(read: Callable[[int, int], bytes], size: int, receiver: Receiver, digest: str) -> None:
    """Read only what the receiver lacks."""
    held = receiver.held(digest)
    if held.whole:
        return
    offset = held.size
    while offset < size:
        if not (piece := read(offset, min(PIECE, size - offset))):
            raise SiteTrouble(f"file {digest} ends after {offset} of its {size} bytes")
        receiver.append(digest, offset, piece)
        offset += len(piece)
    try:
        receiver.commit(digest)
    except InputError:
        raise SiteTrouble(f"file {digest} was changed on its way, and goes again") from None


class Lane:
    """Tasks in one direction. They end with the process, and the next one resumes them."""

    def __init__(self) -> None:
        self._tasks: dict[str, futures.Future[str | None]] = {}
        self._turns = threading.Semaphore(_AT_ONCE)

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def poll(self, name: str, task: Callable[[], str | None]) -> futures.Future[str | None] | None:
        """Start the task, unless one of this name is under way. None until it has ended."""
        if name not in self._tasks:
            future = self._tasks[name] = futures.Future()
            threading.Thread(target=self._work, args=(task, future), daemon=True).start()
            futures.wait([future], _BRIEF_SECONDS)
        return self._tasks.pop(name) if self._tasks[name].done() else None

    def drain(self, name: str) -> None:
        if name in self._tasks:
            futures.wait([self._tasks.pop(name)])

    def _work(self, task: Callable[[], str | None], future: futures.Future[str | None]) -> None:
        try:
            with self._turns:
                future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
