"""Carries a tunnel's bytes."""

import select
import socket
from contextlib import suppress

PIECE = 1 << 16


def splice(waiting: dict[socket.socket, bytes], idle: float) -> None:
    """Carry bytes both ways until both ends have ended. `waiting` is what each has yet to get."""
    other = dict(zip(waiting, reversed(waiting), strict=True))
    talking = set(waiting)
    for end in waiting:
        end.setblocking(False)
    while talking:
        poll = select.poll()
        for end in waiting:
            listen = end in talking and not waiting[other[end]]
            if events := select.POLLIN * listen | select.POLLOUT * bool(waiting[end]):
                poll.register(end, events)
        if not poll.poll(idle * 1000):
            return
        for end in waiting:
            with suppress(BlockingIOError):
                if waiting[end]:
                    waiting[end] = waiting[end][end.send(waiting[end]) :]
            with suppress(BlockingIOError):
                if end in talking and not waiting[other[end]]:
                    waiting[other[end]] = end.recv(PIECE)
                    if not waiting[other[end]]:
                        talking.remove(end)
                        other[end].shutdown(socket.SHUT_WR)
