"""The host's end of a guest: boots or forks it, runs commands in it, and carries its calls."""

import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from .link import LOG, PIECE, Broken, Link
from .qemu import STATE, Machine, Qemu

_MOST_CHANNELS = 400  # each takes two descriptors


class Guest:
    """Each method raises `Broken` once the guest has stopped, or has broken the link's rules."""

    def __init__(self, qemu: Qemu, log: int) -> None:
        self.qemu, self._log = qemu, log
        self._link = Link(qemu.port.fileno())
        self._link.attach(LOG, None, os.dup(log))
        self._numbers = itertools.count(1)
        self._statuses: dict[int, int | None] = {}  # of the requests that await an answer
        self._listener: socket.socket | None = None
        self._proxy_port: int | None = None

    @classmethod
    def boot(cls, machine: Machine, log: int = 1, *, for_snapshot: bool = False) -> "Guest":
        # Cleared pages take no room in a snapshot.
        more = machine.boot_arguments(clear_freed=for_snapshot)
        guest = cls(Qemu(machine, more, fork=False), log)
        guest.wait(guest.start("true"))  # or the time that we send would be as old as the boot
        guest.refresh()
        (machine.folder / "initrd").unlink()
        return guest

    @classmethod
    def restore(cls, machine: Machine, log: int = 1) -> "Guest":
        """Start a copy of the snapshot in the machine's folder, exactly as it was frozen."""
        qemu = Qemu(machine, ["-incoming", "defer"], fork=True)
        try:
            qemu.migrate(machine.folder / STATE, incoming=True)
        except Broken:
            qemu.close()
            raise
        return cls(qemu, log)

    def refresh(self) -> None:
        """Set the clock, reseed the kernel's random numbers, and drop the page cache."""
        self.wait(self._request("refresh", str(time.time_ns()), secrets.token_hex(64)))

    def start(self, *command: str) -> int:
        """Start one of BusyBox's programs. Its working folder is the image's root."""
        return self._request("run", "", *command)

    def wait(self, request: int) -> int:
        """Return a request's exit status."""
        while (status := self._statuses[request]) is None:
            self._pump()
        del self._statuses[request]
        while (log := self._link.channels.get(LOG)) and log.pending:
            self._link.write(LOG)
        return status

    def stream(self, command: list[str], work: Callable[[IO[bytes]], None], *, into: bool) -> int:
        """Run a command while `work` writes its input or, without `into`, reads its output."""
        request = self._request("run", "in" if into else "out", *command)
        reader, writer = os.pipe()
        os.set_blocking(reader if into else writer, False)
        self._link.attach(request, *((reader, None) if into else (None, writer)))

        def on_our_end() -> None:
            with (
                suppress(BrokenPipeError),  # the command's status says so
                open(writer, "wb") if into else open(reader, "rb") as file,
            ):
                work(file)

        with ThreadPoolExecutor(max_workers=1) as thread:
            working = thread.submit(on_our_end)
            try:
                status = self.wait(request)
                while request in self._link.channels:
                    self._pump()
            finally:
                if left := self._link.channels.pop(request, None):
                    os.close(reader if left.writer is None else writer)
            working.result()
        return status

    def serve(self, port: int, program: int) -> None:
        """Listen on `port` once the guest does, unless its `program` ends first."""
        pause = 0.01
        while self._statuses[program] is None:
            if self.wait(self._request("probe", str(port))) == 0:
                self._listener = socket.create_server(("127.0.0.1", port), backlog=4096)
                return
            until, pause = time.monotonic() + pause, min(0.25, pause * 2)
            while (left := until - time.monotonic()) > 0:
                self._pump(left)

    def lend_proxy(self, port: int) -> None:
        """Lead calls to this port of the guest's loopback to the same port of ours."""
        self._proxy_port = port
        self.wait(self._request("listen", str(port)))

    def idle_until(self, descriptor: int) -> None:
        while descriptor not in self._pump(also=descriptor):
            pass

    def freeze(self, machine: Machine) -> None:
        """Stop the guest for good, with a snapshot of it in the machine's folder."""
        request = self._request("freeze")
        self._link.silent = True  # or the snapshot could hold half a frame
        self.wait(request)
        self.qemu.migrate(machine.folder / STATE, incoming=False)
        self.qemu.close()

    def _request(self, *words: str) -> int:
        number = next(self._numbers)
        self._statuses[number] = None
        self._link.say(number, *map(os.fsencode, words))
        return number

    def _pump(self, seconds: float | None = None, also: int | None = None) -> list[int]:
        console = self.qemu.console.fileno()
        listener = self._listener if len(self._link.channels) < _MOST_CHANNELS else None
        watched = [console, *([listener.fileno()] if listener else [])]
        try:
            ready = self._link.pump(watched if also is None else [*watched, also], seconds)
        except Broken:
            self.qemu.process.kill()
            while self._copy_console():  # which says why
                pass
            raise
        if console in ready:
            self._copy_console()
        if listener and listener.fileno() in ready:
            number = next(self._numbers)
            self._link.say(number, b"connect", b"%d" % listener.getsockname()[1])
            self._attach(number, listener.accept()[0])
        while self._link.messages:
            self._hear(*self._link.messages.pop())
        return ready

    def _copy_console(self) -> bool:
        with suppress(ConnectionError):
            return bool(os.write(self._log, self.qemu.console.recv(PIECE)))
        return False

    def _hear(self, number: int, words: list[bytes]) -> None:
        if words == [b"called"] and self._proxy_port and number not in self._link.channels:
            with suppress(OSError):
                if len(self._link.channels) < _MOST_CHANNELS:
                    address = "127.0.0.1", self._proxy_port
                    return self._attach(number, socket.create_connection(address, timeout=10))
            self._link.refuse(number)
        elif number in self._statuses and words[0].isdigit() and len(words[0]) <= 3:
            self._statuses[number] = min(255, int(words[0]))
        else:
            raise Broken("sent what was not asked for")
        return None

    def _attach(self, number: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link.attach_socket(number, connection.detach())
