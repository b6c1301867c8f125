"""The channel to the runner: standard input, a Unix SOCK_SEQPACKET socket, a message a packet."""

from __future__ import annotations

import json
import socket

TYPE_CHECKING = False  # Importing `typing` would be a tenth of the probe's time.
if TYPE_CHECKING:
    from typing import Any

_MESSAGE_BYTES = 256 * 1024
_DESCRIPTORS = 16


class ControlError(Exception):
    """The runner did not keep to the protocol."""


class Control:
    def __init__(self) -> None:
        try:
            self._socket = socket.socket(fileno=0)
        except OSError:
            raise ControlError("standard input must be a SOCK_SEQPACKET socket") from None
        self._socket.setblocking(True)

    def read_orders(self) -> tuple[dict[str, Any], list[int]]:
        """The first message, a JSON object, and the descriptors that came with it."""
        data, descriptors, _, _ = socket.recv_fds(self._socket, _MESSAGE_BYTES, _DESCRIPTORS)
        try:
            orders = json.loads(data)
        except ValueError:
            orders = None
        if not isinstance(orders, dict):
            raise ControlError("the first message must be a JSON object")
        return orders, descriptors

    def next_word(self) -> bytes:
        """`count` or `stop`, or nothing if the runner went away."""
        try:
            message = self._socket.recv(_MESSAGE_BYTES)
        except ConnectionError:
            return b""
        if message not in (b"count", b"stop", b""):
            raise ControlError("the only messages after the first are `count` and `stop`")
        return message

    def send(self, message: dict[str, Any]) -> None:
        self._socket.send(json.dumps(message).encode())
