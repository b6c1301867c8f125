"""Passes HTTP requests and tunnels to the listed `HOST:PORT` pairs, and reports each one.

A connection carries one request, which is parsed by the relay's parser and written afresh, so
that nothing unchecked can ride behind it. Only a listed name is ever looked up.
"""

import hashlib
import itertools
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from heldout_node.proxy_server.tunnel import PIECE, splice
from heldout_node.relay import framing

HOST = r"[a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\]"
_AUTHORITY = re.compile(rf"({HOST}):(\d{{1,5}})", re.A | re.I)
_URL = re.compile(rf"http://({HOST})(?::(\d{{1,5}}))?(/.*)?", re.A | re.I)


class Settings(NamedTuple):
    """What a proxy passes, by which way, and within which limits."""

    allowed: list[str]  # in lower case
    upstream: tuple[str, int] | None  # another proxy to go by
    credentials: str  # a header line for that proxy, or nothing
    connections: int
    head_seconds: float
    idle_seconds: float


class _Refused(Exception):
    """Its arguments are the HTTP status and the reason."""


class Server:
    """Serves each connection on a thread of its own."""

    def __init__(
        self, listener: socket.socket, settings: Settings, report: Callable[..., None]
    ) -> None:
        self._listener, self._settings, self._report = listener, settings, report
        self._places = threading.Semaphore(settings.connections)

    def serve(self) -> None:
        """Accept connections until the listener is closed."""
        for number in itertools.count():
            self._places.acquire()
            try:
                client = self._listener.accept()[0]
            except OSError:  # closed, or out of descriptors for now
                if self._listener.fileno() < 0:
                    return
                self._places.release()
                time.sleep(0.01)
                continue
            try:
                threading.Thread(target=self._serve, args=[number, client], daemon=True).start()
            except RuntimeError:  # out of threads for now
                client.close()
                self._places.release()

    def _serve(self, number: int, client: socket.socket) -> None:
        try:
            _Exchange(number, client, self._settings, self._report).run()
        finally:
            self._places.release()


class _Exchange:
    def __init__(
        self, number: int, client: socket.socket, settings: Settings, report: Callable[..., None]
    ) -> None:
        self._number, self._client, self._settings, self._report = number, client, settings, report
        self._server: socket.socket | None = None
        self._entry: dict[str, object] = {}  # empty until the client says something
        self._answered = False

    def run(self) -> None:
        try:
            try:
                self._carry()
            except _Refused as refusal:
                self._note(verdict="refused", reason=refusal.args[1])
                self._complain(*refusal.args)
            except (OSError, ValueError, framing.Malformed) as error:
                if self._entry:
                    self._note(reason=type(error).__name__)
                    self._complain(502, type(error).__name__)
            # Closing with input unread would reset the connection, and lose the answer's end.
            with suppress(OSError):
                self._client.shutdown(socket.SHUT_WR)
                deadline = self._head_deadline()
                while _receive(self._client, deadline):
                    pass
        finally:
            self._client.close()
            if self._server:
                self._server.close()
            if self._entry:
                self._report("finished", self._number)

    def _note(self, **facts: object) -> None:
        """Report before acting: a client that has its answer may end the run at once."""
        self._entry |= facts
        self._report("request", self._number, self._entry)

    def _head_deadline(self) -> float:
        return time.monotonic() + self._settings.head_seconds

    def _carry(self) -> None:
        deadline = self._head_deadline()
        if not (first := _receive(self._client, deadline)):
            return
        self._note(destination=None, verdict="failed")
        try:
            head, rest = _head(first, lambda: _receive(self._client, deadline))
            request = framing.parse_request(head, for_proxy=True)
        except framing.TooLong:
            raise _Refused(431, "headers too long") from None
        except framing.Malformed:
            raise _Refused(400, "malformed headers") from None
        self._client.settimeout(self._settings.idle_seconds)
        method, target = request.method.decode(), request.target.decode()
        tunnel = method.upper() == "CONNECT"
        if not (match := (_AUTHORITY if tunnel else _URL).fullmatch(target)):
            raise _Refused(400, "not a proxy request")
        destination = f"{match[1].lower()}:{int(match[2] or 80)}"
        if tunnel:
            self._admit(destination, "CONNECT")
            self._tunnel(destination, rest)
        else:
            path = match[3] or "/"
            # A query may hold a token.
            self._admit(destination, f"{method[:16]} {path.partition('?')[0][:200]}")
            self._answer(self._ask(destination, path, request, rest), request)

    def _admit(self, destination: str, request: str) -> None:
        self._note(destination=destination, request=request)
        if destination not in self._settings.allowed:
            raise _Refused(403, "not on the allow-list")

    def _connect(self, destination: str) -> socket.socket:
        host, _, port = destination.rpartition(":")
        name, number = self._settings.upstream or (host.strip("[]"), int(port))
        server = socket.create_connection((name, number), self._settings.head_seconds)
        self._server = server
        self._report("connected", destination)
        server.settimeout(self._settings.idle_seconds)
        return server

    def _tunnel(self, destination: str, rest: bytes) -> None:
        server, early = self._connect(destination), b""
        if self._settings.upstream:
            start = f"CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n"
            server.sendall(f"{start}{self._settings.credentials}\r\n".encode())
            deadline = self._head_deadline()
            head, early = _head(b"", lambda: _receive(server, deadline))
            if not 200 <= framing.parse_reply(head, b"CONNECT").status < 300:
                raise ConnectionRefusedError
        self._answered = True
        self._note(verdict="passed", response="tunnel")
        to_client = b"HTTP/1.1 200 Connection established\r\n\r\n" + early
        with suppress(OSError):  # how a tunnel ends is its two ends' business
            splice({self._client: to_client, server: rest}, self._settings.idle_seconds)
        server.close()

    def _ask(self, to: str, path: str, request: framing.Request, data: bytes) -> socket.socket:
        if request.length is None:
            raise _Refused(411, "a body needs a Content-Length")
        server, host = self._connect(to), to.removesuffix(":80")
        target = f"http://{host}{path}" if self._settings.upstream else path
        start = f" {target} HTTP/1.1\r\nHost: {host}\r\n{self._settings.credentials}"
        head = request.method + start.encode() + request.fields
        if request.length or request.method not in (b"GET", b"HEAD"):
            head += b"Content-Length: %d\r\n" % request.length
        server.sendall(head + b"Connection: close\r\n\r\n")
        body = framing.request_body(request)
        if request.expects_continue and not body.done:
            self._client.sendall(framing.CONTINUE)
        while not body.done:
            if not (data := data or self._client.recv(PIECE)):
                raise ConnectionAbortedError
            server.sendall(body.feed(data)[0])
            data = b""
        return server

    def _answer(self, server: socket.socket, request: framing.Request) -> None:
        """Pass the response on. A redirect is the client's to follow, by a new, checked request."""
        reply, data = None, b""
        while not reply or reply.status < 200:
            head, data = _head(data, lambda: server.recv(PIECE))
            reply = framing.parse_reply(head, request.method, for_proxy=True)
        body, digest, size = framing.reply_body(reply), hashlib.sha256(), 0
        # In chunks, a client can tell a body that was cut short from a whole one.
        chunks = request.modern and reply.has_body and reply.length is None
        unsent = framing.write_reply(reply, chunks, keep_alive=False)
        while True:
            content = body.feed(data)[0]
            digest.update(content)
            size += len(content)
            unsent += framing.write_chunk(content, body.done) if chunks else content
            self._answered = True
            if body.done:
                break
            self._client.sendall(unsent)
            unsent, data = b"", server.recv(PIECE)
            if not data:
                if not isinstance(body, framing.OpenBody):
                    raise ConnectionAbortedError
                body.done = True
        seen = {"status": reply.status, "sha256": digest.hexdigest(), "bytes": size}
        self._note(verdict="passed", response=seen)
        with suppress(OSError):
            self._client.sendall(unsent)

    def _complain(self, status: int, reason: str) -> None:
        if not self._answered:
            body = f"heldout proxy: {self._entry['destination'] or 'request'}: {reason}\n".encode()
            reply = framing.Reply(status, reason.encode(), b"", len(body), False, True, False)
            with suppress(OSError):
                self._client.sendall(framing.write_reply(reply, False, keep_alive=False) + body)


def _head(data: bytes, receive: Callable[[], bytes]) -> tuple[bytes, bytes]:
    while not (split := framing.split_head(data)):
        if not (piece := receive()):
            raise ConnectionAbortedError
        data += piece
    return split


def _receive(peer: socket.socket, deadline: float) -> bytes:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    peer.settimeout(left)
    return peer.recv(PIECE)
