"""Loopback-only network namespaces, and the kernel's view of them."""

import fcntl
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from heldout.errors import ReasonError
from heldout.formats import observed
from heldout.formats.base import printable
from heldout_node import linux

T = TypeVar("T")

_GET_FLAGS, _SET_FLAGS, _GET_ADDRESS, _UP = 0x8913, 0x8914, 0x8915, 1


class Network:
    """A namespace, held by one thread of ours. Sockets and processes made there stay in it."""

    def __init__(self, *, isolated: bool) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        if isolated:
            self.call(_isolate)

    def call(self, function: Callable[[], T]) -> T:
        return self._thread.submit(function).result()

    def view(self) -> observed.Network:
        return self.call(_view)


def _isolate() -> None:
    try:
        linux.unshare(linux.NEWNET)
    except OSError as error:
        detail = f"none can be made ({error.strerror}): check user.max_net_namespaces"
        raise ReasonError("network-not-isolated", detail) from None
    _ask(_SET_FLAGS, "lo", _UP)


def _ask(request: int, name: str, flags: int = 0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        reply = fcntl.ioctl(handle, request, struct.pack("16sH22x", os.fsencode(name), flags))
    return int(struct.unpack_from("H", reply, 16)[0])


def _view() -> observed.Network:
    routed = _column("route", 0) | _column("ipv6_route", -1)
    interfaces = [
        observed.Interface(
            name=printable(name),
            up=bool(_ask(_GET_FLAGS, name) & _UP),
            has_address=name in _column("if_inet6", -1) or _has_ipv4(name),
            has_route=name in routed,
        )
        for _, name in socket.if_nameindex()
    ]
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    return observed.Network(namespace=namespace, interfaces=interfaces)


def _has_ipv4(name: str) -> bool:
    try:
        _ask(_GET_ADDRESS, name)
    except OSError:
        return False
    return True


def _column(table: str, index: int) -> set[str]:
    path = Path("/proc/thread-self/net", table)  # absent where IPv6 is off
    return (
        {line.split()[index] for line in path.read_text().splitlines()} if path.exists() else set()
    )
