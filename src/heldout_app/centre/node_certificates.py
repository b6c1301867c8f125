"""The centre signs its nodes' requests."""

from pathlib import Path

from heldout import files, statements
from heldout.config import config_files
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.errors import InputError
from heldout_app.centre import host_list
from heldout_app.centre.centre_file import Centre
from heldout_node.setup.enrolment import REQUEST, Request, read_key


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
            if len(words) != 5 or words[0] != REQUEST:
                raise InputError(f"{where} is not a request. Give what `enrol` printed.")
            fields = {"site": words[1], "node": words[2], "key": " ".join(words[3:])}
            request = config_files.validate(Request, fields, where)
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
    if outside := [node for node in found if not host_list.contains(nodes, node)]:
        raise InputError(
            f"{outside[0]} is not among the site's nodes, {nodes}. Remove its request, or add it "
            "to slurm.nodes in the site file. If Slurm knows it by another name, enrol with --name."
        )
    if not found:
        raise InputError("there is no request in that. Give what `enrol` printed on each node.")
    return list(found.values())


def site_key(path: Path) -> tuple[PrivateKey, bool]:
    """The key, and whether it was made just now."""
    if path.exists():
        return read_key(path), False
    key = PrivateKey.generate()
    files.write(path, key.pem(), 0o600)
    return key, True


def certify(key: PrivateKey, request: Request, expires: int | None, folder: Path) -> PublicKey:
    public = PublicKey.from_text(request.key)
    signed = statements.certify_node(
        key, site=request.site, node=request.node, key=public, expires=expires
    )
    files.write(folder / f"{request.node}.json", signed)
    return public
