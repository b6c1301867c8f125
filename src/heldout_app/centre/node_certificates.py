"""The centre signs its nodes' requests."""

import base64
from collections.abc import Sequence
from pathlib import Path

from heldout import files, statements
from heldout.config import config_files
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.attestation import MOST_ISSUERS, NodeTpm
from heldout.tpm import endorsement, quotes
from heldout_app.centre import host_list
from heldout_app.centre.centre_file import Centre
from heldout_node.setup.enrolment import REQUEST, TPM_REQUEST, Request, read_key


def read_requests(paths: list[Path], centre: Centre) -> list[Request]:
    """Any number to a file. A line may start with `NODE:`, as pdsh and clush print it."""
    site, nodes = centre.site, centre.slurm.nodes
    found: dict[str, Request] = {}
    for path in paths:
        lines = config_files.read_text(path, "file of requests").splitlines()
        for number, words in enumerate(map(str.split, lines), 1):
            if not words:
                continue
            where = f"line {number} of {path}"
            sender = words.pop(0)[:-1].partition(".")[0] if words[0].endswith(":") else None
            if not words or (words[0], len(words)) not in ((REQUEST, 5), (TPM_REQUEST, 7)):
                raise InputError(f"{where} is not a request. Give what `enrol` printed.")
            request = _request(words, where)
            if request.site != site:
                raise InputError(f"{where} is for the site {request.site}, not {site}. Remove it.")
            if sender not in (None, request.node):
                raise InputError(f"{where}: {sender} asks in the name of {request.node}. Check it.")
            if found.setdefault(request.node, request) != request:
                raise InputError(f"{where} gives {request.node} a second key. Keep the newer one.")
    holders: dict[str, str] = {}
    for request in found.values():
        if (other := holders.setdefault(request.key, request.node)) != request.node:
            raise InputError(
                f"{other} and {request.node} have one key, so it was copied or is in their image. "
                "Remove it there, and enrol each with --new-key."
            )
        if (key := endorsement_key(request)) and holders.setdefault(key, other) != other:
            raise InputError(f"{holders[key]} and {other} name one TPM. Enrol each again.")
    if outside := [node for node in found if not host_list.contains(nodes, node)]:
        raise InputError(
            f"{outside[0]} is not among the site's nodes, {nodes}. Remove its request, or add it "
            "to slurm.nodes in the site file. If Slurm knows it by another name, enrol with --name."
        )
    if not found:
        raise InputError("there is no request in that. Give what `enrol` printed on each node.")
    return list(found.values())


def _request(words: list[str], where: str) -> Request:
    fields: dict[str, object] = {"site": words[1], "node": words[2], "key": " ".join(words[3:5])}
    if words[0] == TPM_REQUEST:
        fields["tpm"] = {"endorsement": words[5], "attestation_key": words[6]}
    request = config_files.validate(Request, fields, where)
    try:
        if request.tpm:
            quotes.attestation_key(base64.b64decode(request.tpm.attestation_key))
            endorsement_key(request)
    except EvidenceError as error:
        raise InputError(f"{where}: {error}. Give what `enrol` printed.") from None
    return request


def endorsement_key(request: Request) -> str | None:
    """The fingerprint of the node's TPM, if it has one."""
    if request.tpm is None:
        return None
    return endorsement.read(base64.b64decode(request.tpm.endorsement)).fingerprint


def site_key(path: Path) -> tuple[PrivateKey, bool]:
    """The key, and whether it was made just now."""
    if path.exists():
        return read_key(path), False
    key = PrivateKey.generate()
    files.write(path, key.pem(), 0o600)
    return key, True


def certify(
    key: PrivateKey,
    request: Request,
    expires: int | None,
    folder: Path,
    issuers: Sequence[bytes] = (),
) -> PublicKey:
    """Write NODE.json. Of `issuers`, those that lead on from the TPM's certificate go into it."""
    public = PublicKey.from_text(request.key)
    signed = statements.certify_node(
        key, site=request.site, node=request.node, key=public, expires=expires
    )
    if tpm := request.tpm:
        chain = _chain(base64.b64decode(tpm.endorsement), issuers)
        said = NodeTpm(version=2, certificate=sha256(signed), issuers=chain, **tpm.model_dump())
        signed += b"\n" + statements.sign(key, said)
    files.write(folder / f"{request.node}.json", signed)
    return public


def _chain(start: bytes, issuers: Sequence[bytes]) -> list[str]:
    left = {der: endorsement.certificate(der) for der in issuers}
    link, chain = endorsement.certificate(start), list[str]()
    while len(chain) < MOST_ISSUERS:
        if not (found := next((d for d, c in left.items() if endorsement.issued(link, c)), None)):
            break
        link = left.pop(found)
        chain.append(base64.b64encode(found).decode())
    return chain
