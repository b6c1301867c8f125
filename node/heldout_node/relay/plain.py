"""Reads the commonest kind of head in one match, since a small call's time is mostly parsing.

A plain head is a POST or a 200 in HTTP/1.1. It has a length, keeps its connection, and needs no
other decision. Nothing is refused here: `framing` reads every other head, and gives the same
result for these.
"""

import re

from .framing import DROPPED, FIELD, HEAD_BYTES, HEAD_FIELDS, TARGET, TEXT, Reply, Request

_RUN_LINES = (HEAD_FIELDS - 3) // 3  # A head has three runs of lines, and three other lines.
_RUN = rb"((?:(?!(?i:%b):)%b\r\n){0,%d})" % (b"|".join(sorted(DROPPED)), FIELD, _RUN_LINES)
_FIELDS = (
    (rb"(?:(?i:host):" + TEXT + rb"\r\n)?" + _RUN)
    + (rb"(?:(?i:connection: keep-alive)\r\n" + _RUN + rb")?")
    + (rb"(?i:content-length): ([0-9]{1,18})\r\n" + _RUN + rb"\r\n")
)
_REQUEST = re.compile(rb"POST (" + TARGET + rb") HTTP/1\.1\r\n" + _FIELDS)
_REPLY = re.compile(rb"HTTP/1\.1 200 (" + TEXT + rb")\r\n" + _FIELDS)
_make = tuple.__new__  # A named tuple's own constructor is written in Python.


def split_request(data: bytes) -> tuple[Request, bytes] | None:
    """The request, and the bytes after its head; None unless that head is whole and plain."""
    if (match := _REQUEST.match(data, 0, HEAD_BYTES)) is None:
        return None
    target, first, second, length, third = match.groups(b"")
    values = b"POST", target, first + second + third, int(length), True, True, False
    return _make(Request, values), data[match.end() :]


def split_reply(data: bytes, method: bytes) -> tuple[Reply, bytes] | None:
    """The same for a reply to `method`."""
    if method == b"HEAD" or (match := _REPLY.match(data, 0, HEAD_BYTES)) is None:
        return None
    reason, first, second, length, third = match.groups(b"")
    values = 200, reason, first + second + third, int(length), False, True, True
    return _make(Reply, values), data[match.end() :]
