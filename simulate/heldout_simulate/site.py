"""The simulator as a site: its policy, its one node's key, and listeners for its probes."""

import secrets
import socket
import tomllib
from pathlib import Path

import tomli_w

from heldout import files, shipped, statements
from heldout.crypto.keys import PrivateKey
from heldout.formats.policy import Probes
from heldout_control.gate import SIMULATOR_PARTITION

NAME = "simulator"
NODE = "simulated-node"
PROBE_NAME, PROBE_ADDRESS = "probe.simulator.test", "127.0.0.4"  # in the node's /etc/hosts


def create(folder: Path, site_key: PrivateKey) -> None:
    """Write what a centre would put in /etc/heldout."""
    (folder / "jobs").mkdir(parents=True)
    node_key = PrivateKey.generate()
    files.write(folder / "node.key", node_key.pem(), 0o600)
    certificate = statements.certify_node(site_key, site=NAME, node=NODE, key=node_key.public)
    files.write(folder / "node-cert.json", certificate)
    policy = tomllib.loads((shipped.SLURM_CONF / "policy.toml").read_text())
    del policy["apptainer"]
    port = 20000 + secrets.randbelow(10000)
    probes = {
        "address": f"127.0.0.2:{port}",
        "resolver": f"127.0.0.3:{port}",
        "name": f"{PROBE_NAME}:{port}",
    }
    # The spool's path is within the simulated node, so the policy does not change with the home's.
    policy |= {"site": NAME, "spool": "/run/spool", "probes": probes}
    policy |= {"partitions": [SIMULATOR_PARTITION], "max_gpus": 0}
    files.write(folder / "policy.toml", tomli_w.dumps(policy).encode())


def listen(probes: Probes) -> list[socket.socket]:
    """Listeners on the host's loopback, which a probe would reach if isolation failed."""
    listeners = []
    for name, target in probes.model_dump().items():
        host, port = target.split(":")
        listener = socket.socket(
            type=socket.SOCK_DGRAM if name == "resolver" else socket.SOCK_STREAM
        )
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # runs may overlap
        listener.bind((PROBE_ADDRESS if host == PROBE_NAME else host, int(port)))
        if name != "resolver":
            listener.listen()
        listeners.append(listener)
    return listeners
