"""One connection, to the harness or to the model, on which every wait has a deadline."""

import contextlib
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Literal, TypeVar

from .framing import Body, Malformed, OpenBody, Reply, parse_reply, split_head

Side = Literal["harness", "model"]
Cause = Literal["malformed", "closed", "timeout", "too_large", "route", "budget"]
_Head = TypeVar("_Head")

_FIRST_READ_BYTES = 64 * 1024
_BULK_READ_BYTES = 256 * 1024
_INTERIM_REPLIES = 8
_LONGEST_POLL_SECONDS = 3600.0
_QUIET_SECONDS = 5.0


class Fault(Exception):
    """A call cannot go on because of one side. `detail` never quotes what that side sent."""

    def __init__(self, side: Side, cause: Cause, detail: str = "") -> None:
        self.side, self.cause, self.detail = side, cause, detail


class Peer:
    def __init__(self, connection: socket.socket, side: Side) -> None:
        connection.setblocking(False)
        self._tcp = connection.family != socket.AF_UNIX
        if self._tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:  # Room for a whole read. Unlike TCP's, this buffer does not grow by itself.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BULK_READ_BYTES)
        self._socket = connection
        self._side: Side = side
        self._unread = b""
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)

    def has_input(self, seconds: float) -> bool:
        """Whether bytes, or the connection's end, are there or come within `seconds`."""
        return bool(self._unread or self._readable.poll(seconds * 1000))

    def read_head(self, parse: Callable[[bytes], _Head], deadline: float) -> _Head:
        try:
            while not self._unread or (parts := split_head(self._unread)) is None:
                data = self._receive(_FIRST_READ_BYTES, deadline)
                if not data:
                    raise Fault(self._side, "malformed" if self._unread else "closed")
                self._unread += data
            head, self._unread = parts
            return parse(head)
        except Malformed as error:
            raise Fault(self._side, "malformed", str(error)) from None

    def read_reply(self, method: bytes, deadline: float) -> Reply:
        """The head of the final reply. Interim (1xx) replies are dropped."""
        for _ in range(_INTERIM_REPLIES + 1):
            reply = self.read_head(lambda head: parse_reply(head, method), deadline)
            if reply.status >= 200:
                return reply
        raise Fault(self._side, "malformed", "there are too many interim replies")

    def read_body(self, body: Body, deadline: float, wait: bool = True) -> bytes:
        """The body's next piece, which may be empty. Without `wait`, only what is already here."""
        if body.done or not (self._unread or wait):
            return b""
        data = self._unread or self._receive(_BULK_READ_BYTES, deadline)
        if not data:
            if not isinstance(body, OpenBody):
                raise Fault(self._side, "malformed", "the connection closed inside the body")
            body.done = True
        try:
            content, self._unread = body.feed(data)
        except Malformed as error:
            raise Fault(self._side, "malformed", str(error)) from None
        return content

    def acknowledge(self) -> None:
        """Acknowledge now, or a server that writes head and body apart stalls for 40 ms."""
        if self._tcp:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def send(self, data: bytes, deadline: float) -> None:
        left: bytes | memoryview = data
        while left:
            try:
                sent = self._socket.send(left)
                left = memoryview(left)[sent:] if sent < len(left) else b""
            except BlockingIOError:
                self._wait(self._writable, deadline)
            except OSError:
                raise Fault(self._side, "closed") from None

    def close(self) -> None:
        self._socket.close()

    def close_gently(self, deadline: float) -> None:
        """Close, after letting a client that is still sending finish and read our last reply."""
        with self._socket, contextlib.suppress(OSError, Fault):
            self._socket.shutdown(socket.SHUT_WR)
            while self._receive(_BULK_READ_BYTES, min(deadline, monotonic() + _QUIET_SECONDS)):
                pass

    def _receive(self, size: int, deadline: float) -> bytes:
        # The deadline comes first, so that it also ends a peer that never pauses.
        if monotonic() >= deadline:
            raise Fault(self._side, "timeout")
        while True:
            try:
                return self._socket.recv(size)
            except BlockingIOError:
                self._wait(self._readable, deadline)
            except OSError:
                raise Fault(self._side, "closed") from None

    def _wait(self, poller: "select.poll", deadline: float) -> None:
        while (seconds := deadline - monotonic()) > 0:
            if poller.poll(min(seconds, _LONGEST_POLL_SECONDS) * 1000):
                return
        raise Fault(self._side, "timeout")


def connect_to_model(port: int, deadline: float) -> Peer:
    """Open the only kind of connection that the relay ever starts."""
    connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
    try:
        connection.settimeout(max(deadline - monotonic(), 0.001))
        connection.connect(("127.0.0.1", port))
        if connection.getsockname() == ("127.0.0.1", port):
            # With no listener yet, the kernel can pick the model's port for our own end and
            # connect it to itself. A reset frees the port at once.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError
        return Peer(connection, "model")
    except OSError as error:
        connection.close()
        raise Fault("model", "timeout" if isinstance(error, TimeoutError) else "closed") from None
