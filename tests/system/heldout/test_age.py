import base64
import io
import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.crypto import age
from heldout.errors import EvidenceError
from heldout_images import tools

IDENTITY = age.generate_identity()
RECIPIENT = age.recipient_of(IDENTITY)
CHUNK = age.CHUNK
SIZES = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK + 5]
PAYLOAD = age.encrypted_size(0) - 16  # where the first chunk starts


def plain(size):
    return random.Random(size).randbytes(size)


@pytest.fixture(scope="module")
def real_age():
    program = tools.program("age", "age")

    def run(*arguments, data):
        done = subprocess.run([program, *arguments], input=data, capture_output=True, check=True)
        return done.stdout

    return run


@pytest.mark.parametrize("size", SIZES)
def test_age_opens_ours(real_age, tmp_path, size):
    (tmp_path / "key").write_text(IDENTITY + "\n")
    sealed = age.encrypt(RECIPIENT, plain(size))
    assert len(sealed) == age.encrypted_size(size)
    assert real_age("-d", "-i", tmp_path / "key", data=sealed) == plain(size)


@pytest.mark.parametrize("size", SIZES)
def test_we_open_ages_among_other_recipients(real_age, size):
    other = age.recipient_of(age.generate_identity())
    sealed = real_age("-r", other, "-r", RECIPIENT, data=plain(size))
    assert age.decrypt(IDENTITY, sealed) == plain(size)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from(SIZES) | st.integers(0, 2 * CHUNK), max_size=5),
    st.integers(500, 3 * CHUNK),
    st.integers(100, 2 * CHUNK),
)
def test_any_division_into_writes_and_reads(writes, step, most):
    sealed = io.BytesIO()
    encryptor = age.Encryptor(RECIPIENT, sealed.write)
    for size in writes:
        encryptor.write(plain(size))
    encryptor.close()
    assert sealed.tell() == age.encrypted_size(sum(writes))
    sealed.seek(0)
    decryptor = age.Decryptor(IDENTITY, lambda n: sealed.read(min(n, most)))
    whole = b"".join(map(plain, writes))
    for start in range(0, len(whole) + 2 * step, step):
        assert decryptor.read(step) == whole[start : start + step]


def test_every_changed_byte_and_every_cut_is_refused():
    sealed = age.encrypt(RECIPIENT, b"held out")
    for at in range(len(sealed)):
        changed = [sealed[:at] + bytes([sealed[at] ^ bit]) + sealed[at + 1 :] for bit in (1, 128)]
        for bad in [*changed, sealed[:at]]:
            with pytest.raises(EvidenceError):
                age.decrypt(IDENTITY, bad)


@pytest.mark.parametrize("size", SIZES)
def test_an_appended_byte_is_refused(size):
    with pytest.raises(EvidenceError, match=r"extra bytes|changed"):
        age.decrypt(IDENTITY, age.encrypt(RECIPIENT, plain(size)) + b"\0")


def test_a_cut_between_chunks_is_no_end():
    sealed = age.encrypt(RECIPIENT, plain(2 * CHUNK))[: PAYLOAD + CHUNK + 16]
    with pytest.raises(EvidenceError, match="cut short"):
        age.decrypt(IDENTITY, sealed)


def test_swapped_chunks_are_refused():
    sealed = age.encrypt(RECIPIENT, plain(2 * CHUNK + 1))
    second, third = PAYLOAD + CHUNK + 16, PAYLOAD + 2 * (CHUNK + 16)
    swapped = sealed[:PAYLOAD] + sealed[second:third] + sealed[PAYLOAD:second] + sealed[third:]
    with pytest.raises(EvidenceError, match="changed"):
        age.decrypt(IDENTITY, swapped)


def test_an_empty_last_chunk_after_data_is_refused():
    sealed = io.BytesIO()
    encryptor = age.Encryptor(RECIPIENT, sealed.write)
    encryptor._seal(bytearray(CHUNK), last=False)
    encryptor.close()
    with pytest.raises(EvidenceError, match="changed"):
        age.decrypt(IDENTITY, sealed.getvalue())


def test_no_read_succeeds_after_a_failure():
    sealed = age.encrypt(RECIPIENT, b"held out")
    junk_first = sealed[:PAYLOAD] + bytes(CHUNK + 16) + sealed[PAYLOAD:]
    decryptor = age.Decryptor(IDENTITY, io.BytesIO(junk_first).read)
    for reason in ("changed", "already failed"):
        with pytest.raises(EvidenceError, match=reason):
            decryptor.read(8)


def test_a_closed_stream_takes_no_more():
    sealed = io.BytesIO()
    encryptor = age.Encryptor(RECIPIENT, sealed.write)
    encryptor.close()
    encryptor.close()
    with pytest.raises(ValueError, match="closed"):
        encryptor.write(b"late")
    assert age.decrypt(IDENTITY, sealed.getvalue()) == b""


def test_another_key_is_refused():
    with pytest.raises(EvidenceError, match="not encrypted to this key"):
        age.decrypt(age.generate_identity(), age.encrypt(RECIPIENT, b"held out"))


ZEROS = base64.b64encode(bytes(32)).rstrip(b"=")


@pytest.mark.parametrize(
    ("stanza", "reason"),
    [
        (b"-> other a b\nAAAA\n", "header was changed or cut"),
        (b"-> scrypt AAAA 10\nAAAA\n", "passphrase"),
        (b"-> X25519 %s\n%s\n" % (ZEROS, ZEROS), "weak"),
        (b"-> X25519 %s %s\n%s\n" % (ZEROS, ZEROS, ZEROS), "malformed X25519"),
        (b"-> X25519 AAAA\n%s\n" % ZEROS, "malformed X25519"),
        (b"-> other\nAB\n", "malformed base64"),
        (b"-> other\n", "header is malformed"),
        (b"-> other\n\n" * 2000, "longer than"),
    ],
    ids=range(8),
)
def test_an_added_stanza_is_refused(stanza, reason):
    version, rest = age.encrypt(RECIPIENT, b"held out").split(b"\n", 1)
    with pytest.raises(EvidenceError, match=reason):
        age.decrypt(IDENTITY, version + b"\n" + stanza + rest)


def mistyped(text):
    return text[:20] + ("3" if text[20] == "2" else "2") + text[21:]


@pytest.mark.parametrize(
    "recipient",
    [
        "",
        RECIPIENT[:-1],
        RECIPIENT + "\n",
        RECIPIENT.upper(),
        mistyped(RECIPIENT),
        IDENTITY,
        age._bech32("age", bytes(32)),
    ],
    ids=["empty", "short", "newline", "upper", "typo", "identity", "low order"],
)
def test_bad_recipients(recipient):
    with pytest.raises(ValueError, match="age recipient"):
        age.encrypt(recipient, b"")


@pytest.mark.parametrize(
    "identity", [RECIPIENT, IDENTITY.lower(), mistyped(IDENTITY)], ids=["public", "lower", "typo"]
)
def test_a_bad_identity_is_refused_and_not_echoed(identity):
    with pytest.raises(ValueError, match="not an age identity"):
        age.recipient_of(identity)
    with pytest.raises(EvidenceError, match="not an age identity") as refusal:
        age.decrypt(identity, age.encrypt(RECIPIENT, b""))
    assert identity[-20:] not in str(refusal.value)
