"""Checks a TPM's quote: its signature over the boot registers and a digest of our choosing.

One kind is read. The attestation key is ECDSA on P-256 with SHA-256, and the quote covers
registers 0 to 9 of the SHA-256 bank. Part 2 of the TPM 2.0 Library specification has the layouts.
"""

import hashlib
from base64 import b64decode
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from heldout.errors import EvidenceError
from heldout.formats.attestation import Quote
from heldout.tpm.reader import Reader

_SHA256 = bytes.fromhex("000b")
_ECDSA_SHA256 = bytes.fromhex("0018") + _SHA256
# A key that was not `restricted` would sign any bytes as a quote, and one that was not fixed
# could be copied out of its TPM.
_KEY_TEMPLATE = b"".join(
    (
        bytes.fromhex("0023") + _SHA256,  # an elliptic curve key, named by SHA-256
        # fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, noDA, restricted and sign
        bytes.fromhex("00050472"),
        bytes.fromhex("0000 0010"),  # no policy, and no cipher
        _ECDSA_SHA256 + bytes.fromhex("0003 0010"),  # on P-256, with no key derivation
    )
)
_MADE_BY_A_TPM_AS_A_QUOTE = bytes.fromhex("ff544347 8018")
_SELECTION = bytes.fromhex("00000001") + _SHA256 + bytes.fromhex("03 ff0300")


@dataclass(frozen=True)
class AttestationKey:
    name: bytes  # by which a TPM knows it: a digest of the key and its attributes
    public: ec.EllipticCurvePublicKey


@dataclass(frozen=True)
class Quoted:
    """What a checked quote says."""

    boot: tuple[int, int]  # how often the TPM has been reset, and restarted since
    clock: int  # milliseconds for which it has had power
    registers: tuple[bytes, ...]


def attestation_key(data: bytes) -> AttestationKey:
    """Read a TPM2B_PUBLIC. Raises EvidenceError."""
    outer = Reader(data, "the attestation key")
    area = outer.sized()
    outer.end()
    reader = Reader(area, "the attestation key")
    reader.expect(_KEY_TEMPLATE, "it is not a restricted P-256 signing key, fixed to its TPM")
    x, y = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
    reader.end()
    try:
        public = ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1()).public_key()
    except ValueError:
        raise reader.fault("its point is not on the curve") from None
    return AttestationKey(_SHA256 + hashlib.sha256(area).digest(), public)


def check(quote: Quote, key: AttestationKey, digest: str) -> Quoted:
    """Raises EvidenceError unless the key quoted exactly these registers, for this digest."""
    message = b64decode(quote.message)
    _check_signature(b64decode(quote.signature), message, key)
    reader = Reader(message, "the quote")
    reader.expect(_MADE_BY_A_TPM_AS_A_QUOTE, "it is not a TPM's quote")
    reader.sized()  # the signer's name, which the signature has settled
    if reader.sized().hex() != digest:
        raise EvidenceError("the quote was made for another statement, job or boot")
    clock, boot = reader.number(8), (reader.number(4), reader.number(4))
    reader.take(1 + 8)  # whether the clock was saved, and the TPM's firmware version
    reader.expect(_SELECTION, "it does not cover registers 0 to 9 of the SHA-256 bank")
    registers = tuple(map(bytes.fromhex, quote.registers))
    if reader.sized() != hashlib.sha256(b"".join(registers)).digest():
        raise EvidenceError("the registers are not those that the TPM quoted")
    reader.end()
    return Quoted(boot, clock, registers)


def _check_signature(signature: bytes, message: bytes, key: AttestationKey) -> None:
    reader = Reader(signature, "the quote's signature")
    reader.expect(_ECDSA_SHA256, "it is not ECDSA with SHA-256")
    r, s = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
    reader.end()
    try:
        key.public.verify(utils.encode_dss_signature(r, s), message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        raise EvidenceError("the quote is not signed by the TPM that the site enrolled") from None
