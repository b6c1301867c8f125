"""What makes the lab a heldout site: its policy, its node keys and the home's site.toml."""

import os
import tomllib
from pathlib import Path

import tomli_w

from heldout import shipped, statements
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import HeldoutError, InputError
from heldout.formats.attestation import NodeTpm
from heldout.formats.base import PLAN_VERSIONS
from heldout.formats.trust import Boot
from heldout.statements import certify_node
from heldout_node import node_policy
from heldout_node.settings import NODE_TPM
from heldout_node.setup import tpm_identity
from heldout_simulate.lab import etc, kernel, layout, microvm
from heldout_simulate.lab.tpm import Maker

_POLICY = layout.CONFIG / "policy.toml"


def read_key(path: Path) -> PrivateKey:
    """The site's key, which certifies the nodes."""
    try:
        return PrivateKey.from_pem(path.read_bytes())
    except (OSError, ValueError, HeldoutError) as error:
        raise InputError(f"cannot read the lab's key {path}: {error}. Use a new home.") from error


def configure_login(
    site_file: Path, site_key: PrivateKey, maker: Maker | None = None, machine: bool = False
) -> None:
    """Cover `site_file`, so that the home points at the lab inside it and nowhere else."""
    etc.write(_POLICY, _policy())
    site: dict[str, object] = {
        "version": 1,
        "name": layout.SITE,
        "kind": "lab",
        "spool": str(layout.SPOOL),
        "policy": str(_POLICY),
        "node_memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "receipt_seconds": 2,
        "plan_versions": list(PLAN_VERSIONS),
        "max_jobs": 3 * len(layout.NODES),
    }
    if machine:  # an emulated epilog takes its time
        site |= {"node_memory": layout.MACHINE_MEMORY, "receipt_seconds": 120, "max_jobs": 3}
    ways = {"site": {"submit_as": layout.JOB_ACCOUNT}, "site-ssh": {"ssh": layout.SSH_HOST}}
    for name, way in ways.items():
        site["slurm"] = {"partition": "heldout", **way, "poll_seconds": 0.25}
        etc.write(layout.SHARED / f"{name}.toml", tomli_w.dumps(site))
    entry = {"name": layout.SITE, "kind": "lab", "key": site_key.public.text}
    root = f"\n[[tpm_roots]]\n{tomli_w.dumps(maker.root.model_dump())}" if maker else ""
    etc.write(layout.SHARED / "site-trust.toml", f"\n[[sites]]\n{tomli_w.dumps(entry)}{root}")
    kernel.bind(layout.SHARED / "site.toml", site_file)


def list_boot(boot: Boot) -> None:
    """Add a good boot to what other homes append to their trust files."""
    with open(layout.SHARED / "site-trust.toml", "a") as entries:
        entries.write(f"\n[[boots]]\n{tomli_w.dumps(boot.model_dump())}")


def configure_node(node: str, site_key: PrivateKey) -> None:
    """Give this node an /etc/heldout of its own, with a new certified key."""
    kernel.mount("tmpfs", layout.CONFIG, "mode=755")
    write_identity(node, site_key, layout.CONFIG)
    chosen = {"version": 1, **microvm.node_policy()}
    etc.write(layout.CONFIG / node_policy.FILE, tomli_w.dumps(chosen))


def write_identity(node: str, site_key: PrivateKey, config: Path) -> None:
    """Fill the folder that is, or will be, a node's /etc/heldout."""
    key = PrivateKey.generate()
    certificate = certify_node(site_key, site=layout.SITE, node=node, key=key.public)
    etc.write(config / _POLICY.name, _policy())
    etc.write(config / "node.key", key.pem(), 0o600)
    etc.write(config / "node-cert.json", certificate)


def enrol_tpm(
    tcti: str, site_key: PrivateKey, config: Path = layout.CONFIG, named: str | None = None
) -> None:
    """Add a TPM to a node's identity. `named` is its TCTI on the node, if that is another."""
    certificate = sha256((config / "node-cert.json").read_bytes())
    found = tpm_identity.prepare(tcti).model_dump()
    said = NodeTpm(version=2, certificate=certificate, issuers=[], **found)
    etc.write(config / NODE_TPM, statements.sign(site_key, said))
    chosen = {"version": 1} | node_policy.read(config).model_dump(exclude_unset=True)
    etc.write(config / node_policy.FILE, tomli_w.dumps(chosen | {"tpm": named or tcti}))


def _policy() -> str:
    policy = tomllib.loads((shipped.SLURM_CONF / "policy.toml").read_text())
    policy.update(site=layout.SITE, spool=str(layout.SPOOL), apptainer=str(layout.APPTAINER))
    policy["probes"] = {
        "address": f"{layout.LOGIN_ADDRESS}:{layout.PROBE_TCP_PORT}",
        "resolver": f"{layout.LOGIN_ADDRESS}:{layout.PROBE_UDP_PORT}",
        "name": f"{layout.PROBE_NAME}:{layout.PROBE_TCP_PORT}",
    }
    return tomli_w.dumps(policy)
