"""Calls a model through its relay: once for each item, with no retry and no redirect."""

import http.client
import socket

from .answers import Unanswered
from .settings import DatasetError

# Parsed JSON can take thirty times its size in memory.
REPLY_BYTES = 4 << 20
_HINTS = {413: " (see limits.body_bytes)", 429: " (see limits.calls)"}


class Client(http.client.HTTPConnection):
    """An HTTP connection to the relay's socket. It has no time limit: the relay enforces those."""

    def __init__(self, relay: str, route: str, content_type: str) -> None:
        super().__init__("localhost")
        self._relay, self._route, self._content_type = relay, route, content_type

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        try:
            self.sock.connect(self._relay)
        except OSError as error:
            raise DatasetError(f"cannot reach the relay: {error.strerror}. Run again.") from None

    def call(self, body: bytes) -> tuple[int, bytes]:
        """Send one request, and return the reply's status and body, or raise `Unanswered`."""
        method, path = self._route.split(" ")
        try:
            self.request(method, path, body, {"Content-Type": self._content_type})
            with self.getresponse() as reply:
                content = reply.read(REPLY_BYTES + 1)
                if len(content) <= REPLY_BYTES and not reply.length:
                    return reply.status, content
        except DatasetError:
            raise
        except (OSError, ValueError, http.client.HTTPException):
            content = b""
        self.close()
        if len(content) > REPLY_BYTES:
            raise Unanswered(f"the reply is over {REPLY_BYTES >> 20} MiB")
        raise Unanswered("the call was cut short, or the reply is not HTTP")


def require_success(status: int) -> None:
    """Raise `Unanswered` unless the status is 2xx."""
    if not 200 <= status < 300:
        raise Unanswered(f"the reply has status {status}{_HINTS.get(status, '')}")
