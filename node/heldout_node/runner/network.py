"""Loopback-only network namespaces, and the kernel's view of them."""

import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from heldout.errors import ReasonError
from heldout.formats import observed
from heldout.formats.base import printable
from heldout_node import linux, netlink

T = TypeVar("T")

_UP = 1


class Network:
    """A network namespace, held by a thread. Sockets and processes made there stay in it."""

    def __init__(self, *, isolated: bool) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        if isolated:
            self.call(_isolate)

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` inside the namespace, and return its result."""
        return self._thread.submit(function).result()

    def close(self) -> None:
        """Let go of the namespace. The kernel removes it once nothing else is in it."""
        self._thread.shutdown()

    def view(self) -> observed.Network:
        """Ask the kernel for the interfaces, and which have an address or a route in any table."""
        return self.call(_view)


def loopback_listener() -> socket.socket:
    """Listen on a free port, in the calling thread's namespace."""
    return socket.create_server(("127.0.0.1", 0), backlog=4096)


def _isolate() -> None:
    try:
        linux.unshare(linux.NEWNET)
    except OSError as error:
        detail = f"none can be made ({error.strerror}): check user.max_net_namespaces"
        raise ReasonError("network-not-isolated", detail) from None
    netlink.bring_up_loopback()


def _view() -> observed.Network:
    with netlink.connect() as kernel:
        links = list(kernel.link("dump"))
        addressed = {address["index"] for address in kernel.addr("dump")}
        routed = {index for route in kernel.route("dump") for index in _ways_out(route)}
    interfaces = [
        observed.Interface(
            name=printable(os.fsdecode(link.get("ifname"))),
            up=bool(link["flags"] & _UP),
            has_address=link["index"] in addressed,
            has_route=link["index"] in routed,
        )
        for link in links
    ]
    namespace = os.stat("/proc/thread-self/ns/net").st_ino
    return observed.Network(namespace=namespace, interfaces=interfaces)


def _ways_out(route: Any) -> list[int | None]:
    return [route.get("oif"), *(hop["oif"] for hop in route.get("multipath") or ())]
