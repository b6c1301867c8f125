"""One started container: its process, its control socket and its log."""

import os
import select
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from heldout_node import linux, logs
from heldout_node.runner.network import Network
from heldout_node.runner.sandbox import Sandbox

# A shell stays as PID 1, to reap orphans. When it ends, the kernel ends the whole container.
_RUN = 'echo >&0; "$@"; exit $?'
_HOLD = (
    # A missing working folder must show before the key is spent, unless it comes with the data.
    'case "$HELDOUT_WORKDIR" in ""|/data/*) ;; *) cd "$HELDOUT_WORKDIR" || exit 1;; esac; '
    "echo >&0; read -r go || exit 1; exec </dev/null; "
    '[ -z "$HELDOUT_WORKDIR" ] || cd "$HELDOUT_WORKDIR" || exit 1; "$@"; exit $?'
)
_CUT = b"\n[... cut to the plan's limits.log_bytes ...]\n"


class Log:
    """Keeps the start and the end of a pipe's output, within a fixed size."""

    def __init__(self, pipe: int, limit: int) -> None:
        self._kept = bytearray()
        self._limit = limit
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def _read(self, pipe: int) -> None:
        while data := os.read(pipe, 1 << 16):
            with self._lock:
                self._kept += data
                logs.cut_middle(self._kept, self._limit, _CUT)
        os.close(pipe)

    def so_far(self) -> bytes:
        with self._lock:
            return bytes(self._kept)

    def take(self) -> bytes:
        """What has been written so far, which is then no longer kept."""
        with self._lock:
            taken, self._kept = bytes(self._kept), bytearray()
        return taken

    def whole(self) -> bytes:
        self._reader.join(timeout=5)
        return self.so_far()

    def end(self) -> bytes:
        """The whole lines that were written last, with nothing cut from between them."""
        _, cut, rest = self.whole().rpartition(_CUT)
        return rest.partition(b"\n")[2] if cut else rest


def init_command(*, held: bool) -> list[str]:
    """A container's PID 1, to be followed by its program."""
    return ["/bin/sh", "-c", _HOLD if held else _RUN, "init"]


class Container:
    """PID 1 says that it is in place. With `held`, it waits for `release` to start the program.

    Otherwise the program starts at once, with the control socket as its standard input.
    """

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        sandbox: Sandbox,
        network: Network,
        log_bytes: int,
        *,
        held: bool,
    ) -> None:
        kind = socket.SOCK_STREAM if held else socket.SOCK_SEQPACKET
        self.control, theirs = network.call(lambda: socket.socketpair(socket.AF_UNIX, kind))
        reader, writer = os.pipe()
        os.fchown(writer, sandbox.user.uid, sandbox.user.gid)  # servers reopen /dev/stdout

        def start() -> subprocess.Popen[bytes]:
            linux.personality(linux.ADDR_NO_RANDOMIZE if sandbox.fixed_addresses else 0)
            return subprocess.Popen(
                command,
                env=env,
                cwd="/",
                stdin=theirs.fileno(),
                stdout=writer,
                stderr=writer,
                start_new_session=True,
            )

        with theirs, open(writer, "wb"):
            self.process = network.call(start)
        self.log = Log(reader, log_bytes)
        # Short of memory, the kernel should end a container and spare the runner.
        with suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("1000")

    def message(self) -> bytes | None:
        """What has arrived on the control socket: None if nothing yet, empty once it is closed."""
        if not select.select([self.control], [], [], 0)[0]:
            return None
        try:
            return self.control.recv(1 << 16)
        except ConnectionError:
            return b""

    def release(self) -> None:
        with (
            suppress(ConnectionError),
            self.control,
        ):  # a container that died is noticed by its exit
            self.control.sendall(b"\n")

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None
