"""What a person names of a site's nodes, made into a trust file's entries."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

from heldout import bundle, statements
from heldout.config import config_files
from heldout.errors import EvidenceError, InputError
from heldout.formats.attestation import RevokedNodes
from heldout.formats.trust import Boot, EndorsementKey, NodeRevocation, TpmRoot, Trust


def read(path: Path, what: str) -> bytes:
    """A file that is no larger than a bundle's member, or the start of one that is."""
    with bundle.opened(path, what) as file:
        return file.read(bundle.MAX_MEMBER_BYTES + 1)


def certificates(path: Path) -> list[bytes]:
    """The certificates in a PEM file, or the one in a DER file, as DER. Raises InputError."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    data = read(path, "certificate")
    try:
        if b"-----BEGIN" in data:
            return [c.public_bytes(Encoding.DER) for c in x509.load_pem_x509_certificates(data)]
        return [x509.load_der_x509_certificate(data).public_bytes(Encoding.DER)]
    except (ValueError, x509.InvalidVersion):
        raise InputError(
            f"{path} holds no X.509 certificate, in PEM or DER. Get it from its issuer."
        ) from None


def roots(site: str, path: Path) -> list[TpmRoot]:
    listed = (base64.b64encode(der).decode() for der in certificates(path))
    fields = ({"site": site, "certificate": text} for text in listed)
    return [config_files.validate(TpmRoot, each, f"the root in {path}") for each in fields]


def endorsement_keys(given: str) -> list[str]:
    """A key's fingerprint, or those in a trust file or in what `site certify` printed."""
    if found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", given.strip().lower()):
        return [found[1]]
    if not Path(given).is_file():
        raise InputError(
            f"{given!r} is neither an endorsement key's SHA-256 nor a file. Ask the centre for "
            "what `heldout site certify` printed."
        )
    fields = {"version": 1} | config_files.read_toml(Path(given), "trust file")
    if not (pins := config_files.validate(Trust, fields, given).endorsement_keys):
        raise InputError(f"{given} has no [[endorsement_keys]]. Ask the centre for them.")
    return [pin.key for pin in pins]


def pins(site: str, given: str) -> list[EndorsementKey]:
    fields = ({"site": site, "key": key} for key in endorsement_keys(given))
    return [config_files.validate(EndorsementKey, each, "the entry") for each in fields]


def boot(site: str, name: str, log: Path) -> Boot:
    """The reference values of the boot that an event log records.

    Raises EvidenceError for a malformed log, and InputError for one that measures too little.
    """
    from heldout.tpm import boot_values, event_log

    events = event_log.parse(read(log, "event log"))
    values = boot_values.of(events)
    if lacking := boot_values.unmeasured(events):
        raise InputError(
            f"{log} does not measure {boot_values.in_words(lacking)}, so a change there would not "
            "show. Boot under UEFI, with Linux 6.1 or later or with GRUB's tpm module."
        )
    return config_files.validate(Boot, {"site": site, "name": name, **values}, "the entry")


def revocations(trust: Trust, path: Path) -> list[NodeRevocation]:
    """The entries of a list that a trusted site has signed. Raises EvidenceError."""
    envelope = read(path, "list of revoked nodes")
    try:
        site = statements.unverified(RevokedNodes, envelope).site
        keys = [entry.public for entry in trust.live().sites if entry.name == site]
        listed = statements.verified(RevokedNodes, envelope, keys).body
    except EvidenceError as error:
        raise EvidenceError(
            f"{path} is not a list of revoked nodes that a trusted site has signed: {error}"
        ) from None
    return [NodeRevocation(site=site, **node.model_dump()) for node in listed.nodes]


def describe(trust: Trust) -> list[str]:
    """A line for each site of whose nodes the trust file speaks, and for its time authorities."""
    tables: dict[str, Sequence[TpmRoot | EndorsementKey | Boot | NodeRevocation]] = {
        "TPM roots": trust.tpm_roots,
        "pinned endorsement keys": trust.endorsement_keys,
        "known boots": trust.boots,
        # A node has a second entry if a later list revoked it from an earlier time.
        "revoked nodes": list({(r.site, r.key): r for r in trust.revoked_nodes}.values()),
    }
    sites = {what: [entry.site for entry in entries] for what, entries in tables.items()}
    lines = [
        f"Site {site}: " + "; ".join(f"{what}: {of.count(site)}" for what, of in sites.items())
        for site in sorted({site for of in sites.values() for site in of})
    ]
    if names := ", ".join(dict.fromkeys(each.name for each in trust.time_authorities)):
        required = "required" if trust.require_time_stamp else "not required"
        lines.append(f"Time authorities: {names}. A stamp is {required}.")
    return lines
