"""Fuzz target for the relay's HTTP handling, with h11 as the second reader.

An input is a byte that picks the message's kind, two that size the reads, and the message.
"""

import io
import itertools
from typing import NamedTuple

import h11

from heldout_node.relay import framing, plain
from heldout_node.relay.peer import Fault, Peer

MAX_INPUT = 2048
KINDS = [None, b"POST", b"HEAD"]  # a request, or the reply to one of these
PADDING = b"\x01"  # stands for much text, so that a short input can reach the limits
WORDS = [
    *(b"Content-Length:", b"Transfer-Encoding:", b"chunked", b"Connection:", b"close", b"Host:"),
    *(b"Content-Length: 1\r\n", b"Connection: keep-alive\r\n", b"Keep-Alive:", b"TE:"),
    *(b"Upgrade:", b"Expect:", b"100-continue", b"Location:", b"Alt-Svc:", b"CONNECT", b"HEAD"),
    *(b"HTTP/1.0", b"HTTP/1.1", b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"101", b"204", b"304"),
]
OURS = {b"host", b"content-length", b"transfer-encoding", b"connection"}
NEVER_PASSED = {b"upgrade", b"expect", b"te", b"trailer", b"alt-svc", b"refresh", b"keep-alive"}


class Message(NamedTuple):
    start: tuple
    fields: list
    content: bytes
    rest: bytes


class Recording(Peer):
    """The relay's own reader, fed from memory in reads of the given sizes."""

    def __init__(self, data, sizes):
        self._side, self._unread, self._readable = "model", b"", None
        self._stream, self._sizes = io.BytesIO(data), itertools.cycle(sizes)

    def _receive(self, size, deadline):
        return self._stream.read(min(size, next(self._sizes)))

    def _wait(self, poller, deadline):
        pass

    def rest(self):
        return self._unread + self._stream.read()


def check(data):
    """Whether the relay accepts the message. Any exception is a finding."""
    if len(data) < 3:
        return False
    method = KINDS[data[0] % len(KINDS)]
    wire = data[3:].replace(PADDING, b"a" * 1000, 40)
    check_plain(wire, method)
    scale = 1 + len(wire) // 256
    whole = read(wire, method, [len(wire)])
    split = read(wire, method, [(1 + size) * scale for size in data[1:3]])
    assert (whole is None) == (split is None), "the split decides what is accepted"
    if whole is None:
        return False
    (head, pieces, rest), content = split, b"".join(whole[1])
    assert (head, b"".join(pieces), rest) == (whole[0], content, whole[2])
    start = (head.status,) if method else (head.method, head.target)

    passed = read_with_h11(write(head, pieces), method)
    assert (passed.start, passed.content, passed.rest) == (start, content, b"")
    check_policy(passed, method)
    try:
        sent = read_with_h11(wire, method)
    except h11.RemoteProtocolError:
        return True  # h11 asks for more in places, such as a Host, which the relay writes itself
    assert (sent.start, sent.content, sent.rest) == (start, content, rest)
    remaining = iter(sent.fields)
    assert all(field in remaining for field in passed.fields if field[0] not in OURS)
    return True


def check_plain(wire, method):
    """Whether the head is plain, in which case `framing` must read it in the same way."""
    found = plain.split_reply(wire, method) if method else plain.split_request(wire)
    if found:
        head, rest = framing.split_head(wire)
        parsed = framing.parse_reply(head, method) if method else framing.parse_request(head)
        assert found == (parsed, rest)
    return bool(found)


def read(wire, method, sizes):
    forget_heads()
    peer = Recording(wire, sizes)
    try:
        head = peer.read_reply(method, 0) if method else peer.read_request(0)
        body = framing.reply_body(head) if method else framing.request_body(head)
        pieces = []
        while not body.done:
            pieces.append(peer.read_body(body, 0))
    except Fault:
        return None
    finally:
        forget_heads()
    return head, pieces, peer.rest()


def forget_heads():
    """So that the parser runs for each input, and a planted defect leaves nothing behind."""
    framing.parse_request.cache_clear()
    framing.parse_reply.cache_clear()


def write(head, pieces):
    if isinstance(head, framing.Request):
        chunked = head.length is None
        start = framing.write_request(head, 8000, head.length)
    else:
        chunked = head.has_body and head.length is None
        start = framing.write_reply(head, chunked, head.keep_alive)
    if chunked:
        pieces = [framing.write_chunk(p, n == len(pieces)) for n, p in enumerate(pieces, 1)]
    return start + b"".join(pieces)


def read_with_h11(wire, method):
    reader = h11.Connection(h11.CLIENT if method else h11.SERVER)
    if method:
        reader.send(h11.Request(method=method, target="/", headers=[("Host", "relay")]))
        reader.send(h11.EndOfMessage())
    reader.receive_data(wire)
    reader.receive_data(b"")
    while isinstance(head := reader.next_event(), h11.InformationalResponse):
        pass
    content = b""
    while not isinstance(event := reader.next_event(), h11.EndOfMessage):
        content += event.data
    start = (head.status_code,) if method else (head.method, head.target)
    return Message(start, list(head.headers), content, reader.trailing_data[0])


def check_policy(passed, method):
    names = [name for name, _ in passed.fields]
    assert NEVER_PASSED.isdisjoint(names)
    assert names.count(b"content-length") + names.count(b"transfer-encoding") <= 1
    assert len(names) <= framing.HEAD_FIELDS + len(OURS)
    assert sum(len(name + value) for name, value in passed.fields) <= framing.HEAD_BYTES + 100
    if method:
        assert not (300 <= passed.start[0] < 400 and b"location" in names)
    else:
        assert passed.start[0] != b"CONNECT" and passed.start[1].startswith(b"/")
        assert (b"host", b"127.0.0.1:8000") in passed.fields and b"connection" not in names


def seeds():
    """Each input, and whether it is to be accepted."""
    post, ok = b"POST /predict HTTP/1.1\r\nHost: a\r\n", b"HTTP/1.1 200 OK\r\n"
    endings = {
        b"Content-Length: 5\r\nX-A: b\r\n\r\nhellonext": True,
        b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nT: v\r\n\r\nnext": True,
        b"Connection: close, x-a\r\nX-A: b\r\nX-B: c\r\nX-B: d\r\nTE: trailers\r\n\r\nrest": True,
        b"Expect: 100-continue\r\nContent-Length: 1000\r\n\r\n" + PADDING: True,
        b"A: b\r\nConnection: keep-alive\r\nC: d\r\nContent-Length: 1\r\nE: f\r\n\r\nab": True,
        b"X:" + PADDING * 32 + b"\r\n\r\n": True,
        b"X:" + PADDING * 33 + b"\r\n\r\n": False,
        b"X:\r\n" * 127 + b"\r\n": True,
        b"X:\r\n" * 129 + b"\r\n": False,
        b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": False,
        b"Content-Length: 1\r\nContent-Length: 1\r\n\r\na": False,
        b"Transfer-Encoding: chunked\r\n\r\n1;" + PADDING * 2 + b"\r\na\r\n0\r\n\r\n": False,
        b"Content-Length: 9\r\n\r\nshort": False,
    }
    for ending, accepted in endings.items():
        yield b"\0\0\6" + post + ending, accepted
        yield b"\1\2\0" + ok + ending, accepted
    yield b"\0\0\0GET /a?b HTTP/1.0\r\n\r\n", True
    yield b"\0\0\0CONNECT / HTTP/1.1\r\nHost: a\r\n\r\n", False
    yield b"\0\0\0" + post + b"Upgrade: h2c\r\n\r\n", False
    yield b"\1\0\0" + framing.CONTINUE + b"HTTP/1.0 204\r\nContent-Length: 1\r\n\r\na", True
    yield b"\1\0\0" + framing.CONTINUE * 9 + ok + b"\r\n", False
    yield b"\1\0\0HTTP/1.1 302 Found\r\nLocation: /a\r\n\r\n", False
    yield b"\2\0\0" + ok + b"Content-Length: 5\r\n\r\n", True
