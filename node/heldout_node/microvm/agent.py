"""The guest's process 1. It does what the host asks over the serial port.

Its root is the initramfs, and its working folder is the root of the image. So it goes on working
whatever a set-up does to the image. It imports only what is built into Python.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import select
import sys
import time

from .link import LOG, Link

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207  # RNDADDENTROPY and RNDRESEEDCRNG
_FIRST_OWN_CHANNEL = 1 << 31


class _Agent:
    def __init__(self, port: int) -> None:
        self._link = Link(port, longest=1 << 24)
        reader, self._log = os.pipe()
        os.fchmod(self._log, 0o666)  # servers reopen /dev/stdout
        os.set_blocking(reader, False)
        self._link.attach(LOG, reader, None)
        self._woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        self._random = os.open("/dev/urandom", os.O_WRONLY)
        self._caches = os.open("/proc/sys/vm/drop_caches", os.O_WRONLY)
        self._children: dict[int, int] = {}  # each one's channel, by its pid
        self._listeners: dict[int, _socket.socket] = {}
        self._next_channel = _FIRST_OWN_CHANNEL

    def serve(self) -> None:
        while True:
            for ready in self._link.pump([self._woken, *self._listeners]):
                if ready == self._woken:
                    self._reap()
                else:
                    self._accept(self._listeners[ready])
            while self._link.messages:
                channel, (verb, *words) = self._link.messages.pop()
                getattr(self, verb.decode())(channel, *words)

    def refresh(self, channel: int, nanoseconds: bytes, seed: bytes) -> None:
        """Leave behind what every fork of one snapshot would otherwise share."""
        time.clock_settime_ns(time.CLOCK_REALTIME, int(nanoseconds))
        sizes = (size.to_bytes(4, sys.byteorder) for size in (4 * len(seed), len(seed)))
        fcntl.ioctl(self._random, _ADD_ENTROPY, b"".join(sizes) + seed)
        fcntl.ioctl(self._random, _RESEED)
        os.pwrite(self._caches, b"1", 0)
        self._link.say(channel, b"0")

    def run(self, channel: int, stream: bytes, *command: bytes) -> None:
        """`stream` says whether the channel is the command's input, its output, or neither."""
        given = {0: os.open("/dev/null", os.O_RDONLY), 1: self._log, 2: self._log}
        if stream:
            reader, writer = os.pipe()
            if stream == b"in":
                os.close(given[0])
                given[0] = reader
                self._link.attach(channel, None, writer)
            else:
                given[1] = writer
                self._link.attach(channel, reader, None)
            os.set_blocking(writer if stream == b"in" else reader, False)
        pid = os.posix_spawn(
            "/bin/busybox",
            command,
            {"PATH": "/bin"},
            file_actions=[(os.POSIX_SPAWN_DUP2, ours, its) for its, ours in given.items()],
            setsid=True,
            setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
        )
        self._children[pid] = channel
        for descriptor in set(given.values()) - {self._log}:
            os.close(descriptor)

    def connect(self, channel: int, port: bytes) -> None:
        if connection := _connected(int(port)):
            self._link.attach_socket(channel, connection.detach())
        else:
            self._link.refuse(channel)

    def probe(self, channel: int, port: bytes) -> None:
        if connection := _connected(int(port)):
            connection.close()
        self._link.say(channel, b"0" if connection else b"1")

    def listen(self, channel: int, port: bytes) -> None:
        listener = _socket.socket()
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.bind((b"127.0.0.1", int(port)))
        listener.listen(128)
        self._listeners[listener.fileno()] = listener
        self._link.say(channel, b"0")

    def freeze(self, channel: int) -> None:
        """Get ready for a snapshot, and then send nothing until a host speaks again."""
        while self._listeners:
            self._listeners.popitem()[1].close()
        log = self._link.channels.pop(LOG)
        for other in self._link.channels.values():
            for descriptor in (other.reader, other.writer):
                if descriptor is not None:
                    os.close(descriptor)
        self._link.channels, log.owed = {LOG: log}, 0
        os.sync()
        os.pwrite(self._caches, b"3", 0)
        self._link.say(channel, b"0")
        self._link.flush()
        select.select([self._link.port], [], [])

    def _accept(self, listener: _socket.socket) -> None:
        self._next_channel += 1
        self._link.say(self._next_channel, b"called")
        self._link.attach_socket(self._next_channel, listener._accept()[0])  # type: ignore[attr-defined]

    def _reap(self) -> None:
        os.read(self._woken, 4096)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if channel := self._children.pop(ended[0], None):
                    self._link.read(LOG)  # its last words go first
                    status = os.waitstatus_to_exitcode(ended[1])
                    self._link.say(channel, b"%d" % (status if status >= 0 else 128 - status))
        except ChildProcessError:
            return


def _connected(port: int) -> _socket.socket | None:
    connection = _socket.socket()
    connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    connection.settimeout(10)
    if connection.connect_ex((b"127.0.0.1", port)):
        connection.close()
        return None
    return connection


def main(port: str) -> None:
    descriptor = os.open(port, os.O_RDWR)
    select.select([], [descriptor], [])  # until the host has its end open, a read gives nothing
    _Agent(descriptor).serve()
