"""Starts an HTTP proxy that passes only listed `HOST:PORT` pairs, and keeps the record of it.

What a harness or a server sends is parsed in another process, `proxy_server`, which can reach
neither our memory nor our files.
"""

import base64
import json
import re
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from heldout_node import bare_script
from heldout_node.proxy_server.server import HOST, Settings
from heldout_node.relay import framing
from heldout_node.runner import processes

_DESTINATION = re.compile(rf"(?:{HOST}):[1-9]\d{{0,4}}", re.A)
_REPORT_BYTES = 4096
_START_SECONDS, _STOP_SECONDS = 60, 10


class Proxy:
    """A running proxy. `variables` names it to a program, and `close` gives its record."""

    RECORD_BYTES = 32 * 1024
    HEAD_BYTES = framing.HEAD_BYTES
    CONNECTIONS = 64  # further ones wait in the listener's queue
    HEAD_SECONDS = 30.0
    IDLE_SECONDS = 300.0

    def __init__(
        self, listener: socket.socket, allowed: Sequence[str], *, upstream: str | None = None
    ) -> None:
        """Serve on `listener`, which becomes ours. `upstream` is the URL of a proxy to go by.

        Raises ValueError for a bad list or URL, and OSError if the proxy cannot be confined.
        """
        names = [name.lower() for name in allowed]
        for name in names:
            if not _DESTINATION.fullmatch(name) or int(name.rpartition(":")[2]) > 65535:
                raise ValueError(f"{name!r} is not HOST:PORT")
        self._record = _Record(names, self.RECORD_BYTES, self.CONNECTIONS)
        address, credentials = _parse_upstream(upstream)
        settings = Settings(
            names, address, credentials, self.CONNECTIONS, self.HEAD_SECONDS, self.IDLE_SECONDS
        )
        self._address = listener.getsockname()
        self._channel, theirs = socket.socketpair()
        self._reports = self._channel.makefile("rb")
        self._reader = threading.Thread(target=self._read, daemon=True)
        with listener, theirs:
            listener.settimeout(None)
            listener.listen(128)
            self.process = subprocess.Popen(
                bare_script.command(Path(__file__).with_name("proxy_server") / "start.py"),
                env={},
                cwd="/",
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # ours is the job's output, and an error may quote data
                start_new_session=True,
            )
            theirs.close()
            self._start(listener, settings)
        self._reader.start()
        processes.before_ending.append(self._stop)

    def variables(self) -> dict[str, str]:
        """Return the environment variables that send a program's requests to this proxy."""
        host, port = self._address[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        return lower | {name.upper(): value for name, value in lower.items()}

    def close(self) -> dict[str, Any]:
        """End every connection, and return the record. An unfinished request has failed.

        The record has the key `incomplete` if the proxy ended before it was asked to.
        """
        self._stop()
        return self._record.summary()

    def _start(self, listener: socket.socket, settings: Settings) -> None:
        cause = "it ended, or did not answer"
        self._channel.settimeout(_START_SECONDS)
        with suppress(OSError, ValueError):
            socket.send_fds(self._channel, [b"L"], [listener.fileno()])
            self._channel.sendall(json.dumps(settings._asdict()).encode() + b"\n")
            match json.loads(self._reports.readline(_REPORT_BYTES)):
                case ["ready"]:
                    self._channel.settimeout(None)
                    return
                case ["cannot-start", said]:
                    cause = said
        self._release()
        raise OSError(f"the proxy cannot start: {cause}")

    def _read(self) -> None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            while not self._record.whole:
                self._record.take(json.loads(self._reports.readline(_REPORT_BYTES)))
        self._channel.shutdown(socket.SHUT_RDWR)  # a proxy that is not heard must not go on

    def _stop(self) -> None:
        if self._stop not in processes.before_ending:
            return
        processes.before_ending.remove(self._stop)
        self._channel.shutdown(socket.SHUT_WR)
        self._reader.join(_STOP_SECONDS)
        self._channel.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._release()

    def _release(self) -> None:
        self.process.terminate()
        self.process.wait()
        self._reports.close()
        self._channel.close()


class _Record:
    """Adds up the proxy's reports, within `size` bytes of JSON."""

    def __init__(self, allowed: list[str], size: int, connections: int) -> None:
        self.whole = False
        self._reached = dict.fromkeys(allowed, 0)
        self._room = size - 256 - sum(len(name) + 24 for name in self._reached)
        if self._room < 0:
            raise ValueError("the allow-list is too long to record")
        self._connections = connections
        self._open: dict[int, dict[str, Any]] = {}
        self._entries: Counter[str] = Counter()
        self._totals = dict.fromkeys(("passed", "refused", "failed"), 0)

    def take(self, report: Any) -> None:
        match report:
            case ["request", int(number), {"verdict": "passed" | "refused" | "failed"} as entry]:
                if number not in self._open and len(self._open) == self._connections:
                    raise ValueError("too many open requests")
                self._open[number] = entry
            case ["connected", str(destination)]:
                self._reached[destination] += 1
            case ["finished", int(number)]:
                self._finish(number)
            case ["end"]:
                self.whole = True
            case _:
                raise ValueError("not a report")

    def _finish(self, number: int) -> None:
        entry = self._open.pop(number)
        self._totals[entry["verdict"]] += 1
        text = json.dumps(entry, separators=(",", ":"))
        cost = 0 if text in self._entries else len(text) + 32  # with its count
        if cost <= self._room:
            self._room -= cost
            self._entries[text] += 1

    def summary(self) -> dict[str, Any]:
        for number in list(self._open):
            self._finish(number)
        record = {
            "version": 1,
            "allowed": dict(self._reached),
            "totals": dict(self._totals),
            "requests": [json.loads(entry) | {"count": n} for entry, n in self._entries.items()],
            "dropped": sum(self._totals.values()) - self._entries.total(),
        }
        return record if self.whole else record | {"incomplete": "the proxy ended early"}


def _parse_upstream(url: str | None) -> tuple[tuple[str, int] | None, str]:
    if not url:
        return None, ""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError("the upstream proxy is not http://HOST:PORT")
    secret = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
    credentials = f"Proxy-Authorization: Basic {secret.decode()}\r\n" if parts.username else ""
    return (parts.hostname, parts.port or 80), credentials
