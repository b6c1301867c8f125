"""Ledger checkpoints (https://c2sp.org/tlog-checkpoint) as notes signed with Ed25519.

    ORIGIN
    SIZE
    BASE64(ROOT)

    — NAME BASE64(KEY-ID SIGNATURE)

The signature (https://c2sp.org/signed-note) covers the first three lines, and our key's name is
the origin. We write no extension lines and accept none. A witness adds a line of its own, whose
signature begins with a time (https://c2sp.org/tlog-cosignature).
"""

import base64
import hashlib
import re
from dataclasses import dataclass

from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.crypto.merkle import HASH_SIZE
from heldout.errors import EvidenceError

MAX_NOTE = 64 * 1024

_NAME = r"[^\s+\x00-\x1f\x7f]+"
_BODY = re.compile(rf"({_NAME})\n(0|[1-9][0-9]{{0,19}})\n(\S+)\n")
_SIGNATURE = re.compile(rf"— ({_NAME}) (\S+)")
_ED25519 = b"\x01"
_COSIGNATURE = b"\x04"
_KEY_ID_SIZE = 4


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    def __post_init__(self) -> None:
        if not re.fullmatch(_NAME, self.origin):
            raise ValueError("an origin is not empty and has no space, '+' or control character")
        if not 0 <= self.size < 2**64:
            raise ValueError("a tree's size is a 64-bit count")
        if len(self.root) != HASH_SIZE:
            raise ValueError(f"a root hash has {HASH_SIZE} bytes")


def sign_checkpoint(checkpoint: Checkpoint, key: PrivateKey) -> bytes:
    body = f"{checkpoint.origin}\n{checkpoint.size}\n{_base64(checkpoint.root)}\n"
    signature = _key_id(checkpoint.origin, key.public) + key.sign(body.encode())
    return f"{body}\n— {checkpoint.origin} {_base64(signature)}\n".encode()


def open_checkpoint(data: bytes, origin: str, key: PublicKey) -> Checkpoint:
    """The checkpoint in `data`, if `key` signed it for the ledger named `origin`."""
    if len(data) > MAX_NOTE:
        raise EvidenceError(f"the checkpoint is longer than {MAX_NOTE} bytes")
    try:
        checkpoint = _read_body(_signed_body(data.decode(), origin, key))
    except ValueError as error:
        raise EvidenceError(f"the checkpoint is malformed: {error}") from None
    if checkpoint.origin != origin:
        raise EvidenceError(
            f"the checkpoint is of the ledger {checkpoint.origin!r}, not {origin!r}"
        )
    return checkpoint


def cosignature(opened: bytes, name: str, key: PrivateKey, time: int) -> bytes:
    """The line that a witness appends to a checkpoint that `open_checkpoint` accepted."""
    body, _ = _signatures(opened.decode(), name, b"")
    signed = time.to_bytes(8) + key.sign(_cosigned(body, time))
    return f"— {name} {_base64(_key_id(name, key.public, _COSIGNATURE) + signed)}\n".encode()


def is_cosigned(opened: bytes, name: str, key: PublicKey) -> bool:
    return bool(cosigned_at(opened, name, key))


def cosigned_at(opened: bytes, name: str, key: PublicKey) -> list[int]:
    """The time of each of one witness's cosignatures. Raises EvidenceError for a false one."""
    body, theirs = _signatures(opened.decode(), name, _key_id(name, key, _COSIGNATURE))
    if not all(key.verifies(s[8:], _cosigned(body, int.from_bytes(s[:8]))) for s in theirs):
        raise EvidenceError(f"the cosignature of {name} does not match the checkpoint")
    return [int.from_bytes(signature[:8]) for signature in theirs]


def _cosigned(body: str, time: int) -> bytes:
    return f"cosignature/v1\ntime {time}\n{body}".encode()


def _signatures(note: str, name: str, key_id: bytes) -> tuple[str, list[bytes]]:
    """The text, and one key's signatures of it."""
    text, blank_line, signatures = note.rpartition("\n\n")
    if not blank_line or not signatures.endswith("\n"):
        raise ValueError("it does not end in signature lines")
    lines = map(_read_signature, signatures[:-1].split("\n"))
    return text + "\n", [signature for who, signature in lines if who == (name, key_id)]


def _signed_body(note: str, name: str, key: PublicKey) -> str:
    body, ours = _signatures(note, name, _key_id(name, key))
    if not ours:
        raise EvidenceError(f"the checkpoint is not signed by the trusted key of {name!r}")
    if len(ours) > 1:
        raise ValueError("the ledger's signature is repeated")
    if not key.verifies(ours[0], body.encode()):
        raise EvidenceError("the checkpoint's signature does not match its text")
    return body


def _read_signature(line: str) -> tuple[tuple[str, bytes], bytes]:
    """The signer (name and key id) and the signature."""
    match = _SIGNATURE.fullmatch(line)
    if match is None or len(raw := _from_base64(match[2])) <= _KEY_ID_SIZE:
        raise ValueError("a line after the text is not a signature")
    return (match[1], raw[:_KEY_ID_SIZE]), raw[_KEY_ID_SIZE:]


def _read_body(body: str) -> Checkpoint:
    match = _BODY.fullmatch(body)
    if match is None:
        raise ValueError("its text is not an origin, a size and a root hash")
    return Checkpoint(match[1], int(match[2]), _from_base64(match[3]))


def _key_id(name: str, key: PublicKey, kind: bytes = _ED25519) -> bytes:
    return hashlib.sha256(name.encode() + b"\n" + kind + key.raw).digest()[:_KEY_ID_SIZE]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _from_base64(text: str) -> bytes:
    data = base64.b64decode(text)
    if _base64(data) != text:
        raise ValueError("its base64 is not canonical")
    return data
