"""Starts the model of the relay's benchmark, and each of the ways to it."""

import hashlib
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import relay_ends

import heldout_node.relay
from heldout_images import tools

# One worker, kept-alive connections on both sides, no log, and no body goes to disk.
_NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{
    access_log off; keepalive_requests 1000000000; client_body_buffer_size 64k;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream model {{ server 127.0.0.1:{port}; keepalive 32; keepalive_requests 1000000000; }}
    server {{
        listen unix:{folder}/socket;
        location / {{
            proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_buffer_size 16k; proxy_buffers 8 16k;
        }}
    }}
}}
"""


class Way(NamedTuple):
    address: relay_ends.Address
    pid: int

    def megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def _running(command: Sequence[str | Path], stdin: socket.socket | None = None) -> Iterator[int]:
    with subprocess.Popen(command, stdin=stdin.fileno() if stdin else None) as process:
        try:
            yield process.pid
        finally:
            process.kill()


@contextmanager
def model(kind: str) -> Iterator[int]:
    """The port of a lean, slow or stock model."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        _running([sys.executable, relay_ends.__file__, kind], listener),
    ):
        yield listener.getsockname()[1]


@contextmanager
def relay(port: int, calls: int, request: str, reply: str) -> Iterator[Way]:
    """The relay as the runner starts it. It must log so many calls, each with these digests."""
    orders = {"port": port, "routes": relay_ends.ROUTES, "ready": None, "calls": calls}
    orders |= {"body_bytes": 2**50, "call_seconds": 600}
    control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with (
        control,
        tempfile.TemporaryDirectory() as folder,
        open(f"{folder}/log", "w+") as log,
        socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as listener,
        _running([Path(heldout_node.relay.__file__).with_name("run"), "relay"], theirs) as pid,
    ):
        theirs.close()
        socket.send_fds(control, [json.dumps(orders).encode()], [log.fileno(), listener.fileno()])
        control.recv(4096)  # ready
        yield Way(listener.getsockname(), pid)
        control.send(b"stop")
        control.recv(4096)  # the counts, once the log is whole
        log.seek(0)
        check_log(log, calls, request, reply)


def check_log(lines: Iterable[str], calls: int, request: str, reply: str) -> None:
    good = sum((call[1], *call[4:6]) == ("200", request, reply) for call in map(str.split, lines))
    if good != calls:
        sys.exit(f"the relay logged {good} of {calls} calls with the right digests")


def digest(block: bytes, times: int = 1) -> str:
    hasher = hashlib.sha256()
    for _ in range(times):
        hasher.update(block)
    return hasher.hexdigest()


@contextmanager
def nginx(port: int) -> Iterator[Way]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf").write_text(_NGINX.format(folder=folder, port=port))
        command = [tools.program("nginx", "nginx"), "-e", "stderr", "-c", f"{folder}/conf"]
        with _running(command) as pid:
            yield Way(relay_ends.once_listening(f"{folder}/socket"), pid)


@contextmanager
def socat(port: int) -> Iterator[Way]:
    with tempfile.TemporaryDirectory() as folder:
        ends = f"UNIX-LISTEN:{folder}/socket,fork", f"TCP:127.0.0.1:{port},nodelay"
        with _running([tools.program("socat", "socat"), "-b65536", *ends]) as pid:
            yield Way(relay_ends.once_listening(f"{folder}/socket"), pid)
