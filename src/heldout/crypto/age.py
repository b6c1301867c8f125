"""Streaming encryption in the age v1 format (https://c2sp.org/age), for X25519 keys only.

    age-encryption.org/v1
    -> X25519 EPHEMERAL-SHARE
    WRAPPED-FILE-KEY
    --- HEADER-MAC
    a 16-byte nonce, then 64 KiB chunks under ChaCha20-Poly1305, the last one marked as such

We write one recipient. We read any number, and pass over those of other types.
"""

import base64
import hashlib
import hmac
import io
import os
import re
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from heldout.errors import EvidenceError

CHUNK = 64 * 1024
MAX_HEADER = 16 * 1024

_TAG = 16
_NONCE = 16
_OUR_HEADER = 168
MAGIC = b"age-encryption.org/v1\n"
_STANZA = re.compile(rb"-> ([!-~]+(?: [!-~]+)*)\n((?:[A-Za-z0-9+/]{64}\n)*[A-Za-z0-9+/]{0,63}\n)")
_IDENTITY_PREFIX = "age-secret-key-"
_RECIPIENT_PREFIX = "age"
_BECH32_DIGITS = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_BECH32_GENERATOR = (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)


def generate_identity() -> str:
    return _bech32(_IDENTITY_PREFIX, os.urandom(32)).upper()


def derive_identity(identity: str, purpose: bytes) -> str:
    """Another identity, whose public half cannot be told from the first one's."""
    secret = _derive(_private_key(identity).private_bytes_raw(), b"", purpose)
    return _bech32(_IDENTITY_PREFIX, secret).upper()


def recipient_of(identity: str) -> str:
    """The public half of an identity. Raises ValueError if it is not one."""
    return _bech32(_RECIPIENT_PREFIX, _private_key(identity).public_key().public_bytes_raw())


def encrypted_size(plain_size: int) -> int:
    """The exact number of bytes that an Encryptor writes for `plain_size` bytes."""
    chunks = max(1, -(-plain_size // CHUNK))
    return _OUR_HEADER + _NONCE + plain_size + chunks * _TAG


def encrypt(recipient: str, data: bytes) -> bytes:
    sealed = io.BytesIO()
    encryptor = Encryptor(recipient, sealed.write)
    encryptor.write(data)
    encryptor.close()
    return sealed.getvalue()


def decrypt(identity: str, data: bytes) -> bytes:
    return Decryptor(identity, io.BytesIO(data).read).read()


class Encryptor:
    """Encrypts to `write`, which must take all it is given. Until `close`, nothing can open it."""

    def __init__(self, recipient: str, write: Callable[[bytes], object]) -> None:
        file_key, nonce = os.urandom(16), os.urandom(_NONCE)
        write(_make_header(recipient, file_key) + nonce)
        self._write = write
        self._cipher = ChaCha20Poly1305(_derive(file_key, nonce, b"payload"))
        self._count = 0
        self._pending = bytearray()
        self._closed = False

    def write(self, data: bytes) -> None:
        if self._closed:
            raise ValueError("the encrypted stream is already closed")
        # A full chunk waits until more data shows that it is not the last.
        room = CHUNK - len(self._pending)
        if len(data) <= room:
            self._pending += data
            return
        view = memoryview(data)
        self._pending += view[:room]
        self._seal(self._pending, last=False)
        while len(view) - room > CHUNK:
            self._seal(view[room : room + CHUNK], last=False)
            room += CHUNK
        self._pending = bytearray(view[room:])

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._seal(self._pending, last=True)

    def _seal(self, chunk: bytearray | memoryview, *, last: bool) -> None:
        nonce = _chunk_nonce(self._count, last)
        self._count += 1
        self._write(self._cipher.encrypt(nonce, chunk, None))


class Decryptor:
    """Decrypts from `read`. Only a read that comes up short shows that the stream is whole."""

    def __init__(self, identity: str, read: Callable[[int], bytes]) -> None:
        try:
            key = _private_key(identity)
        except ValueError as error:
            raise EvidenceError(f"cannot decrypt: {error}") from None
        file_key = _open_header(key, read)
        nonce = _read_fully(read, _NONCE)
        if len(nonce) < _NONCE:
            raise EvidenceError("the encrypted data is cut short")
        self._read = read
        self._cipher = ChaCha20Poly1305(_derive(file_key, nonce, b"payload"))
        self._count = 0
        self._plain = b""
        self._offset = 0
        self._ended = False
        self._failed = False

    def read(self, n: int = -1) -> bytes:
        """The next `n` bytes, or with a negative `n` all that remain."""
        if self._failed:
            raise EvidenceError("the encrypted data has already failed to open")
        parts = []
        while n:
            if self._offset == len(self._plain):
                if self._ended:
                    break
                self._advance()
            part = self._plain[self._offset : self._offset + n if n > 0 else None]
            self._offset += len(part)
            n -= len(part)
            parts.append(part)
        return b"".join(parts)

    def _advance(self) -> None:
        self._failed = True  # stays set if anything below raises, so no caller can read past it
        sealed = _read_fully(self._read, CHUNK + _TAG)
        plain = self._open(sealed, last=False) if len(sealed) == CHUNK + _TAG else None
        if plain is None:
            plain = self._open(sealed, last=True)
            if plain is None or (self._count and not plain):
                raise EvidenceError("the encrypted data was changed or cut short")
            if self._read(1):
                raise EvidenceError("the encrypted data has extra bytes after its end")
            self._ended = True
        self._count += 1
        self._plain, self._offset = plain, 0
        self._failed = False

    def _open(self, sealed: bytes, *, last: bool) -> bytes | None:
        try:
            return self._cipher.decrypt(_chunk_nonce(self._count, last), sealed, None)
        except InvalidTag:
            return None


def _chunk_nonce(count: int, last: bool) -> bytes:
    return (count << 8 | last).to_bytes(12)


def _derive(secret: bytes, salt: bytes, label: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, label).derive(secret)


def _read_fully(read: Callable[[int], bytes], size: int) -> bytes:
    data = read(size)
    while len(data) < size and (more := read(size - len(data))):
        data += more
    return data


def _make_header(recipient: str, file_key: bytes) -> bytes:
    share, public, secret = _share_secret(recipient)
    wrapped = _wrapper(secret, share, public).encrypt(bytes(12), file_key, None)
    covered = MAGIC + b"-> X25519 %s\n%s\n---" % (_base64(share), _base64(wrapped))
    return covered + _mac_ending(file_key, covered)


def _open_header(key: X25519PrivateKey, read: Callable[[int], bytes]) -> bytes:
    """Read the header and return the file key."""
    stanzas = _read_stanzas(read)
    file_keys = [_unwrap(key, share, wrapped) for share, wrapped in _x25519_stanzas(stanzas)]
    file_key = next(filter(None, file_keys), None)
    if file_key is None:
        raise EvidenceError("the data is not encrypted to this key, or its header was changed")
    expected = _mac_ending(file_key, MAGIC + stanzas + b"---")
    if not hmac.compare_digest(_read_fully(read, len(expected)), expected):
        raise EvidenceError("the age header was changed or cut short")
    return file_key


def _read_stanzas(read: Callable[[int], bytes]) -> bytes:
    """Read up to the header's `---`, a byte at a time so as to take nothing that follows."""
    if _read_fully(read, len(MAGIC)) != MAGIC:
        raise EvidenceError("the data is not in the age v1 format")
    text = bytearray()
    while not text.endswith(b"\n---"):
        if len(text) >= MAX_HEADER:
            raise EvidenceError(f"the age header is longer than {MAX_HEADER} bytes")
        if not (byte := read(1)):
            raise EvidenceError("the age header is cut short")
        text += byte
    return bytes(text[:-3])


def _x25519_stanzas(text: bytes) -> list[tuple[bytes, bytes]]:
    """The ephemeral share and the wrapped file key of each X25519 recipient."""
    found = []
    position = 0
    while position < len(text):
        stanza = _STANZA.match(text, position)
        if stanza is None:
            raise EvidenceError("the age header is malformed")
        position = stanza.end()
        kind, *arguments = stanza[1].split(b" ")
        body = _from_base64(stanza[2].replace(b"\n", b""))
        if kind == b"scrypt":
            raise EvidenceError("the data is encrypted to a passphrase, which is not supported")
        if kind == b"X25519":
            shares = [_from_base64(argument) for argument in arguments]
            if [len(part) for part in (*shares, body)] != [32, 32]:
                raise EvidenceError("the age header has a malformed X25519 recipient")
            found.append((shares[0], body))
    return found


def _share_secret(recipient: str) -> tuple[bytes, bytes, bytes]:
    """A fresh ephemeral share, the recipient's raw key, and the secret that they agree on."""
    public = _from_bech32(_RECIPIENT_PREFIX, recipient)
    if public is None:
        raise ValueError("not an age recipient (age1...); check that it was copied whole")
    ephemeral = X25519PrivateKey.generate()
    try:
        secret = ephemeral.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise ValueError("this age recipient is a weak key that would hide nothing") from None
    return ephemeral.public_key().public_bytes_raw(), public, secret


def _unwrap(key: X25519PrivateKey, share: bytes, wrapped: bytes) -> bytes | None:
    try:
        secret = key.exchange(X25519PublicKey.from_public_bytes(share))
    except ValueError:
        raise EvidenceError("the age header holds a weak ephemeral key") from None
    wrapper = _wrapper(secret, share, key.public_key().public_bytes_raw())
    try:
        return wrapper.decrypt(bytes(12), wrapped, None)
    except InvalidTag:
        return None


def _wrapper(secret: bytes, share: bytes, public: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(_derive(secret, share + public, b"age-encryption.org/v1/X25519"))


def _mac_ending(file_key: bytes, covered: bytes) -> bytes:
    mac = hmac.digest(_derive(file_key, b"", b"header"), covered, hashlib.sha256)
    return b" %s\n" % _base64(mac)


def _base64(data: bytes) -> bytes:
    return base64.b64encode(data).rstrip(b"=")


def _from_base64(text: bytes) -> bytes:
    try:
        data = base64.b64decode(text + b"=" * (-len(text) % 4))
    except ValueError:
        data = None
    if data is None or _base64(data) != text:
        raise EvidenceError("the age header holds malformed base64")
    return data


def _private_key(identity: str) -> X25519PrivateKey:
    raw = _from_bech32(_IDENTITY_PREFIX, identity.lower())
    if raw is None or not (identity.isascii() and identity.isupper()):
        raise ValueError("not an age identity (AGE-SECRET-KEY-1...)")  # never echo a secret
    return X25519PrivateKey.from_private_bytes(raw)


def _bech32(prefix: str, key: bytes) -> str:
    """A 32-byte key in Bech32 (BIP 173): 52 digits of five bits, then six of checksum."""
    number = int.from_bytes(key) << 4
    digits = [number >> shift & 31 for shift in range(255, -1, -5)]
    expanded = [ord(c) >> 5 for c in prefix] + [0] + [ord(c) & 31 for c in prefix]
    check = 1
    for digit in expanded + digits + [0] * 6:
        top, check = check >> 25, (check & 0x1FFFFFF) << 5 ^ digit
        for bit, term in enumerate(_BECH32_GENERATOR):
            if top >> bit & 1:
                check ^= term
    digits += [(check ^ 1) >> shift & 31 for shift in range(25, -1, -5)]
    return prefix + "1" + "".join(_BECH32_DIGITS[digit] for digit in digits)


def _from_bech32(prefix: str, text: str) -> bytes | None:
    number = 0
    for character in text[len(prefix) + 1 :][:52]:
        number = number << 5 | _BECH32_DIGITS.find(character) & 31
    key = (number >> 4).to_bytes(32)
    # Encoding it again checks prefix, alphabet, length, padding and checksum at once.
    return key if _bech32(prefix, key) == text else None
