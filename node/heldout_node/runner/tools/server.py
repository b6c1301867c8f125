"""Serves the harness's sandbox socket: a fresh, observed sandbox for each connection."""

import select
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from heldout.encoding import read_json
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.base import Level
from heldout.formats.observed import Observed, Process
from heldout.formats.plan import SANDBOX, Plan
from heldout.verdict import conditions
from heldout_node.runner import launcher
from heldout_node.runner.memory import Memory
from heldout_node.runner.network import Network
from heldout_node.runner.sandbox import Runtime
from heldout_node.runner.tools import messages
from heldout_node.runner.tools.fresh import LOOK_SECONDS, FreshSandbox

_SETTLE_SECONDS = 2.0


class Sandboxes:
    """One thread for each slot accepts connections, so further ones wait for a free slot."""

    def __init__(
        self, plan: Plan, memory: Memory, runtime: Runtime, listener: socket.socket, first: Network
    ) -> None:
        """Starts the sandbox that the key request will show, in the network namespace `first`."""
        assert plan.sandbox
        self._plan, self._memory, self._runtime, self._listener = plan, memory, runtime, listener
        self._limits = plan.sandbox.limits
        self._first = FreshSandbox(plan, memory, runtime, 0, first)
        self.first = self._first.container
        self.fault: ReasonError | None = None
        self._closing = False
        self._threads: list[threading.Thread] = []
        self._connections: set[socket.socket] = set()

    def observe_first(self) -> list[Process]:
        return self._observe(self._first)

    def open(self, observed: Observed, level: Level) -> None:
        """Begin to serve. Each sandbox must pass the rules that the broker applied to the first."""

        def check(sandbox: FreshSandbox) -> None:
            conditions.check_network(network := sandbox.network.view())
            own = {
                "networks": observed.networks | {SANDBOX: network},
                "processes": observed.processes | {SANDBOX: self._observe(sandbox)},
            }
            conditions.check_containers(
                self._plan, observed.model_copy(update=own), level, [SANDBOX]
            )

        for slot in range(self._limits.at_once):
            self._threads.append(
                threading.Thread(target=self._work, args=(slot, check), daemon=True)
            )
            self._threads[-1].start()

    def close(self) -> None:
        """Return once every sandbox that was handed out is removed."""
        self._closing = True
        for link in (self._listener, *list(self._connections)):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _observe(self, sandbox: FreshSandbox) -> list[Process]:
        """The shell holds a spare descriptor while it says that it is in place, so look again."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            seen = self._runtime.observe({SANDBOX: sandbox.container}, sandbox.devices)[SANDBOX]
            if not any(view.host_descriptors for view in seen) or time.monotonic() > deadline:
                return seen
            time.sleep(0.005)

    def _work(self, slot: int, check: Callable[[FreshSandbox], None]) -> None:
        sandbox = self._first if slot == 0 else None
        try:
            while link := self._accept():
                with link:
                    sandbox = sandbox or self._start(slot)
                    try:
                        if sandbox is not self._first:
                            self._wait_in_place(sandbox)
                        sandbox.note_helpers()
                        check(sandbox)
                        with suppress(ConnectionError):
                            self._converse(link, sandbox)
                    except Exception as error:
                        self._fail(error)  # before the harness sees its connection close
                    self._connections.discard(link)
                sandbox.remove()
                sandbox = None
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, ReasonError):
            error = ReasonError("sandbox-failed", traceback.format_exc()[-1000:])
        self.fault = self.fault or error

    def _accept(self) -> socket.socket | None:
        try:
            link = self._listener.accept()[0]
        except OSError:
            if self._closing:
                return None
            raise
        self._connections.add(link)
        if self._closing or self.fault:
            link.close()
            return None
        return link

    def _start(self, slot: int) -> FreshSandbox:
        return FreshSandbox(self._plan, self._memory, self._runtime, slot, Network(isolated=True))

    @staticmethod
    def _wait_in_place(sandbox: FreshSandbox) -> None:
        if not _readable(sandbox.container.control, launcher.OWN_SECONDS):
            raise ReasonError("sandbox-failed", f"it took over {launcher.OWN_SECONDS} seconds")
        if not sandbox.container.message():
            raise launcher.broken(sandbox.container, "sandbox-failed")

    def _converse(self, link: socket.socket, sandbox: FreshSandbox) -> None:
        link.sendall(messages.line({"ready": True, **self._limits.model_dump()}))
        while request := self._request(link, sandbox):
            try:
                command = messages.Command.parse(read_json(request))
            except EvidenceError as error:
                link.sendall(messages.line({"error": str(error)}))
                continue
            link.sendall(sandbox.run(command, lambda: self._closing or _hung_up(link)).encode())

    def _request(self, link: socket.socket, sandbox: FreshSandbox) -> bytes | None:
        """The harness's next line, or None at its end. It sends one at a time."""
        line, most = bytearray(), 2 * self._limits.output_bytes + (1 << 16)
        while not line.endswith(b"\n"):
            if not _readable(link, LOOK_SECONDS):
                sandbox.check_memory()  # what a command left running may grow meanwhile
            elif not (data := link.recv(1 << 20)):
                return None
            elif len(line) + len(data) > most:
                link.sendall(messages.line({"error": f"a request may have {most} bytes at most"}))
                return None
            else:
                line += data
        return bytes(line)


def _readable(link: socket.socket, seconds: float, event: int = select.POLLIN) -> bool:
    waiting = select.poll()
    waiting.register(link, event)
    return bool(waiting.poll(seconds * 1000))


def _hung_up(link: socket.socket) -> bool:
    return _readable(link, 0, select.POLLHUP)
