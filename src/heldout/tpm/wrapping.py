"""Wraps a message so that only one TPM opens it, and only if it holds one attestation key.

A fresh secret is made into a credential, as TPM2_MakeCredential would make it. The wrapped message
is MARK, the credential, its encrypted seed, and the message under a key from that secret.

The secret also gives an answer, whose digest is the challenge. Whoever shows the answer has shown
that the attestation key lies in that TPM, to anybody who trusts the maker of the challenge.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from heldout.encoding import sha256
from heldout.tpm.reader import Reader

MARK = b"heldout-tpm-v1\n"
_NONCE = bytes(12)  # each key is used once


def wrap(message: bytes, endorsement_key: rsa.RSAPublicKey, name: bytes) -> tuple[bytes, str]:
    """Return the wrapped message and the challenge. `name` is the attestation key's."""
    secret = secrets.token_bytes(32)
    sealed = _cipher(secret).encrypt(_NONCE, message, None)
    return MARK + _credential(secret, endorsement_key, name) + sealed, sha256(_answer(secret))


def unwrap(wrapped: bytes, activate: Callable[[bytes], bytes]) -> tuple[bytes, str]:
    """Return the message and the answer. `activate` has the TPM open a credential.

    Raises EvidenceError if the wrapped message was changed.
    """
    reader = Reader(wrapped, "the wrapped key")
    reader.expect(MARK, "it is not wrapped for a TPM")
    secret = activate(_sized(reader.sized()) + _sized(reader.sized()))
    try:
        message = _cipher(secret).decrypt(_NONCE, reader.take(reader.left), None)
    except InvalidTag:
        raise reader.fault("it was changed") from None
    return message, _answer(secret).hex()


def _cipher(secret: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(hmac.digest(secret, b"key", "sha256"))


def _answer(secret: bytes) -> bytes:
    return hmac.digest(secret, b"answer", "sha256")


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _credential(secret: bytes, endorsement_key: rsa.RSAPublicKey, name: bytes) -> bytes:
    """For the standard endorsement key, which uses SHA-256 and AES-128."""
    seed = secrets.token_bytes(32)
    hidden = _feedback(_derived(seed, b"STORAGE", name, 128), _sized(secret))
    tag = hmac.digest(_derived(seed, b"INTEGRITY", b"", 256), hidden + name, hashlib.sha256)
    scheme = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), b"IDENTITY\0")
    return _sized(_sized(tag) + hidden) + _sized(endorsement_key.encrypt(seed, scheme))


def _derived(seed: bytes, label: bytes, context: bytes, bits: int) -> bytes:
    """The specification's KDFa, for at most one block."""
    text = (1).to_bytes(4) + label + b"\0" + context + bits.to_bytes(4)
    return hmac.digest(seed, text, "sha256")[: bits // 8]


def _feedback(key: bytes, plain: bytes) -> bytes:
    """AES in CFB mode from a zero vector. `cryptography` is withdrawing its own."""
    encrypt = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update
    blocks = [bytes(16)]
    for at in range(0, len(plain), 16):
        pairs = zip(plain[at : at + 16], encrypt(blocks[-1]), strict=False)
        blocks.append(bytes(a ^ b for a, b in pairs))
    return b"".join(blocks[1:])
