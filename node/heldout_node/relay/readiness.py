"""Waiting for the model. The runner holds the start-up deadline, so this waits without end.

Every path must answer GET with 200. For one written after a "?", it is also enough that the
server has no such route. With no paths, the port must accept a connection.
"""

import contextlib
import time

from .framing import reply_body
from .peer import Fault, connect_to_model
from .settings import Settings

_ATTEMPT_SECONDS = 10.0
_NO_SUCH_ROUTE = (404, 405, 501)
_REQUEST = b"GET %b HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nConnection: close\r\n\r\n"


def wait_until_ready(settings: Settings) -> None:
    started = time.monotonic()
    while not _is_ready(settings):
        # A quick model is noticed at once, and a slow one is not pestered.
        time.sleep(min(0.002 + (time.monotonic() - started) / 50, 0.1))


def _is_ready(settings: Settings) -> bool:
    try:
        if not settings.ready:
            connect_to_model(settings.port, time.monotonic() + _ATTEMPT_SECONDS).close()
        return all(_passes(settings.port, path) for path in settings.ready)
    except Fault:
        return False


def _passes(port: int, path: bytes) -> bool:
    status = _status(port, path.removeprefix(b"?"))
    return status == 200 or (path.startswith(b"?") and status in _NO_SUCH_ROUTE)


def _status(port: int, path: bytes) -> int:
    deadline = time.monotonic() + _ATTEMPT_SECONDS
    with contextlib.closing(connect_to_model(port, deadline)) as model:
        model.send(_REQUEST % (path, port), deadline)
        reply = model.read_reply(b"GET", deadline)
        body = reply_body(reply)
        while not body.done:
            model.read_body(body, deadline)
        return reply.status
