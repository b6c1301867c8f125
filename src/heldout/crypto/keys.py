"""Ed25519 keys, the only kind that signs anything here."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_SSH_PREFIX = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"


@dataclass(frozen=True)
class PublicKey:
    raw: bytes

    @staticmethod
    @lru_cache(maxsize=256)
    def from_text(text: str) -> "PublicKey":
        """Read `ssh-ed25519 BASE64`. Raises ValueError."""
        key = PublicKey(base64.b64decode(text.removeprefix("ssh-ed25519 "), validate=True)[-32:])
        if len(key.raw) != 32 or key.text != text:
            raise ValueError("not a key of the form 'ssh-ed25519 BASE64'")
        return key

    @property
    def text(self) -> str:
        return "ssh-ed25519 " + base64.b64encode(_SSH_PREFIX + self.raw).decode()

    @cached_property
    def id(self) -> str:
        """The fingerprint that OpenSSH prints."""
        digest = hashlib.sha256(_SSH_PREFIX + self.raw).digest()
        return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")

    def pem(self) -> bytes:
        from cryptography.hazmat.primitives import serialization  # slow, and no verifier needs it

        return Ed25519PublicKey.from_public_bytes(self.raw).public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def verifies(self, signature: bytes, data: bytes) -> bool:
        try:
            Ed25519PublicKey.from_public_bytes(self.raw).verify(signature, data)
        except InvalidSignature:
            return False
        return True


class PrivateKey:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = PublicKey(key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> "PrivateKey":
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, data: bytes) -> "PrivateKey":
        """Raises ValueError."""
        from cryptography.hazmat.primitives import serialization

        try:
            key = serialization.load_pem_private_key(data, password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("not an unencrypted Ed25519 private key in PEM form")
        return cls(key)

    def pem(self) -> bytes:
        from cryptography.hazmat.primitives import serialization

        return self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data)
