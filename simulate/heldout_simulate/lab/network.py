"""The lab's network: a bridge on the login node, a cable to each node, and the probes' targets."""

import contextlib
import os
import select
import socket
from typing import NoReturn

from heldout_node import netlink
from heldout_simulate.lab import layout, processes

_BRIDGE = "lab0"


def start_bridge() -> None:
    """Bring up the login node's side."""
    with netlink.connect() as kernel:
        # A bridge otherwise changes its address as ports join, which stalls connections.
        kernel.link("add", ifname=_BRIDGE, kind="bridge", address="02:00:00:00:00:01")
    bring_up(_BRIDGE, layout.LOGIN_ADDRESS)


def plug_in(node: str, pid: int) -> None:
    """Join the bridge to a new `eth0` in the network namespace of this process."""
    with netlink.connect() as kernel:
        kernel.link("add", ifname=node, kind="veth", peer={"ifname": "eth0", "net_ns_pid": pid})
    _join_bridge(node)


def add_tap(node: str) -> None:
    """Join the bridge to a new tap device, which a virtual machine takes as its cable."""
    processes.system("ip", "tuntap", "add", "dev", node, "mode", "tap")
    _join_bridge(node)


def _join_bridge(interface: str) -> None:
    with netlink.connect() as kernel:
        bridge, port = socket.if_nametoindex(_BRIDGE), socket.if_nametoindex(interface)
        kernel.link("set", index=port, master=bridge, state="up")


def bring_up(interface: str, address: str) -> None:
    """Bring up loopback and one interface."""
    netlink.bring_up_loopback()
    with netlink.connect() as kernel:
        index = socket.if_nametoindex(interface)
        kernel.addr("add", index=index, address=address, prefixlen=24)
        kernel.link("set", index=index, state="up")


def start_listeners() -> None:
    """Answer at the probes' targets, so that a probe which got out would be seen to."""
    with (
        socket.create_server((layout.LOGIN_ADDRESS, layout.PROBE_TCP_PORT)) as stream,
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
    ):
        datagrams.bind((layout.LOGIN_ADDRESS, layout.PROBE_UDP_PORT))
        if os.fork() == 0:
            processes.live(lambda: _answer(stream, datagrams))


def _answer(stream: socket.socket, datagrams: socket.socket) -> NoReturn:
    os.setsid()
    while True:
        ready, _, _ = select.select([stream, datagrams], [], [])
        with contextlib.suppress(OSError):
            if stream in ready:
                stream.accept()[0].close()
            if datagrams in ready:
                query, sender = datagrams.recvfrom(512)
                # The query comes back with the DNS flags for "no such name".
                datagrams.sendto(query[:2] + b"\x81\x83" + query[4:], sender)
