"""A node makes its own key, asks for a certificate in one line of text, and takes the answer."""

import os
import re
import socket
import time
from pathlib import Path

from heldout import files, statements
from heldout.config import config_files
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.attestation import NodeTpm
from heldout.formats.base import Format, KeyText, Word
from heldout.formats.node import Certificate
from heldout.formats.policy import Policy
from heldout_node import node_policy
from heldout_node.settings import NODE_TPM, STATE
from heldout_node.setup import paths, tpm_identity

KEY, CERTIFICATE = "node.key", "node-cert.json"
REQUEST = "heldout-node-request-v1"
TPM_REQUEST = "heldout-node-request-v2"  # with two more words


class Request(Format):
    site: Word
    node: Word
    key: KeyText
    tpm: tpm_identity.Identity | None = None

    @property
    def line(self) -> str:
        words = f"{self.site} {self.node} {self.key}"
        if self.tpm:
            return f"{TPM_REQUEST} {words} {self.tpm.endorsement} {self.tpm.attestation_key}"
        return f"{REQUEST} {words}"


def split(answer: bytes) -> tuple[bytes, bytes | None]:
    """A node's certificate, and the statement of its TPM that may follow on a second line."""
    first, *rest = re.split(rb"(?<=\})\r?\n(?=\{)", answer, maxsplit=1)
    return first, rest[0].strip() if rest else None


def enrol(
    config: Path, name: str | None, new_key: bool, certificate: Path | None, no_tpm: bool = False
) -> str:
    """Take `certificate` if there is one, and otherwise make a request. Returns what to print."""
    if os.geteuid() != 0:
        raise InputError("only root may hold a node's key. Use sudo.")
    for file in ("policy.toml", node_policy.FILE, KEY, CERTIFICATE, NODE_TPM):
        paths.require_roots(config.absolute() / file)
    if not (config / "policy.toml").exists():
        raise InputError(f"{config}/policy.toml is missing. Install heldout on this node first.")
    site = config_files.load(Policy, config / "policy.toml", "policy").site
    if certificate and (name or new_key):
        raise InputError("--certificate answers an earlier request. Give it alone.")
    tcti = None if no_tpm else _tcti(config)
    keeper = tcti if (config / KEY).is_symlink() else None  # of a diskless node's key
    if keeper and not (new_key or (config / KEY).exists() or _in_chroot()):
        _restore_key(config, keeper)
    if certificate:
        answer = config_files.read_text(certificate, "certificate").encode()
        return _accept(config, site, tcti, *split(answer))
    fields: dict[str, object] = {
        "site": site,
        "node": name or socket.gethostname().partition(".")[0],
        "tpm": tpm_identity.prepare(tcti) if tcti else None,
    }
    fresh = new_key or not (config / KEY).exists()
    key = PrivateKey.generate() if fresh else read_key(config / KEY)
    request = config_files.validate(Request, fields | {"key": key.public.text}, "the request")
    if fresh:
        if any(STATE.glob("runs/*")):
            raise InputError("a run is on this node, and its receipt needs the old key. Wait.")
        if _in_chroot():
            raise InputError("this is a chroot, and no image may hold a key. Enrol each node.")
        if keeper:
            tpm_identity.keep_key(keeper, key.pem(), _place(config, KEY).parent)
        for old in (CERTIFICATE, NODE_TPM):
            _place(config, old).unlink(missing_ok=True)
        files.write(_place(config, KEY), key.pem(), 0o600)
    return request.line


def _tcti(config: Path) -> str | None:
    try:
        return node_policy.read(config).tpm
    except ReasonError as error:
        raise InputError(f"{error.detail}.") from None


def _restore_key(config: Path, tcti: str) -> None:
    if pem := tpm_identity.kept_key(tcti):
        files.write(_place(config, KEY), pem, 0o600)


def _in_chroot() -> bool:
    try:
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    except OSError:
        return True
    return not any(line.split()[4] == "/" for line in mounts)


def _accept(config: Path, site: str, tcti: str | None, data: bytes, of_tpm: bytes | None) -> str:
    if not (config / KEY).exists():
        raise InputError("this node has no key. Enrol it, and have that request certified.")
    try:
        found = statements.unverified(Certificate, data)
    except EvidenceError as error:
        raise InputError(f"that is no certificate: {error}. Give certify's NODE.json.") from None
    if (found.site, found.key) != (site, read_key(config / KEY).public.text):
        raise InputError(
            f"that certificate, of {found.node} at {found.site}, is not for this node's key and "
            "site. Enrol again, and have the new request certified."
        )
    if found.expires is not None and found.expires <= time.time():
        raise InputError("that certificate has expired. Have the request certified again.")
    if of_tpm:
        _check_tpm(of_tpm, data, tcti)
        files.write(_place(config, NODE_TPM), of_tpm)
    else:
        _place(config, NODE_TPM).unlink(missing_ok=True)
    files.write(_place(config, CERTIFICATE), data)
    return (
        f"{found.node} is certified {validity(found.expires)}{', with its TPM' if of_tpm else ''}."
    )


def _check_tpm(statement: bytes, certificate: bytes, tcti: str | None) -> None:
    try:
        found = statements.unverified(NodeTpm, statement)
    except EvidenceError as error:
        raise InputError(
            f"its second line is damaged: {error}. Give certify's NODE.json."
        ) from None
    if not tcti:
        raise InputError(
            "that certificate names a TPM. Set node.tpm in the site file, and install."
        )
    ours = tpm_identity.prepare(tcti)
    named = (found.certificate, found.endorsement, found.attestation_key)
    if named != (sha256(certificate), ours.endorsement, ours.attestation_key):
        raise InputError(
            "that certificate is for another TPM. Enrol again, and have the new request certified."
        )


def validity(expires: int | None) -> str:
    if expires is None:
        return "with no expiry"
    return time.strftime("until %Y-%m-%d %H:%M UTC", time.gmtime(expires))


def read_key(path: Path) -> PrivateKey:
    if path.stat().st_mode & 0o077:
        raise InputError(
            f"others can read or change the key {path}. If none has, chmod 600 it; if in doubt, "
            "revoke and replace it."
        )
    try:
        return PrivateKey.from_pem(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is {error}. Restore or replace it.") from None


def _place(config: Path, name: str) -> Path:
    """On a diskless node the name is a link into /run."""
    place = paths.resolved(config / name)
    for folder in reversed(place.parents[:2]):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)  # whatever the umask: the runner passes through
    return place
