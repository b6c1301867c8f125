"""One connection, to the harness or to the model, on which every wait has a deadline."""

import contextlib
import errno
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Literal, TypeVar

from . import plain
from .framing import (
    Body,
    Malformed,
    OpenBody,
    Reply,
    Request,
    parse_reply,
    parse_request,
    split_head,
)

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
        self.hung_up = (side, cause) == ("harness", "closed")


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
        self._descriptor = connection.fileno()
        self._caller: Peer | None = None
        # POLLHUP needs no asking. Over TCP a hang-up first shows only as the end of input.
        self._hang_up_events = select.POLLRDHUP if self._tcp else 0

    def watch(self, caller: "Peer | None") -> None:
        """End every wait on this connection, with the caller's fault, if the caller hangs up."""
        for poller in (self._readable, self._writable):
            if self._caller:
                poller.unregister(self._caller._descriptor)
            if caller:
                poller.register(caller._descriptor, caller._hang_up_events)
        self._caller = caller

    def require_present(self) -> None:
        """Raise a Fault if the other end has hung up. One that only ended its sending has not."""
        poller = select.poll()
        poller.register(self._descriptor, self._hang_up_events)
        if self._hang_up_events and poller.poll(0):
            # A closed socket answers any byte with a reset, and an open one reads past an urgent
            # byte. It is sent only once, since a second would put the first into the stream.
            with contextlib.suppress(OSError):
                self._socket.send(b"\0", socket.MSG_OOB)
            self._hang_up_events = 0
            poller.modify(self._descriptor, 0)
        if poller.poll(0):
            raise Fault(self._side, "closed")

    def connect(self, port: int, deadline: float) -> None:
        """Connect to a port on loopback, or raise a Fault."""
        address = "127.0.0.1", port
        if (error := self._socket.connect_ex(address)) == errno.EINPROGRESS:
            self._wait(self._writable, deadline)
            error = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error:
            raise Fault(self._side, "timeout" if error == errno.ETIMEDOUT else "closed")
        if self._socket.getsockname() == address:
            # With no listener yet, the kernel can pick the model's port for our own end and
            # connect it to itself. A reset frees the port at once.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise Fault(self._side, "closed")

    def has_input(self, seconds: float) -> bool:
        """Whether bytes, or the connection's end, are there or come within `seconds`."""
        return bool(self._unread or self._readable.poll(seconds * 1000))

    def read_request(self, deadline: float) -> Request:
        self._unread = self._unread or self._receive(_FIRST_READ_BYTES, deadline)
        if parts := plain.split_request(self._unread):
            request, self._unread = parts
            return request
        return self._read_head(parse_request, deadline)

    def read_reply(self, method: bytes, deadline: float) -> Reply:
        """The head of the final reply. Interim (1xx) replies are dropped."""
        if not self._unread:
            self._wait(self._readable, deadline)  # It is seldom here yet.
            self._unread = self._receive(_FIRST_READ_BYTES, deadline)
        if parts := plain.split_reply(self._unread, method):
            reply, self._unread = parts
            return reply
        for _ in range(_INTERIM_REPLIES + 1):
            reply = self._read_head(lambda head: parse_reply(head, method), deadline)
            if reply.status >= 200:
                return reply
        raise Fault(self._side, "malformed", "there are too many interim replies")

    def take_whole(self, length: int | None) -> bytes | None:
        """A body of this length, if exactly that came with its head, as most do."""
        if len(self._unread) != length:
            return None
        whole, self._unread = self._unread, b""
        return whole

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
                if (sent := self._socket.send(left)) == len(left):
                    return
                left = memoryview(left)[sent:]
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

    def _read_head(self, parse: Callable[[bytes], _Head], deadline: float) -> _Head:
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
            if seconds > _LONGEST_POLL_SECONDS:
                seconds = _LONGEST_POLL_SECONDS
            for descriptor, _ in poller.poll(seconds * 1000):
                if descriptor == self._descriptor:
                    return
                assert self._caller
                self._caller.require_present()
                self.watch(self._caller)  # for the events that still tell something
        raise Fault(self._side, "timeout")


def connect_to_model(port: int, deadline: float, caller: Peer | None = None) -> Peer:
    """Open the only kind of connection that the relay ever starts, and have it watch `caller`."""
    model = Peer(socket.socket(socket.AF_INET, socket.SOCK_STREAM), "model")
    model.watch(caller)
    try:
        model.connect(port, deadline)
    except Fault:
        model.close()
        raise
    return model
