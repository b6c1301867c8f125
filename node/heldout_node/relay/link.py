"""The connection to the model that belongs to one harness connection.

A request is never sent twice. So a connection is reused only while it is safe to: well inside
any server's idle timeout, and with nothing on it, not even its end, since the last reply.
"""

from time import monotonic

from .peer import Peer, connect_to_model

IDLE_SECONDS = 1.0


class ModelLink:
    def __init__(self, port: int, harness: Peer) -> None:
        self._port, self._harness = port, harness
        self._peer: Peer | None = None
        self._reusable_until = 0.0

    @property
    def connected(self) -> bool:
        return self._peer is not None

    def take(self, deadline: float) -> Peer:
        if self._peer is None or monotonic() >= self._reusable_until or self._peer.has_input(0):
            self.drop()
            self._peer = connect_to_model(self._port, deadline, self._harness)
        return self._peer

    def keep(self) -> None:
        """The call ended cleanly, so the next may use the same connection."""
        self._reusable_until = monotonic() + IDLE_SECONDS

    def drop(self) -> None:
        if self._peer is not None:
            self._peer.close()
            self._peer = None
