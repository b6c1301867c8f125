"""Reads and changes a network namespace, with pyroute2."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


@contextmanager
def connect() -> Iterator[Any]:
    """Open pyroute2's `IPRoute` on the calling thread's network namespace.

    Use it on that thread alone: pyroute2 opens another socket for any other thread.
    Raises `OSError` if the kernel refuses a request.
    """
    iproute = _iproute()
    try:
        with iproute.IPRoute() as kernel:
            yield kernel
    except iproute.NetlinkError as error:
        raise OSError(error.code, f"netlink: {os.strerror(error.code)}") from None


def bring_up_loopback() -> None:
    """Bring up `lo` in the calling thread's network namespace."""
    with connect() as kernel:
        kernel.link("set", ifname="lo", state="up")


@cache
def _iproute() -> Any:
    """Import `IPRoute`'s module without running pyroute2's `__init__`.

    That loads every protocol, which doubles the time, and needs SQLite, which a node may lack.
    """
    spec = None if "pyroute2" in sys.modules else importlib.util.find_spec("pyroute2")
    if spec:
        sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("pyroute2.iproute.linux")
    finally:
        if spec:  # so that whoever imports pyroute2 next gets the whole of it
            del sys.modules["pyroute2"]
