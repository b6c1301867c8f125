import base64
import hashlib

import pytest

from heldout.crypto.keys import PrivateKey
from heldout.crypto.signed_note import Checkpoint, open_checkpoint, sign_checkpoint
from heldout.errors import EvidenceError

KEY = PrivateKey.generate()
ORIGIN = "ledger.example/one"
CHECKPOINT = Checkpoint(ORIGIN, 12, bytes(range(32)))
NOTE = sign_checkpoint(CHECKPOINT, KEY)
ROOT = base64.b64encode(CHECKPOINT.root).decode()
BODY = f"{ORIGIN}\n12\n{ROOT}\n"


def signature_line(body, name=ORIGIN, key=KEY):
    key_id = hashlib.sha256(name.encode() + b"\n\x01" + key.public.raw).digest()[:4]
    return f"— {name} ".encode() + base64.b64encode(key_id + key.sign(body.encode())) + b"\n"


def signed(body):
    return body.encode() + b"\n" + signature_line(body)


def opened(data):
    return open_checkpoint(data, ORIGIN, KEY.public)


def test_the_format():
    assert signed(BODY) == NOTE
    assert opened(NOTE) == CHECKPOINT


def test_unknown_signers_are_ignored():
    stranger = PrivateKey.generate()
    witness = signature_line(BODY, "witness.example", stranger)
    namesake = signature_line(BODY, ORIGIN, stranger)
    assert opened(BODY.encode() + b"\n" + witness + signature_line(BODY) + namesake) == CHECKPOINT
    with pytest.raises(EvidenceError, match="not signed by the trusted key"):
        opened(BODY.encode() + b"\n" + witness + namesake)


def test_every_changed_added_or_removed_byte_fails():
    for at in range(len(NOTE)):
        head, tail = NOTE[:at], NOTE[at + 1 :]
        flipped = [head + bytes([NOTE[at] ^ 1 << bit]) + tail for bit in range(8)]
        added = [head + byte + NOTE[at:] for byte in (b"\n", b"\r", b" ", b"=", b"0")]
        for bad in [*flipped, *added, head, head + tail]:
            with pytest.raises(EvidenceError):
                opened(bad)
    for byte in range(256):
        with pytest.raises(EvidenceError, match="malformed"):
            opened(NOTE + bytes([byte]))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"other.example\n12\n{ROOT}\n", "of the ledger 'other.example'"),
        (f"{ORIGIN}\n012\n{ROOT}\n", "not an origin, a size and a root"),
        (f"{ORIGIN}\n+12\n{ROOT}\n", "not an origin, a size and a root"),
        (f"{ORIGIN}\n1\u0662\n{ROOT}\n", "not an origin, a size and a root"),
        (BODY + "extension\n", "not an origin, a size and a root"),
        (f"{ORIGIN}\n{2**64}\n{ROOT}\n", "64-bit"),
        (f"{ORIGIN}\n12\nAAAA\n", "32 bytes"),
        (f"{ORIGIN}\n12\n{ROOT[:-2]}9=\n", "not canonical"),
    ],
)
def test_a_good_signature_does_not_excuse_a_bad_text(body, reason):
    with pytest.raises(EvidenceError, match=reason):
        opened(signed(body))


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (signature_line(BODY), "repeated"),
        ("— witness AAAA\n".encode(), "not a signature"),
        ("— wit+ness AAAAAAAA\n".encode(), "not a signature"),
        ("— witness AAAAAAAA\n".encode() * 4000, "longer than"),
    ],
    ids=["repeated", "short", "name", "long"],
)
def test_bad_signature_lines(extra, reason):
    with pytest.raises(EvidenceError, match=reason):
        opened(NOTE + extra)


@pytest.mark.parametrize("origin", ["", "two words", "two\nlines", "a+b"])
def test_an_origin_must_be_a_key_name(origin):
    with pytest.raises(ValueError, match="an origin"):
        Checkpoint(origin, 0, bytes(32))
