"""An HTTP proxy that passes only the listed `HOST:PORT` pairs, and records what was asked of it.

A connection carries one request, which is parsed strictly and written afresh, so that nothing
unchecked can ride behind it. Only a listed name is ever looked up. Standard library only.
"""

import base64
import hashlib
import http.client
import json
import re
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

_HOST = r"[a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\]"
_DESTINATION = re.compile(rf"(?:{_HOST}):[1-9]\d{{0,4}}", re.A)
_TUNNEL = re.compile(rf"CONNECT ({_HOST}):(\d{{1,5}}) HTTP/1\.[01]", re.A | re.I)
_PLAIN = re.compile(
    rf"([A-Z]{{1,16}}) http://({_HOST})(?::(\d{{1,5}}))?(/[!-~]*)? HTTP/1\.([01])", re.A | re.I
)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([\t -~\x80-\xff]*)", re.A)
_OWN_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_OWN_HOP |= {"proxy-authenticate", "proxy-authorization", "proxy-connection", "expect", "host"}
_PIECE = 1 << 16


class _Refused(Exception):
    """Its arguments are the HTTP status and the reason."""


@dataclass(eq=False)
class _Exchange:
    client: socket.socket
    server: socket.socket | None = None
    entry: dict[str, Any] = field(default_factory=dict)  # empty until the client says something
    answered: bool = False
    cut: bool = False  # by us, which looks like the end of a body that has no stated length


class Proxy:
    RECORD_BYTES = 32 * 1024
    HEAD_BYTES = 32 * 1024
    CONNECTIONS = 64  # further ones wait in the listener's queue
    HEAD_SECONDS = 30.0
    IDLE_SECONDS = 300.0

    def __init__(
        self, listener: socket.socket, allowed: Sequence[str], *, upstream: str | None = None
    ) -> None:
        """Serve on `listener`, which becomes ours. `upstream` is the URL of a proxy to go by."""
        self._reached = {name.lower(): 0 for name in allowed}
        for name in self._reached:
            if not _DESTINATION.fullmatch(name) or int(name.rpartition(":")[2]) > 65535:
                raise ValueError(f"{name!r} is not HOST:PORT")
        self._room = self.RECORD_BYTES - 256 - sum(len(name) + 24 for name in self._reached)
        if self._room < 0:
            raise ValueError("the allow-list is too long to record")
        self._upstream, self._credentials = _parse_upstream(upstream)
        self._entries: Counter[str] = Counter()
        self._totals = dict.fromkeys(("passed", "refused", "failed"), 0)
        self._open: set[_Exchange] = set()
        self._closed = False
        self._changed = threading.Condition()
        self._listener = listener
        self._address = listener.getsockname()
        listener.settimeout(None)
        listener.listen(128)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def variables(self) -> dict[str, str]:
        host, port = self._address[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        return lower | {name.upper(): value for name, value in lower.items()}

    def close(self) -> dict[str, Any]:
        """End every connection, and give the record. An unfinished request has failed."""
        with self._changed:
            self._closed = True
            _shut(self._listener)
            for exchange in self._open:
                exchange.cut = True
                _shut(exchange.client, exchange.server)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._open, 2)
            for exchange in list(self._open):  # still looking up a name, or connecting
                self._finish(exchange)
        self._acceptor.join()
        self._listener.close()
        return {
            "version": 1,
            "allowed": dict(self._reached),
            "totals": dict(self._totals),
            "requests": [json.loads(entry) | {"count": n} for entry, n in self._entries.items()],
            "dropped": sum(self._totals.values()) - self._entries.total(),
        }

    def _accept(self) -> None:
        while not self._closed:
            try:
                exchange = _Exchange(self._listener.accept()[0])
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.01)
                continue
            with self._changed:
                self._changed.wait_for(lambda: self._closed or len(self._open) < self.CONNECTIONS)
                if self._closed:
                    exchange.client.close()
                    return
                self._open.add(exchange)
            try:
                threading.Thread(target=self._serve, args=[exchange], daemon=True).start()
            except RuntimeError:  # out of threads for now
                self._finish(exchange)
                exchange.client.close()

    def _finish(self, exchange: _Exchange) -> None:
        with self._changed:
            if exchange in self._open and (entry := dict(exchange.entry)):
                self._totals[entry["verdict"]] += 1
                text = json.dumps(entry, separators=(",", ":"))
                cost = 0 if text in self._entries else len(text) + 32  # with its count
                if cost <= self._room:
                    self._room -= cost
                    self._entries[text] += 1
            self._open.discard(exchange)
            self._changed.notify_all()

    def _serve(self, exchange: _Exchange) -> None:
        client = exchange.client
        try:
            try:
                self._carry(exchange)
            except _Refused as refusal:
                exchange.entry.update(verdict="refused", reason=refusal.args[1])
                _complain(exchange, *refusal.args)
            except (OSError, ValueError, http.client.HTTPException) as error:
                if exchange.entry:
                    exchange.entry["reason"] = type(error).__name__
                    _complain(exchange, 502, type(error).__name__)
            # Closing with input unread would reset the connection, and lose the answer's end.
            with suppress(OSError):
                client.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + self.HEAD_SECONDS
                while _receive(client, deadline):
                    pass
        finally:
            self._finish(exchange)
            client.close()
            if exchange.server:
                exchange.server.close()

    def _carry(self, exchange: _Exchange) -> None:
        entry, deadline = exchange.entry, time.monotonic() + self.HEAD_SECONDS
        if not (first := _receive(exchange.client, deadline)):
            return
        entry.update(destination=None, verdict="failed")
        (line, *lines), rest = self._head(exchange.client, first, deadline)
        exchange.client.settimeout(self.IDLE_SECONDS)
        if match := _TUNNEL.fullmatch(line):
            destination = self._admit(exchange, "CONNECT", match[1], match[2])
            self._tunnel(exchange, destination, rest)
        elif (match := _PLAIN.fullmatch(line)) and match[1].upper() != "CONNECT":
            method, host, port, path, minor = match.groups("")
            path = path or "/"
            request = f"{method} {path.partition('?')[0][:200]}"  # a query may hold a token
            destination = self._admit(exchange, request, host, port or "80")
            self._ask(exchange, destination, method, path, lines, rest)
            _answer(exchange, method, chunks=minor == "1")
        else:
            raise _Refused(400, "not a proxy request")

    def _head(self, peer: socket.socket, data: bytes, deadline: float) -> tuple[list[str], bytes]:
        while (end := data.find(b"\r\n\r\n", 0, self.HEAD_BYTES)) < 0:
            if len(data) >= self.HEAD_BYTES:
                raise _Refused(431, "headers too long")
            if not (piece := _receive(peer, deadline)):
                raise ConnectionAbortedError
            data += piece
        return data[:end].decode("latin-1").split("\r\n"), data[end + 4 :]

    def _admit(self, exchange: _Exchange, request: str, host: str, port: str) -> str:
        destination = f"{host.lower()}:{int(port)}"
        exchange.entry.update(destination=destination, request=request)
        if destination not in self._reached:
            raise _Refused(403, "not on the allow-list")
        return destination

    def _connect(self, exchange: _Exchange, destination: str) -> socket.socket:
        host, _, port = destination.rpartition(":")
        address = self._upstream or (host.strip("[]"), int(port))
        exchange.server = server = socket.create_connection(address, self.HEAD_SECONDS)
        with self._changed:
            if self._closed:
                raise ConnectionAbortedError
            self._reached[destination] += 1
        server.settimeout(self.IDLE_SECONDS)
        return server

    def _tunnel(self, exchange: _Exchange, destination: str, rest: bytes) -> None:
        server, early = self._connect(exchange, destination), b""
        if self._upstream:
            start = [f"CONNECT {destination} HTTP/1.1", f"Host: {destination}"]
            server.sendall(_encode(*start, *self._credentials))
            lines, early = self._head(server, b"", time.monotonic() + self.HEAD_SECONDS)
            if not re.match(r"HTTP/1\.[01] 2\d\d", lines[0]):
                raise ConnectionRefusedError
        exchange.answered = True
        exchange.entry.update(verdict="passed", response="tunnel")
        to_client = _encode("HTTP/1.1 200 Connection established") + early
        with suppress(OSError):  # how a tunnel ends is its two ends' business
            _splice({exchange.client: to_client, server: rest}, self.IDLE_SECONDS)
        _shut(server)

    def _ask(
        self, exchange: _Exchange, to: str, method: str, path: str, lines: list[str], rest: bytes
    ) -> None:
        matches = [match for line in lines if (match := _HEADER.fullmatch(line))]
        headers = [(match[1], match[2].strip(" \t")) for match in matches]
        names = [name.lower() for name, _ in headers]
        length = ",".join([v for name, v in headers if name.lower() == "content-length"] or "0")
        if len(matches) != len(lines) or not re.fullmatch(r"[0-9]{1,18}", length):
            raise _Refused(400, "malformed headers")
        if "transfer-encoding" in names:
            raise _Refused(411, "a body needs a Content-Length")
        server, host = self._connect(exchange, to), to.removesuffix(":80")
        target = f"http://{host}{path}" if self._upstream else path
        start = [f"{method} {target} HTTP/1.1", f"Host: {host}", *self._credentials]
        server.sendall(_encode(*start, *_onward(headers)))
        left = int(length)
        if left and "expect" in names:
            exchange.client.sendall(_encode("HTTP/1.1 100 Continue"))
        while left:
            if not (piece := rest[:left] or exchange.client.recv(min(left, _PIECE))):
                raise ConnectionAbortedError
            server.sendall(piece)
            left, rest = left - len(piece), b""


def _answer(exchange: _Exchange, method: str, *, chunks: bool) -> None:
    """Pass the response on. A redirect is the client's to follow, by a new, checked request."""
    assert exchange.server
    with http.client.HTTPResponse(exchange.server, method=method) as response:
        response.begin()
        headers = response.getheaders()
        if response.chunked:
            headers = [pair for pair in headers if pair[0].lower() != "content-length"]
        # In chunks, a client can tell a body that was cut short from a whole one.
        chunks = chunks and response.length is None
        framing = ["Transfer-Encoding: chunked"] if chunks else []
        exchange.answered = True
        status = f"HTTP/1.1 {response.status} {response.reason}"
        exchange.client.sendall(_encode(status, *framing, *_onward(headers)))
        digest, size = hashlib.sha256(), 0
        while response.length != 0 and (piece := response.read1(_PIECE)):
            digest.update(piece)
            size += len(piece)
            exchange.client.sendall(b"%x\r\n%b\r\n" % (len(piece), piece) if chunks else piece)
        if response.length or (response.length is None and exchange.cut):
            raise http.client.IncompleteRead(b"")
    seen = {"status": response.status, "sha256": digest.hexdigest(), "bytes": size}
    exchange.entry.update(verdict="passed", response=seen)
    if chunks:
        with suppress(OSError):
            exchange.client.sendall(b"0\r\n\r\n")


def _splice(waiting: dict[socket.socket, bytes], idle: float) -> None:
    """Carry bytes both ways until both ends have ended. `waiting` is what each has yet to get."""
    other = dict(zip(waiting, reversed(waiting), strict=True))
    talking = set(waiting)
    for end in waiting:
        end.setblocking(False)
    while talking:
        poll = select.poll()
        for end in waiting:
            listen = end in talking and not waiting[other[end]]
            if events := select.POLLIN * listen | select.POLLOUT * bool(waiting[end]):
                poll.register(end, events)
        if not poll.poll(idle * 1000):
            return
        for end in waiting:
            with suppress(BlockingIOError):
                if waiting[end]:
                    waiting[end] = waiting[end][end.send(waiting[end]) :]
            with suppress(BlockingIOError):
                if end in talking and not waiting[other[end]]:
                    waiting[other[end]] = end.recv(_PIECE)
                    if not waiting[other[end]]:
                        talking.remove(end)
                        other[end].shutdown(socket.SHUT_WR)


def _parse_upstream(url: str | None) -> tuple[tuple[str, int] | None, list[str]]:
    if not url:
        return None, []
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError("the upstream proxy is not http://HOST:PORT")
    secret = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
    credentials = [f"Proxy-Authorization: Basic {secret.decode()}"] if parts.username else []
    return (parts.hostname, parts.port or 80), credentials


def _onward(headers: list[tuple[str, str]]) -> list[str]:
    kept = [f"{name}: {value}" for name, value in headers if name.lower() not in _OWN_HOP]
    return [*kept, "Connection: close"]


def _encode(*lines: str) -> bytes:
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _receive(peer: socket.socket, deadline: float) -> bytes:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    peer.settimeout(left)
    return peer.recv(_PIECE)


def _complain(exchange: _Exchange, status: int, reason: str) -> None:
    if not exchange.answered:
        body = f"heldout proxy: {exchange.entry['destination'] or 'request'}: {reason}\n".encode()
        head = [f"HTTP/1.1 {status} {reason}", f"Content-Length: {len(body)}", "Connection: close"]
        with suppress(OSError):
            exchange.client.sendall(_encode(*head) + body)


def _shut(*sockets: socket.socket | None) -> None:
    for one in filter(None, sockets):
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
