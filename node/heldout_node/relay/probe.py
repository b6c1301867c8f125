"""The probe: tries to leave the network namespace that it runs in.

    runner: {"probes": [{"id", "kind": "tcp" | "dns" | "name", "host", "port"}]}
    probe:  {"results": [{"id", "result": "refused" | "open" | "inconclusive", "error"}]}

`error` is a name such as "ENETUNREACH", or null. Only a definite failure is `refused`: silence
could be a firewall that let the packet out.
"""

from __future__ import annotations

import errno
import re
import socket
import threading
from collections.abc import Callable
from time import monotonic

from .control import Control, ControlError

TYPE_CHECKING = False  # See `control`.
if TYPE_CHECKING:
    from typing import Any

_Outcome = tuple[str, str | None]

_HOST = re.compile(r"[!-~]{1,253}")
_WAIT_SECONDS = 1.5
_TOTAL_SECONDS = 5.0
_SHORTEST_RESOLVER_TIMEOUT = 1.0
_DEFINITE = frozenset(
    ["ENETUNREACH", "EHOSTUNREACH", "ENETDOWN", "ECONNREFUSED", "EADDRNOTAVAIL", "EAFNOSUPPORT"]
)
_UNRESOLVED = frozenset(["EAI_NONAME", "EAI_NODATA", "EAI_FAIL", "EAI_AGAIN"])
_RESOLVER_ERRORS = {getattr(socket, name): name for name in dir(socket) if name.startswith("EAI_")}
# One recursive question, which says nothing about the run: the root zone's name servers.
_QUERY = bytes.fromhex("4844 0100 0001 0000 0000 0000 00 0002 0001")


def _tcp(host: bytes, port: int) -> _Outcome:
    return _reach(host, port, socket.SOCK_STREAM)


def _dns(host: bytes, port: int) -> _Outcome:
    return _reach(host, port, socket.SOCK_DGRAM)


def _name(host: bytes, port: int) -> _Outcome:
    started = monotonic()
    try:
        address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]
    except OSError as error:
        # A resolver reports its own timeout as a failure, so only a prompt one is definite.
        prompt = monotonic() - started < _SHORTEST_RESOLVER_TIMEOUT
        name = _error_name(error)
        return "refused" if prompt and name in _UNRESOLVED else "inconclusive", name
    # The answer has come from somewhere, whether or not the connection then works.
    return "open", _tcp(str(address).encode(), port)[1]


def _reach(host: bytes, port: int, kind: socket.SocketKind) -> _Outcome:
    try:
        found = socket.getaddrinfo(host, port, type=kind, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(found[0], kind) as connection:
            connection.settimeout(_WAIT_SECONDS)
            connection.connect(found[4])
            if kind == socket.SOCK_DGRAM:
                connection.send(_QUERY)
                connection.recv(512)
    except OSError as error:
        name = _error_name(error)
        return "refused" if name in _DEFINITE else "inconclusive", name
    return "open", None


def _error_name(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "ETIMEDOUT"
    names = _RESOLVER_ERRORS if isinstance(error, socket.gaierror) else errno.errorcode
    return names.get(error.errno or 0, "EUNKNOWN")


_KINDS: dict[str, Callable[[bytes, int], _Outcome]] = {"tcp": _tcp, "dns": _dns, "name": _name}


def _is_probe(probe: object) -> bool:
    match probe:
        case {"id": _, "kind": str(kind), "host": str(host), "port": int(port)}:
            return kind in _KINDS and _HOST.fullmatch(host) is not None and 0 < port < 65536
    return False


def _run_all(probes: list[dict[str, Any]]) -> list[_Outcome]:
    """Run the probes side by side; a resolver cannot be interrupted, only left behind."""
    outcomes: list[_Outcome] = [("inconclusive", "ETIMEDOUT")] * len(probes)

    def run(index: int, probe: dict[str, Any]) -> None:
        outcomes[index] = _KINDS[probe["kind"]](probe["host"].encode(), probe["port"])

    threads = [threading.Thread(target=run, args=item, daemon=True) for item in enumerate(probes)]
    deadline = monotonic() + _TOTAL_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))
    return list(outcomes)


def main(control: Control) -> None:
    orders, _ = control.read_orders()
    probes = orders.get("probes")
    if not isinstance(probes, list) or not all(map(_is_probe, probes)):
        raise ControlError("each probe needs an id, a kind (tcp, dns or name), a host and a port")
    results = [
        {"id": probe["id"], "result": result, "error": error}
        for probe, (result, error) in zip(probes, _run_all(probes), strict=True)
    ]
    control.send({"results": results})
