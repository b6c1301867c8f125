"""HTTP/1.x framing, from bytes to values and back. Pure: no socket, no clock.

Only one unambiguous form of each message is accepted, and no framing is ever copied: what
the other side reads is written afresh from the parsed values.
"""

import re
from functools import lru_cache
from typing import NamedTuple

HEAD_BYTES = 32 * 1024
HEAD_FIELDS = 128
CHUNK_LINE_BYTES = 1024
# Parsing is the dearest step of a small call, and calls of one shape repeat their heads exactly.
_REMEMBERED_HEADS = 64

TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
TARGET = rb"/[\x21-\x7e]*"
TEXT = rb"[\t\x20-\x7e\x80-\xff]*"
FIELD = TOKEN + b":" + TEXT
_FIELDS = rb"((?:\r\n" + FIELD + rb")*)"
_REQUEST = re.compile(b"(" + TOKEN + rb") ([\x21-\x7e]+) HTTP/1\.([01])" + _FIELDS)
_REPLY = re.compile(rb"HTTP/1\.([01]) ([1-5][0-9][0-9])(?: (" + TEXT + b"))?" + _FIELDS)
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:;" + TEXT + b")?")
_TRAILER = re.compile(FIELD)

_SINGLE = frozenset([b"content-length", b"transfer-encoding", b"host", b"expect"])
_HOP_BY_HOP = frozenset([b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"])
_FOR_PROXIES = frozenset([b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"])
# Like a redirect, these tell a client to go somewhere else.
_STEERING = frozenset([b"alt-svc", b"refresh"])
DROPPED = _SINGLE | _HOP_BY_HOP | _FOR_PROXIES | _STEERING

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class Malformed(Exception):
    """A message is not acceptable. The text is fixed and never quotes the message."""


class TooLong(Malformed):
    """A head is over `HEAD_BYTES`."""


class Request(NamedTuple):
    method: bytes
    target: bytes
    fields: bytes  # The end-to-end header lines, each with its CRLF.
    length: int | None  # None: chunked.
    modern: bool  # HTTP/1.1 rather than 1.0.
    keep_alive: bool
    expects_continue: bool


class Reply(NamedTuple):
    status: int
    reason: bytes
    fields: bytes
    length: int | None  # As declared. None: chunked, or until the connection closes.
    chunked: bool
    has_body: bool
    keep_alive: bool


class _Fields(NamedTuple):
    values: dict[bytes, bytes]
    passed_on: bytes
    length: int | None
    chunked: bool
    keep_alive: bool


def split_head(data: bytes) -> tuple[bytes, bytes] | None:
    """A head without its blank line, and the bytes after it; None if more are needed."""
    end = data.find(b"\r\n\r\n", 0, HEAD_BYTES)
    if end >= 0:
        return data[:end], data[end + 4 :]
    if len(data) >= HEAD_BYTES:
        raise TooLong("the headers are too long")
    if data.count(b"\n") != data.count(b"\r\n"):
        raise Malformed("a line ends without CR")
    return None


@lru_cache(_REMEMBERED_HEADS)
def parse_request(head: bytes, *, for_proxy: bool = False) -> Request:
    """Parse a request's head. Only a proxy may be sent a URL, CONNECT, or an upgrade to drop."""
    match = _REQUEST.fullmatch(head)
    if match is None or not (for_proxy or match[2].startswith(b"/")):
        raise Malformed("the request line or a header is not plain HTTP/1.1 or 1.0")
    method, target, minor, lines = match.groups()
    modern = minor == b"1"
    values, passed_on, length, chunked, keep_alive = _parse_fields(lines, modern)
    if not for_proxy and (method == b"CONNECT" or b"upgrade" in values):
        raise Malformed("tunnels and upgrades are not allowed")
    expects = b"expect" in values
    if expects and values[b"expect"].lower() != b"100-continue":
        raise Malformed("the only expectation allowed is 100-continue")
    length = None if chunked else length or 0
    return Request(method, target, passed_on, length, modern, keep_alive, expects and modern)


@lru_cache(_REMEMBERED_HEADS)
def parse_reply(head: bytes, method: bytes, *, for_proxy: bool = False) -> Reply:
    """Parse the head of a reply to `method`. Only a proxy may be sent a redirect."""
    match = _REPLY.fullmatch(head)
    if match is None:
        raise Malformed("the status line or a header is not plain HTTP/1.1 or 1.0")
    minor, digits, reason, lines = match.groups(b"")
    status = int(digits)
    values, passed_on, length, chunked, keep_alive = _parse_fields(lines, minor == b"1")
    if status == 101:
        raise Malformed("tunnels and upgrades are not allowed")
    # Python's urllib follows URI where there is no Location.
    if not for_proxy and 300 <= status < 400 and (b"location" in values or b"uri" in values):
        raise Malformed("redirects are not allowed")
    has_body = method != b"HEAD" and status >= 200 and status not in (204, 304)
    if has_body:
        keep_alive = keep_alive and (chunked or length is not None)
    elif chunked or length:
        keep_alive = False  # A careless server may yet send the body that it announced.
    return Reply(status, reason, passed_on, length, chunked, has_body, keep_alive)


def _parse_fields(block: bytes, modern: bool) -> _Fields:
    lines = block.split(b"\r\n")[1:]
    if len(lines) > HEAD_FIELDS:
        raise Malformed("there are too many headers")
    values: dict[bytes, bytes] = {}
    kept = []
    for line in lines:
        name, _, value = line.partition(b":")
        name = name.lower()
        if name not in values:
            values[name] = value.strip()
        elif name in _SINGLE:
            raise Malformed("a header that must be single is repeated")
        else:
            values[name] += b"," + value
        if name not in DROPPED:
            kept.append(line)
    keep_alive = modern
    if b"connection" in values:
        options = {option.strip() for option in values[b"connection"].lower().split(b",")}
        keep_alive = modern and b"close" not in options
        kept = [line for line in kept if line.partition(b":")[0].lower() not in options]
    length, chunked = _parse_length(values, modern)
    return _Fields(values, b"\r\n".join([*kept, b""]), length, chunked, keep_alive)


def _parse_length(values: dict[bytes, bytes], modern: bool) -> tuple[int | None, bool]:
    length, coding = values.get(b"content-length"), values.get(b"transfer-encoding")
    if coding is not None:
        if length is not None:
            raise Malformed("Content-Length and Transfer-Encoding are both given")
        if coding.lower() != b"chunked" or not modern:
            raise Malformed("the only transfer coding allowed is chunked, in HTTP/1.1")
        return None, True
    if length is None:
        return None, False
    if not length.isdigit() or len(length) > 18:
        raise Malformed("Content-Length is not a plain number")
    return int(length), False


class SizedBody:
    """A body of known length. Like its siblings, `feed` gives (content, bytes past the end)."""

    def __init__(self, length: int) -> None:
        self._left = length
        self.done = length == 0

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        content, rest = data[: self._left], data[self._left :]
        self._left -= len(content)
        self.done = self._left == 0
        return content, rest


class OpenBody:
    """A body that ends when the connection closes, which the reader reports by setting `done`."""

    done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""


class ChunkedBody:
    """A chunked body. Extensions and trailers are checked, bounded and dropped."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._left = 0
        self._after_chunk = False
        self._trailers: int | None = None  # Counts from the last chunk on.
        self.done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        data, self._partial_line = self._partial_line + data, b""
        view, pieces, at = memoryview(data), [], 0
        while at < len(data) and not self.done:
            if self._left >= len(data) and not at:  # All content: there is nothing to copy.
                self._left -= len(data)
                return data, b""
            if self._left:
                pieces.append(view[at : at + self._left])
                self._left -= len(pieces[-1])
                at += len(pieces[-1])
            elif (end := data.find(b"\n", at, at + CHUNK_LINE_BYTES)) >= 0:
                self._take_line(data[at:end])
                at = end + 1
            elif len(data) - at >= CHUNK_LINE_BYTES:
                raise Malformed("a chunk's size line or a trailer is too long")
            else:
                self._partial_line, at = data[at:], len(data)
        return b"".join(pieces), data[at:]

    def _take_line(self, line: bytes) -> None:
        if not line.endswith(b"\r"):
            raise Malformed("a line ends without CR")
        line = line[:-1]
        if self._after_chunk:
            if line:
                raise Malformed("a chunk is longer than its size")
            self._after_chunk = False
        elif self._trailers is None:
            self._take_size(line)
        elif not line:
            self.done = True
        elif self._trailers < HEAD_FIELDS and _TRAILER.fullmatch(line):
            self._trailers += 1
        else:
            raise Malformed("the trailers are malformed or too many")

    def _take_size(self, line: bytes) -> None:
        match = _CHUNK_SIZE.fullmatch(line)
        if match is None:
            raise Malformed("a chunk's size is not a plain hexadecimal number")
        self._left = int(match[1], 16)
        if self._left:
            self._after_chunk = True
        else:
            self._trailers = 0


Body = SizedBody | ChunkedBody | OpenBody


def request_body(request: Request) -> Body:
    return ChunkedBody() if request.length is None else SizedBody(request.length)


def reply_body(reply: Reply) -> Body:
    if not reply.has_body:
        return SizedBody(0)
    if reply.length is not None:
        return SizedBody(reply.length)
    return ChunkedBody() if reply.chunked else OpenBody()


def write_request(request: Request, port: int, length: int | None) -> bytes:
    """The head that the model gets, for a body of `length` bytes (None: chunked)."""
    if length is None:
        framing = b"Transfer-Encoding: chunked\r\n"
    elif length == 0 and request.method in (b"GET", b"HEAD"):
        framing = b""
    else:
        framing = b"Content-Length: %d\r\n" % length
    form = b"%b %b HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n%b%b\r\n"
    return form % (request.method, request.target, port, request.fields, framing)


def write_reply(reply: Reply, chunked: bool, keep_alive: bool) -> bytes:
    """The head that the harness gets."""
    if chunked:
        framing = b"Transfer-Encoding: chunked\r\n"
    elif reply.length is None or reply.status == 204:
        framing = b""
    else:
        framing = b"Content-Length: %d\r\n" % reply.length
    if not keep_alive:
        framing += b"Connection: close\r\n"
    return b"HTTP/1.1 %d %b\r\n%b%b\r\n" % (reply.status, reply.reason, reply.fields, framing)


def write_chunk(content: bytes, last: bool) -> bytes:
    end = b"0\r\n\r\n" if last else b""
    return b"".join([b"%x\r\n" % len(content), content, b"\r\n", end]) if content else end
