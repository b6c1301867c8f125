"""Shuts the proxy's process away from the host's files and processes, and then serves.

It runs as a bare script, `start.py IMPORT_PATH`. Standard input is a socket to the owner, who sends
the settings with the listener, and closes its side to end the proxy.
"""

import codecs
import json
import os
import socket
import sys
import threading
from typing import NoReturn

if __name__ == "__main__":
    sys.path.append(sys.argv[1])

from heldout_node import linux, sandbox_builder
from heldout_node.proxy_server.server import Server, Settings

# What the C library may need to look up a name.
_RESOLVER = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf"),
    *("/etc/ld.so.cache", "/lib", "/lib64", "/usr/lib", "/usr/lib64"),
    *("/run/systemd/resolve", "/var/run/nscd"),
)


def confine() -> None:
    """Keep only the host's network and, read-only, its resolver. No import works afterwards."""
    codecs.lookup("idna")  # which `socket` would import at its first lookup
    sandbox_builder.enter_user_namespace()
    sandbox_builder.become_init()
    linux.private_mounts()
    linux.unshare(linux.NEWIPC)
    sandbox_builder.start_empty_root("/tmp")
    sandbox_builder.enter_root(binds={path: path for path in _RESOLVER if os.path.exists(path)})
    # Our uid may be root's outside, which needs no capability to write to /proc/sys.
    linux.mount("none", "/proc", flags=sandbox_builder.READ_ONLY | linux.NOEXEC)
    sandbox_builder.drop_capabilities()


def main(owner: socket.socket) -> NoReturn:
    """Serve until the owner closes its side of the socket, or dies."""
    speaking = threading.RLock()

    def report(*message: object) -> None:
        with speaking:
            owner.sendall(json.dumps(message).encode() + b"\n")

    [listener] = socket.recv_fds(owner, 1, 1)[1]
    with owner.makefile("rb") as stream:
        settings = Settings(**json.loads(stream.readline()))
    try:
        confine()
    except OSError as error:
        report("cannot-start", str(error))
        os._exit(1)
    report("ready")
    server = Server(socket.socket(fileno=listener), settings, report)
    threading.Thread(target=server.serve, daemon=True).start()
    owner.recv(1)
    with speaking:  # which stops each exchange at its next report
        report("end")
        os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=0))
