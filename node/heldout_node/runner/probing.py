"""Has a relay's image try each way out of a network namespace."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from heldout.errors import ReasonError
from heldout.formats.observed import Probe
from heldout.verdict.conditions import CONTROL_PROBE
from heldout_node.runner import launcher
from heldout_node.runner.container import Container
from heldout_node.runner.network import loopback_listener
from heldout_node.runner.watchdog import Watch

_KINDS = {"address": "tcp", "resolver": "dns", "name": "name", CONTROL_PROBE: "tcp"}


@contextmanager
def control() -> Iterator[tuple[str, bool]]:
    """Listen on the node's loopback. Gives the address, and whether it answered the node."""
    with loopback_listener() as listener:
        try:
            with socket.create_connection(listener.getsockname(), timeout=5) as caller:
                with listener.accept()[0] as accepted:
                    accepted.sendall(b"!")
                answered = caller.recv(1) == b"!"
        except OSError as error:
            raise ReasonError("probe-failed", f"is the node's loopback up? {error}") from None
        yield f"127.0.0.1:{listener.getsockname()[1]}", answered


def results(probe: Container, targets: dict[str, str], watch: Watch) -> list[Probe]:
    """Give the probe its targets, and return what it found once it has ended."""
    asked = [
        {"id": name, "kind": _KINDS[name], "host": host, "port": int(port)}
        for name, (host, port) in ((n, t.split(":")) for n, t in targets.items())
    ]
    probe.control.send(json.dumps({"probes": asked}).encode())
    if not (reply := watch.until(probe.message, launcher.OWN_SECONDS, "probe-failed")):
        raise launcher.broken(probe, "probe-failed")
    watch.until(probe.process.poll, launcher.OWN_SECONDS, "probe-failed")
    return [Probe(target=targets[found["id"]], **found) for found in json.loads(reply)["results"]]
