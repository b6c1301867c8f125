"""Prepares a node's TPM for enrolment, and keeps a diskless node's key in it."""

import base64
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from heldout.encoding import sha256
from heldout.errors import EvidenceError
from heldout.formats.attestation import Der, Quote, Structure
from heldout.formats.base import Format
from heldout.tpm import endorsement, quotes
from heldout_node import tpm_tools
from heldout_node.root import attest
from heldout_node.tpm_tools import ATTESTATION_KEY, ENDORSEMENT_KEY, TpmError

CERTIFICATE_INDEX = "0x1c00002"  # where a maker leaves the certificate of the RSA endorsement key
KEY_INDEX = "0x1306864"  # ours, for a diskless node's key
_SECONDS = 300  # a chip can take minutes to derive an RSA key
# With noDA, a TPM that power cuts have locked out still quotes. There is no password to guess.
_ATTESTATION_KEY = (
    "-C endorsement -g sha256 -G ecc256:ecdsa-sha256:null "
    "-a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"
)


class Identity(Format):
    """What a node's request says of its TPM."""

    endorsement: Der
    attestation_key: Structure


@contextmanager
def _tools(tcti: str, within: Path | None = None) -> Iterator[tuple[Callable[[str], bytes], Path]]:
    with tempfile.TemporaryDirectory(prefix="heldout-tpm-", dir=within) as name:
        yield partial(tpm_tools.call, tcti, Path(name), seconds=_SECONDS), Path(name)


def _has(tpm: Callable[[str], bytes], kind: str, handle: str) -> bool:
    return handle.encode() in tpm(f"getcap handles-{kind}").lower().split()


def prepare(tcti: str) -> Identity:
    """Give the TPM its two lasting keys, unless it has them, and try a quote. Raises TpmError."""
    with _tools(tcti) as (tpm, folder):
        if not _has(tpm, "nv-index", CERTIFICATE_INDEX):
            raise TpmError(
                f"the TPM has no RSA endorsement certificate at index {CERTIFICATE_INDEX}. Get it "
                "from the maker and write it there, or enrol with --no-tpm."
            )
        stored = tpm(f"nvread {CERTIFICATE_INDEX}")
        der = stored[: 4 + int.from_bytes(stored[2:4])]  # some makers pad it
        if not _has(tpm, "persistent", ENDORSEMENT_KEY):
            tpm(f"createek -G rsa -c {ENDORSEMENT_KEY}")
        if not _has(tpm, "persistent", ATTESTATION_KEY):
            tpm(f"createprimary {_ATTESTATION_KEY} -c key")
            tpm(f"evictcontrol -C owner -c key {ATTESTATION_KEY}")
            tpm("flushcontext --transient-object")
        tpm(f"readpublic -c {ENDORSEMENT_KEY} -f der -o endorsement")
        tpm(f"readpublic -c {ATTESTATION_KEY} -o attestation")
        key, trial = (folder / "attestation").read_bytes(), sha256(b"enrolment")
        try:
            certified = endorsement.read(der).fingerprint
            quote = Quote.parse(attest.quote(tcti, folder, trial))
            quotes.check(quote, quotes.attestation_key(key), trial)
        except EvidenceError as error:
            raise TpmError(f"this TPM cannot be used ({error}). Enrol with --no-tpm.") from None
        if certified != sha256((folder / "endorsement").read_bytes()):
            raise TpmError(
                f"the key at {ENDORSEMENT_KEY} is not the one that the TPM's maker certified. "
                "Remove it with tpm2_evictcontrol, or enrol with --no-tpm."
            )
    return Identity(
        endorsement=base64.b64encode(der).decode(), attestation_key=base64.b64encode(key).decode()
    )


def keep_key(tcti: str, pem: bytes, memory: Path) -> None:
    """Store the node's key in the TPM, in place of any other. `memory` is a folder in RAM."""
    with _tools(tcti, memory) as (tpm, folder):
        if _has(tpm, "nv-index", KEY_INDEX):
            tpm(f"nvundefine -C owner {KEY_INDEX}")
        tpm(f"nvdefine -C owner -s {len(pem)} -a ownerwrite|ownerread|read_stclear {KEY_INDEX}")
        (folder / "key").write_bytes(pem)
        tpm(f"nvwrite -C owner -i key {KEY_INDEX}")
        tpm(f"nvreadlock -C owner {KEY_INDEX}")


def kept_key(tcti: str) -> bytes | None:
    """The stored key, if there is one. The TPM gives it once a boot, so that the runner cannot ask.

    Raises TpmError.
    """
    with _tools(tcti) as (tpm, _):
        if not _has(tpm, "nv-index", KEY_INDEX):
            return None
        try:
            pem = tpm(f"nvread -C owner {KEY_INDEX}")
        except TpmError as error:
            raise TpmError(
                f"{error}. The TPM gives the node's key once a boot. If heldout has not had it "
                "since this boot, somebody else may have: revoke it, and enrol with --new-key."
            ) from None
        tpm(f"nvreadlock -C owner {KEY_INDEX}")
    return pem
