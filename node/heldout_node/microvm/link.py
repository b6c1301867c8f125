"""Carries messages and many byte streams over the one serial port between host and guest.

A frame is its kind (1 byte), a channel and a length (4 bytes each), and then that many bytes. Both
ends run this module. It imports only what is built into Python, because a guest has no more.
"""

import _socket
import os
import select

MESSAGE, _DATA, _TAKEN, _END, _REFUSED = range(5)
LOG = 0  # the channel of the programs' output
PIECE = 1 << 16
_HEAD = 9
_WINDOW = 4 * PIECE  # what a channel may have sent that the other end has not yet passed on
_BACKLOG = 1 << 20
_MOST_UNSENT = 64 << 20


class Broken(Exception):
    """The other end has gone, or has broken the rules."""


class _Channel:
    def __init__(self, reader: int | None, writer: int | None) -> None:
        self.reader, self.writer = reader, writer
        self.pending = bytearray()
        self.owed = 0
        self.ended = False


class Link:
    def __init__(self, port: int, longest: int = PIECE) -> None:
        """`longest` is the size of the largest frame that is accepted."""
        os.set_blocking(port, False)
        self.port, self._longest = port, longest
        self.channels: dict[int, _Channel] = {}
        self.messages: list[tuple[int, list[bytes]]] = []
        self.silent = False  # whether nothing more may be sent
        self._unread, self._unsent = bytearray(), bytearray()

    def attach(self, channel: int, reader: int | None, writer: int | None) -> None:
        """Send what `reader` gives, and write what arrives to `writer`. Both become ours."""
        self.channels[channel] = _Channel(reader, writer)
        if reader is None:
            self._send(_END, channel)

    def attach_socket(self, channel: int, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.attach(channel, descriptor, os.dup(descriptor))

    def refuse(self, channel: int) -> None:
        """End a channel that the other end has opened."""
        self._send(_END, channel)
        self._send(_REFUSED, channel)

    def say(self, channel: int, *words: bytes) -> None:
        self._send(MESSAGE, channel, b"\0".join(words))

    def flush(self) -> None:
        while self._unsent:
            select.select([], [self.port], [])
            self._write_port()

    def pump(self, also: list[int], seconds: float | None = None) -> list[int]:
        """Move what can be moved, once. Returns those of `also` that can be read.

        Frames that follow a message wait for the next call, since it may open their channel.
        """
        self._write_port()
        waiting = select.poll()
        for descriptor in also:
            waiting.register(descriptor, select.POLLIN)
        if self._whole_frame():
            seconds = 0
        else:
            waiting.register(self.port, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        for each in self.channels.values():
            if each.reader is not None and each.owed < _WINDOW and len(self._unsent) < _BACKLOG:
                waiting.register(each.reader, select.POLLIN)
            if each.writer is not None and each.pending:
                waiting.register(each.writer, select.POLLOUT)
        ready = dict(waiting.poll(None if seconds is None else seconds * 1000))
        for number, each in list(self.channels.items()):
            if each.reader in ready:
                self.read(number)
            if each.writer in ready:
                self.write(number)
        if ready.get(self.port, 0) & ~select.POLLOUT:
            self._read_port()
        while not self.messages and (size := self._whole_frame()):
            frame = bytes(self._unread[:size])
            del self._unread[:size]
            self._take(frame[0], int.from_bytes(frame[1:5]), frame[_HEAD:])
        return [descriptor for descriptor in also if descriptor in ready]

    def read(self, number: int) -> None:
        """Send one piece of what a channel's reader has."""
        channel = self.channels.get(number)
        if channel is None or channel.reader is None:
            return
        try:
            data = os.read(channel.reader, PIECE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        channel.owed += len(data)
        self._send(_DATA if data else _END, number, data)
        if not data:
            self._close_reader(number, channel)

    def write(self, number: int) -> None:
        """Pass on one piece of what has arrived for a channel."""
        channel = self.channels.get(number)
        if channel is None or channel.writer is None:
            return
        if channel.pending:
            try:
                count = os.write(channel.writer, channel.pending[:PIECE])
            except BlockingIOError:
                return
            except OSError:
                self._send(_REFUSED, number)
                count, channel.ended = len(channel.pending), True
            del channel.pending[:count]
            self._send(_TAKEN, number, count.to_bytes(4))
        if channel.ended and not channel.pending:
            _shut(channel.writer)
            channel.writer = None
            if channel.reader is None:
                del self.channels[number]

    def _close_reader(self, number: int, channel: _Channel) -> None:
        if channel.reader is not None:
            os.close(channel.reader)
            channel.reader = None
        if channel.writer is None:
            del self.channels[number]

    def _take(self, kind: int, number: int, data: bytes) -> None:
        channel = self.channels.get(number)
        if kind == MESSAGE:
            self.messages.append((number, data.split(b"\0")))
        elif channel is None:
            return  # it was closed while this was on its way
        elif kind == _TAKEN:
            channel.owed = max(0, channel.owed - int.from_bytes(data[:4]))
        elif kind == _REFUSED:
            self._close_reader(number, channel)
        elif kind == _END:
            channel.ended = True
            self.write(number)
        elif kind != _DATA or len(channel.pending) > 2 * _WINDOW:
            raise Broken("sent what was not asked for")
        elif channel.writer is not None:
            channel.pending += data

    def _whole_frame(self) -> int:
        """The size of the next frame if all of it has arrived, or else 0."""
        if len(self._unread) < _HEAD:
            return 0
        if (length := int.from_bytes(self._unread[5:_HEAD])) > self._longest:
            raise Broken("sent a frame that is too long")
        return _HEAD + length if len(self._unread) >= _HEAD + length else 0

    def _send(self, kind: int, channel: int, data: bytes = b"") -> None:
        if len(self._unsent) > _MOST_UNSENT:
            raise Broken("does not read what it is sent")
        if not self.silent:
            self._unsent += bytes([kind]) + channel.to_bytes(4) + len(data).to_bytes(4) + data

    def _read_port(self) -> None:
        try:
            data = os.read(self.port, 2 * PIECE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise Broken("has stopped")
        self._unread += data

    def _write_port(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self.port, self._unsent[:PIECE])]
        except BlockingIOError:
            return
        except OSError:
            raise Broken("has stopped") from None


def _shut(descriptor: int) -> None:
    """Close it. A socket's peer is told, although we may go on reading from a duplicate."""
    try:
        connection = _socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        return
    try:  # noqa: SIM105 - a guest has no contextlib
        connection.shutdown(_socket.SHUT_WR)
    except OSError:
        pass
    connection.close()
