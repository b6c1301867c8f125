"""The one-match reader takes usual heads, and only ever gives what `framing` would."""

import itertools

import pytest

from fuzz.relay_target import check_plain
from heldout_node.relay import framing

POST = b"POST /predict HTTP/1.1\r\n"
STATUS = b"HTTP/1.1 200 OK\r\n"
LENGTH = b"Content-Length: 2\r\n"
LINES = [b"Host: x\r\n", b"A: b\r\n", b"connection: Keep-Alive\r\n", b"C:\r\n", LENGTH, b"D: e\r\n"]
either_side = pytest.mark.parametrize(("start", "method"), [(POST, None), (STATUS, b"POST")])


@either_side
def test_usual_heads_are_plain(start, method):
    for lines in itertools.product(*({line, line if line == LENGTH else b""} for line in LINES)):
        assert check_plain(start + b"".join(lines) + b"\r\nok\r\n\r\n", method)


def test_a_reply_to_head_is_not_plain():
    assert not check_plain(STATUS + LENGTH + b"\r\n", b"HEAD")


@either_side
@pytest.mark.parametrize("name", sorted(framing.DROPPED))
def test_a_further_field_that_is_not_passed_on_is_left_to_framing(start, method, name):
    for at, spelling in itertools.product(range(len(LINES) + 1), (name, name.upper())):
        lines = [*LINES[:at], spelling + b": 2\r\n", *LINES[at:]]
        assert not check_plain(start + b"".join(lines) + b"\r\n", method)


@either_side
def test_a_head_over_a_limit_is_not_plain(start, method):
    many = [line * 42 if line[:2] in (b"A:", b"C:", b"D:") else line for line in LINES]
    assert len(b"".join(many).splitlines()) == framing.HEAD_FIELDS + 1
    assert not check_plain(start + b"".join(many) + b"\r\n", method)
    assert not check_plain(start + b"Content-Length: " + b"1" * 19 + b"\r\n\r\n", method)
    opening = start + LENGTH + b"A:"
    for size, is_plain in (framing.HEAD_BYTES, True), (framing.HEAD_BYTES + 1, False):
        assert check_plain(opening.ljust(size - 4, b"a") + b"\r\n\r\n", method) == is_plain


@either_side
def test_any_one_changed_byte_leaves_the_two_readers_agreed(start, method):
    head, outcomes = start + b"".join(LINES) + b"\r\n", set()
    edits = [b"", *(bytes([byte]) for byte in range(256))]
    for at, new, cut in itertools.product(range(len(head)), edits, (0, 1)):
        outcomes.add(check_plain(head[:at] + new + head[at + cut :], method))
    assert outcomes == {True, False}
