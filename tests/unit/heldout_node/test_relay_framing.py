"""The relay's framing: one defect at a time, then against h11 on generated messages."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout_node.relay import framing
from heldout_node.relay.framing import Malformed

POST = b"POST /predict HTTP/1.1\r\n"
STATUS = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=400)


def read(data, is_request, step=2**20):
    """(head, content, bytes past the end), feeding `step` bytes at a time; None if incomplete."""
    if (parts := framing.split_head(data)) is None:
        return None
    head = framing.parse_request(parts[0]) if is_request else framing.parse_reply(parts[0], b"GET")
    body = framing.request_body(head) if is_request else framing.reply_body(head)
    content, rest = b"", parts[1]
    while rest and not body.done:
        piece, past = body.feed(rest[:step])
        content, rest = content + piece, past + rest[step:]
    return (head, content, rest) if body.done or isinstance(body, framing.OpenBody) else None


def read_with_h11(data, is_request):
    parser = h11.Connection(h11.SERVER if is_request else h11.CLIENT)
    if not is_request:
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "x")]))
    parser.receive_data(data)
    parser.receive_data(b"")
    head, content = parser.next_event(), b""
    if isinstance(head, h11.InformationalResponse):
        return head, content, parser.trailing_data[0]
    while isinstance(event := parser.next_event(), h11.Data):
        content += event.data
    assert isinstance(event, h11.EndOfMessage)
    return head, content, parser.trailing_data[0]


DEFECTS = [
    (b"Content-Length: 0\r\n" + CHUNKED, "both given"),
    (b"Content-Length: 0\r\ncontent-length: 0\r\n\r\n", "repeated"),
    (b"Transfer-Encoding: chunked\r\n" + CHUNKED, "repeated"),
    (b"Host: a\r\nHost: b\r\n\r\n", "repeated"),
    (b"Content-Length: 0, 0\r\n\r\n", "plain number"),
    (b"Content-Length: +0\r\n\r\n", "plain number"),
    (b"Content-Length: " + b"9" * 19 + b"\r\n\r\n", "plain number"),
    (b"Transfer-Encoding: gzip, chunked\r\n\r\n", "only transfer coding"),
    (b"Content-Length : 0\r\n\r\n", "not plain HTTP"),
    (b"A: b\r\n c\r\n\r\n", "not plain HTTP"),
    (b"A: b\nC: d\r\n\r\n", "not plain HTTP"),
    (b"A: b\rC: d\r\n\r\n", "not plain HTTP"),
    (b"A: \0\r\n\r\n", "not plain HTTP"),
    (b"A: b\n\n", "without CR"),
    (b"A: b\r\n" * 129 + b"\r\n", "too many headers"),
    (b"A: " + b"b" * framing.HEAD_BYTES + b"\r\n\r\n", "headers are too long"),
    (CHUNKED + b"1\nx\r\n", "without CR"),
    (CHUNKED + b"1\r\nxy\r\n", "longer than its size"),
    (CHUNKED + b"0x1\r\n", "hexadecimal"),
    (CHUNKED + b"-1\r\n", "hexadecimal"),
    (CHUNKED + b"1;a\rb\r\n", "hexadecimal"),
    (CHUNKED + b"1;" + b"x" * framing.CHUNK_LINE_BYTES + b"\r\n", "too long"),
    (CHUNKED + b"0\r\nGET / HTTP/1.1\r\n\r\n", "trailers"),
    (CHUNKED + b"0\r\n" + b"A: b\r\n" * 129, "trailers"),
]


@pytest.mark.parametrize("start", [POST, STATUS], ids=["request", "reply"])
@pytest.mark.parametrize(("rest", "reason"), DEFECTS, ids=[reason for _, reason in DEFECTS])
def test_defects_on_either_side(start, rest, reason):
    with pytest.raises(Malformed, match=reason):
        read(start + rest, start == POST)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"GET http://x/ HTTP/1.1\r\n\r\n", "not plain HTTP"),
        (b"GET  / HTTP/1.1\r\n\r\n", "not plain HTTP"),
        (b"GET / HTTP/2.0\r\n\r\n", "not plain HTTP"),
        (b"CONNECT / HTTP/1.1\r\n\r\n", "tunnels"),
        (POST + b"Upgrade: h2c\r\n\r\n", "upgrades"),
        (POST + b"Expect: more\r\n\r\n", "expectation"),
        (b"POST / HTTP/1.0\r\n" + CHUNKED, "only transfer coding"),
        (b"HTTP/1.1 101 X\r\n\r\n", "upgrades"),
        (b"HTTP/1.1 99 X\r\n\r\n", "not plain HTTP"),
        (b"HTTP/1.1 302 X\r\nlocation: /\r\n\r\n", "redirects"),
        (b"HTTP/1.1 302 X\r\nURI: /\r\n\r\n", "redirects"),
    ],
)
def test_defects_of_one_side(message, reason):
    with pytest.raises(Malformed, match=reason):
        read(message, not message.startswith(b"HTTP/"))


def test_a_remembered_reply_is_read_for_the_method_that_it_answers():
    head = STATUS + b"Content-Length: 5"
    methods = b"GET", b"HEAD", b"GET"
    assert [framing.parse_reply(head, each).has_body for each in methods] == [True, False, True]


@st.composite
def messages(draw):
    """A valid message: (bytes, whether it is a request, its content)."""
    is_request = draw(st.booleans())
    data = POST + b"Host: x\r\n" if is_request else STATUS
    fields = [
        b"A: b",
        b"a:",
        b"X-Y:\t\xff ",
        b"Connection: close",
        b"Connection: a, content-length",
    ]
    data += b"".join(line + b"\r\n" for line in draw(st.lists(st.sampled_from(fields), max_size=3)))
    chunk = st.binary(min_size=1, max_size=20) | st.just(b"\r\n0\r\n\r\n")
    chunks = draw(st.lists(chunk, max_size=3))
    content = b"".join(chunks)
    if draw(st.booleans()):
        return data + b"Content-Length: %d\r\n\r\n%b" % (len(content), content), is_request, content
    form = draw(st.sampled_from([b"%x\r\n%b\r\n", b"0%X\r\n%b\r\n", b"%x;a=b\r\n%b\r\n"]))
    data += CHUNKED + b"".join(form % (len(chunk), chunk) for chunk in chunks)
    return data + draw(st.sampled_from([b"0\r\n\r\n", b"0\r\nA: b\r\n\r\n"])), is_request, content


SPLICES = st.sampled_from(
    [
        *(bytes([byte]) for byte in b"\r\n \t\0\v:;,+-019af\xff"),
        *(b"", b"\r\n", b"\r\n\r\n", b"\r\nContent-Length: 1", b"\r\nTransfer-Encoding: chunked"),
    ]
)


def assert_agrees_with_h11(data, is_request, ours):
    head, content, rest = ours
    try:
        theirs, their_content, their_rest = read_with_h11(data, is_request)
    except h11.RemoteProtocolError as error:
        # The relay writes its own Host and drops trailers, so it does not mind about these.
        assert "Missing mandatory Host" in str(error) or in_trailers(data, str(error))
    else:
        assert (content, rest) == (their_content, their_rest)
        if is_request:
            assert (head.method, head.target) == (theirs.method, theirs.target)
        else:
            assert head.status == theirs.status_code


def in_trailers(data, complaint):
    head, _, body = data.partition(b"\r\n\r\n")
    names = [name for name in ("Content-Length", "Transfer-Encoding") if name in complaint]
    return b"chunked" in head and any(name.encode() in body for name in names)


def assert_rewrites_cleanly(head, content, is_request):
    """What the relay writes is exactly one message, with the same content."""
    chunked = head.length is None and (is_request or head.has_body)
    if is_request:
        written = framing.write_request(head, 1, head.length)
    else:
        written = framing.write_reply(head, chunked, True)
    written += framing.write_chunk(content, True) if chunked else content
    assert read_with_h11(written + b"next", is_request)[1:] == (content, b"next")


@SEEDED
@given(messages(), st.integers(1, 40))
def test_valid_messages_are_read_as_h11_reads_them(message, step):
    data, is_request, content = message
    ours = read(data + b"next", is_request, step)
    assert ours[1:] == read_with_h11(data + b"next", is_request)[1:] == (content, b"next")
    assert_rewrites_cleanly(ours[0], content, is_request)


@SEEDED
@given(messages(), st.integers(1, 40), st.lists(SPLICES, min_size=1, max_size=3))
def test_whatever_is_accepted_means_the_same_to_h11(message, step, splices):
    original, is_request, _ = message
    for at in range(len(original)):
        splice = splices[at % len(splices)]
        data = original[:at] + splice + original[at + (at + step) % 2 :]
        try:
            ours = read(data, is_request, step)
        except Malformed:
            continue
        assert ours == read(data, is_request)
        if ours is not None:
            assert_agrees_with_h11(data, is_request, ours)
            assert_rewrites_cleanly(ours[0], ours[1], is_request)
