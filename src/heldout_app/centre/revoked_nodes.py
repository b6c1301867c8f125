"""The centre's one signed list of the nodes that it no longer vouches for."""

from collections.abc import Sequence
from pathlib import Path

from heldout import files, statements
from heldout.config import config_files
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.errors import EvidenceError, InputError
from heldout.formats.attestation import RevokedNode, RevokedNodes
from heldout.formats.node import Certificate
from heldout_app.trust import hardware
from heldout_node.setup import enrolment


def revoke(
    site: str, key: PrivateKey, given: Sequence[str], since: int, path: Path
) -> list[RevokedNode]:
    """Add nodes to the list at `path`, and sign it afresh. Returns all of its entries.

    A node that is there already keeps the earlier of its two times.
    """
    nodes = [*_listed(site, key, path), *(_node(site, each, since) for each in given)]
    earliest = {node.key: node for node in sorted(nodes, key=lambda node: -node.since)}
    listed = sorted(earliest.values(), key=lambda node: (node.node, node.key))
    fields = {"version": 2, "site": site, "nodes": listed}
    files.write(path, statements.sign(key, config_files.validate(RevokedNodes, fields, "the list")))
    return listed


def _listed(site: str, key: PrivateKey, path: Path) -> list[RevokedNode]:
    if not path.exists():
        return []
    try:
        found = statements.verified(RevokedNodes, hardware.read(path, "list"), [key.public]).body
    except EvidenceError as error:
        raise InputError(
            f"{path} is not a list that this key signed ({error}). Name a new file."
        ) from None
    if found.site != site:
        raise InputError(f"{path} is the list of {found.site}, not of {site}. Name a new file.")
    return found.nodes


def _node(site: str, given: str, since: int) -> RevokedNode:
    name, marked, fingerprint = given.partition("=SHA256:")
    if marked:
        fields = {"node": name, "key": f"SHA256:{fingerprint}", "since": since}
        return config_files.validate(RevokedNode, fields, given)
    try:
        envelope, _ = enrolment.split(hardware.read(Path(given), "certificate"))
        found = statements.unverified(Certificate, envelope)
    except EvidenceError as error:
        raise InputError(f"{given} is no certificate: {error}. Give certify's NODE.json.") from None
    if found.site != site:
        raise InputError(f"{given} is of the site {found.site}, not {site}. Leave it out.")
    return RevokedNode(node=found.node, key=PublicKey.from_text(found.key).id, since=since)
