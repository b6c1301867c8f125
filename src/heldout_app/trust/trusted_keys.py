"""Adding and revoking keys: what a person names, made into a trust file's entries."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from heldout import bundle, statements
from heldout.config import config_files
from heldout.crypto import signed_note
from heldout.crypto.keys import PublicKey
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import SiteKind
from heldout.formats.node import Certificate
from heldout.formats.record import Member
from heldout.formats.trust import Trust, TrustedKey, TrustedSite
from heldout.verdict import ledger_proof, result
from heldout.verdict.verifier import first_failed
from heldout_app.trust.trust_file import Draft

Listed = TrustedKey | TrustedSite
_FINGERPRINT = r"SHA256:[A-Za-z0-9+/]{43}"


def role_of(entry: Listed) -> str:
    return entry.role if isinstance(entry, TrustedKey) else "site"


def listed(trust: Trust) -> list[Listed]:
    """Return every key and site in the trust file, revoked or not."""
    return [*trust.keys, *trust.sites]


def holder(trust: Trust, key_id: str) -> Listed | None:
    """Return the entry that lists this key, if there is one."""
    return next((entry for entry in listed(trust) if entry.public.id == key_id), None)


def _is_file(given: str) -> bool:
    with suppress(OSError):  # a key is too long for a file's name
        return Path(given).is_file()
    return False


def read_key(given: str) -> PublicKey:
    """Read a public key, given as `ssh-ed25519 ...`, as PEM, or as a file that holds either.

    Raises InputError. No message repeats what was given, since it may be a secret.
    """
    if _is_file(given):
        if zipfile.is_zipfile(given):
            raise InputError(
                f"{given} is a zip. Nothing in a bundle can make a key trusted: "
                "get the key from its owner."
            )
        given = config_files.read_text(Path(given), "key file")
    if "PRIVATE KEY" in given or "AGE-SECRET-KEY" in given:
        raise InputError("that is a private key. Keep it secret, and give its .pub file.")
    with suppress(ValueError, UnsupportedAlgorithm):
        if given.count("ssh-ed25519") == 1 and "-----BEGIN" not in given:
            return PublicKey.from_text(" ".join(given.split()[:2]))
        if given.count("-----BEGIN") == 1:
            key = load_pem_public_key(given.encode())
            if isinstance(key, Ed25519PublicKey):
                return PublicKey(key.public_bytes_raw())
    raise InputError(
        "that is not one Ed25519 public key. Give 'ssh-ed25519 BASE64', or the path of a file "
        "such as keys/operator.pub."
    )


def fingerprint(given: str) -> str:
    """Return the id of a key that is given by its id, or as `read_key` takes it."""
    return given.strip() if re.fullmatch(_FINGERPRINT, given.strip()) else read_key(given).id


def add(
    draft: Draft, role: str, name: str, key: PublicKey, kind: SiteKind | None, earlier: list[str]
) -> Listed:
    """Add a key or a site to the draft, or confirm a listed site, and return its entry.

    `earlier` names the keys that a broker's key replaces. Raises InputError if the key is revoked,
    or is listed as something else.
    """
    trust, entry = draft.trust, _entry(draft.trust, role, name, key, kind, earlier)
    if not trust.counts(key.id):
        raise InputError(f"{key.id} was revoked. Ask its owner for a new key.")
    known = holder(trust, key.id)
    if isinstance(known, TrustedSite) and entry == known.model_copy(update={"unconfirmed": False}):
        draft.confirm(known)
    elif known in (None, entry):
        draft.add(entry)
    elif known:
        raise InputError(
            f"{key.id} is listed already, otherwise: as {role_of(known)} {known.name}. "
            "A key has one entry. See `heldout trust show`."
        )
    return entry


def _entry(
    trust: Trust, role: str, name: str, key: PublicKey, kind: SiteKind | None, earlier: list[str]
) -> Listed:
    if (kind and role != "site") or (earlier and role != "broker"):
        raise InputError("--kind is for a site, and --replaces for a broker. Leave it out.")
    fields: dict[str, Any] = {"name": name, "key": key.text}
    if role != "site":
        fields |= {"role": role, "replaces": lineage(trust, earlier)}
        return config_files.validate(TrustedKey, fields, "the entry")
    if not (kind := kind or getattr(trust.site(name), "kind", None)):
        raise InputError("a new site needs --kind, which caps the level of its runs.")
    return config_files.validate(TrustedSite, fields | {"kind": kind}, "the entry")


def lineage(trust: Trust, brokers: Sequence[str]) -> list[str]:
    """Return these brokers' key ids, and all that they replaced.

    Terms name the key of the day on which they were made.
    """
    older = [old for k in trust.keys if k.public.id in brokers for old in k.replaces]
    return list(dict.fromkeys([*older, *brokers]))


def named_key(trust: Trust, given: str) -> str:
    """The fingerprint of a key that is given by its name, or as `fingerprint` takes it."""
    named = [entry for entry in listed(trust) if entry.name == given]
    named = [entry for entry in named if trust.counts(entry.public.id)] or named
    if len(named) > 1:
        choices = "".join(f"\n  {entry.public.id}  {role_of(entry)}" for entry in named)
        raise InputError(f"{given} has several keys. Give one fingerprint:{choices}")
    if named:
        return named[0].public.id
    if _is_file(given) and zipfile.is_zipfile(given):
        raise InputError(f"to revoke the key of a bundle's node, give --node-of {given}.")
    if not _is_file(given) and re.fullmatch(r"[\w./-]{1,64}", given):
        raise InputError(f"no key or file has the name {given}. See `heldout trust show`.")
    return fingerprint(given)


def node_key(trust: Trust, path: Path) -> str:
    """Return a node's key id, from a bundle or a certificate that a listed site has signed."""
    if zipfile.is_zipfile(path):
        envelope = bundle.read(path).content.get(Member.CERTIFICATE)
        if envelope is None:
            raise InputError(f"the run in {path} never reached a node. Give another bundle.")
    else:
        envelope = _head(path).partition(b"\n{")[0]  # a statement of its TPM may follow
    try:
        certificate = statements.verified(Certificate, envelope, [s.public for s in trust.sites])
    except EvidenceError as error:
        raise EvidenceError(f"{path} holds no certificate of a listed site: {error}") from None
    key_id = PublicKey.from_text(certificate.body.key).id
    if known := holder(trust, key_id):
        raise EvidenceError(f"{path} passes off the key of {known.name} as a node's.")
    return key_id


def place(trust: Trust, path: Path) -> tuple[str, int]:
    """Verify a checkpoint or a bundle, and return its ledger's origin and a count of events.

    The count is the checkpoint's size, or reaches up to the bundle's record.
    """
    try:
        if not zipfile.is_zipfile(path):
            tree = ledger_proof.trusted_checkpoint(signed := _head(path), trust)
            ledger_proof.check_witnessed(ledger_proof.witnesses(signed, trust), trust)
            return tree.origin, tree.size
        read = bundle.read(path)
        verdict, checked = result.check_run(read.content, read.digests, trust)
        if failed := first_failed(verdict.checks):
            raise EvidenceError(f"{failed.id}: {failed.detail}")
    except EvidenceError as error:
        raise EvidenceError(f"{path} does not verify, so nothing was revoked ({error})") from None
    assert checked and checked.log
    return checked.log.tree.origin, checked.log.entries[-1].index + 1


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(signed_note.MAX_NOTE + 1)


def kept(trust: Trust, key_id: str) -> dict[str, int] | None:
    """Return in how many of each ledger's events a key still counts, or None if it is unrevoked."""
    limits = [r.kept for r in trust.revoked if r.key == key_id]
    if not limits:
        return None
    least = {origin: min(limit.get(origin, 0) for limit in limits) for origin in limits[0]}
    return {origin: size for origin, size in least.items() if size}


def status_in_words(limits: Mapping[str, int] | None) -> str:
    """Say in words where a key still counts, given what `kept` returns."""
    if limits is None:
        return "trusted"
    where = [f"the first {size} events of {origin}" for origin, size in limits.items()]
    return f"revoked; counts {'only in ' + ' and '.join(where) if where else 'nowhere'}"


def describe(trust: Trust) -> list[dict[str, Any]]:
    """Return a row for each listed key, and for each other key that is revoked."""
    rows = [{"role": role_of(e), **e.model_dump(), "id": e.public.id} for e in listed(trust)]
    unlisted = dict.fromkeys(r.key for r in trust.revoked if not holder(trust, r.key))
    rows += [{"role": "node", "name": None, "key": None, "id": key_id} for key_id in unlisted]
    return [
        row | {"revoked": not trust.counts(row["id"]), "kept": kept(trust, row["id"])}
        for row in rows
    ]
