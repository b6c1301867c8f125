"""The relay process: a thread for each harness connection, and the exchange with the runner.

runner: {"port", "routes", "ready", "calls", "body_bytes", "call_seconds"} and any
        "reply_bytes", with the descriptors of the call log and of one or more listening sockets
relay:  {"event": "ready"}
runner: stop
relay:  {"event": "counts", "sent", "answered", "refused", "too_large", "over_budget", "failed"}
"""

import contextlib
import socket
import threading
from collections.abc import Callable
from time import monotonic

from .call import Call
from .control import Control, ControlError
from .link import IDLE_SECONDS, ModelLink
from .meter import hash_long_bodies
from .notes import Notes
from .peer import Peer
from .readiness import wait_until_ready
from .settings import Settings, parse_settings
from .tally import Tally

CONNECTIONS = 128
_STACK_BYTES = 512 * 1024


class Server:
    def __init__(self, settings: Settings, tally: Tally) -> None:
        self._settings, self._tally = settings, tally
        self._notes = Notes()
        self._slots = threading.Semaphore(CONNECTIONS)
        self._waiting: set[socket.socket] = set()

    def accept_from(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except ConnectionAbortedError:
                continue
            if not self._slots.acquire(blocking=False):
                self._waiting.add(connection)
                self._slots.acquire()
                self._waiting.remove(connection)
            _in_background(self._serve, Peer(connection, "harness"))

    def _serve(self, harness: Peer) -> None:
        link = ModelLink(self._settings.port, harness)
        while True:
            call = Call(self._settings, self._tally, self._notes, harness, link)
            if not self._await_request(harness, link):
                break
            # While others wait for a slot, connections are not kept alive, so all get their turn.
            goes_on = call.serve(may_keep_alive=not self._waiting)
            self._tally.write_log()
            if not goes_on:
                link.drop()
                harness.close_gently(monotonic() + self._settings.call_seconds)
                break
        harness.close()
        self._slots.release()

    def _await_request(self, harness: Peer, link: ModelLink) -> bool:
        """Wait for input; False if the connection is idle and its slot is needed."""
        while not harness.has_input(IDLE_SECONDS):
            link.drop()
            if self._waiting:
                return False
        return True


def main(control: Control) -> None:
    orders, descriptors = control.read_orders()
    settings = parse_settings(orders)
    if len(descriptors) < 2:
        raise ControlError("the settings must come with a call log and a listening socket")
    listeners = [_listener(descriptor) for descriptor in descriptors[1:]]
    threading.stack_size(_STACK_BYTES)
    _in_background(hash_long_bodies)
    with open(descriptors[0], "wb") as log:
        tally = Tally(settings.calls, log, settings.reply_bytes)
        server = Server(settings, tally)
        for listener in listeners:
            _in_background(server.accept_from, listener)
        last_word = threading.Lock()
        _in_background(_announce, control, settings, last_word)
        while (asked := control.next_word()) == b"count":
            control.send({"event": "counts", **tally.so_far()})
        counts = tally.stop()
    if asked:
        last_word.acquire()  # For good: no `ready` may follow the counts.
        control.send({"event": "counts", **counts})


def _listener(descriptor: int) -> socket.socket:
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=descriptor)
        if listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listener.setblocking(True)
            return listener
    raise ControlError("every descriptor after the call log must be a listening socket")


def _announce(control: Control, settings: Settings, last_word: threading.Lock) -> None:
    wait_until_ready(settings)
    with last_word, contextlib.suppress(ConnectionError):
        control.send({"event": "ready"})


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
