"""Envelopes, statements, keys and JSON: one meaning, or an EvidenceError."""

import base64
import json

import pytest
import rfc8785
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from securesystemslib.dsse import Envelope

from forge import KEYS, OTHER, changed
from heldout import statements
from heldout.audit.signatures import Remembering
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import MAX_DEPTH, canonical, read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.node import Denial, Release
from heldout.formats.record import Summary

KEY = KEYS["broker"]
BODY = Release(request=OTHER, plan=OTHER, terms=OTHER, number=1, time=0)
ENVELOPE = statements.sign(KEY, BODY)
PAYLOAD = dsse.split(ENVELOPE)[0]


def opened(envelope, kind=Release):
    return statements.verified(kind, envelope, [KEYS["stranger"].public, KEY.public])


def signed(payload, encode=base64.b64encode):
    """Any bytes, signed as another program would sign them."""
    signature = KEY.sign(Envelope(payload, dsse.PAYLOAD_TYPE, {}).pae())
    signatures = [{"keyid": KEY.public.id, "sig": encode(signature).decode()}]
    fields = {"payload": encode(payload).decode(), "signatures": signatures}
    return json.dumps({"payloadType": dsse.PAYLOAD_TYPE, **fields}, indent=1).encode()


def test_a_statement_comes_back_with_its_signer_and_digest():
    assert opened(ENVELOPE) == statements.Signed(BODY, KEY.public, sha256(ENVELOPE))


def test_url_safe_base64_is_read():
    envelope = signed(b"\xff" * 9, base64.urlsafe_b64encode)
    assert b"____" in envelope
    assert dsse.verify(envelope, [KEY.public]) == (b"\xff" * 9, KEY.public)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("does not match", {"payload": base64.b64encode(PAYLOAD + b" ").decode()}),
        ("does not match", {"signatures.0.sig": ""}),
        ("does not match", {"signatures.0.keyid": KEYS["stranger"].public.id}),
        ("not trusted", {"signatures.0.keyid": KEYS["operator"].public.id}),
        ("invalid base64", {"payload": lambda text: text + "\n"}),
        ("invalid base64", {"signatures.0.sig": "é"}),
        ("not a DSSE envelope", {"payloadType": "text/plain"}),
        ("not a DSSE envelope", {"payload": 1}),
        ("not a DSSE envelope", {"signatures": []}),
        ("not a DSSE envelope", {"signatures": lambda one: one * 2}),
        ("not a DSSE envelope", {"more": 1}),
        ("not a DSSE envelope", {"signatures.0.more": 1}),
        ("larger than", {"payload": "A" * dsse.MAX_ENVELOPE_BYTES}),
    ],
)
def test_a_bad_envelope(words, change):
    with pytest.raises(EvidenceError, match=words):
        opened(canonical(changed(json.loads(ENVELOPE), change)))


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("its type is", {"predicateType": "urn:heldout:release:v3"}),
        ("not those of its content", {"_type": "https://in-toto.io/Statement/v0.1"}),
        ("not those of its content", {"subject.0.digest.sha256": "0" * 64}),
        ("not those of its content", {"more": 1}),
        ("Release", lambda statement: statement.pop("predicate")),
        *[("number", {"predicate.number": n}) for n in (True, "1", 1.0, 0, 2**53, None)],
        ("plan", {"predicate.plan": OTHER + "\n"}),
        ("plan", {"predicate.plan": "\ud800"}),
        ("unicode|Extra", {"predicate.\ud800": 1}),
    ],
)
def test_a_bad_statement_under_a_good_signature(words, change):
    with pytest.raises(EvidenceError, match=words):
        opened(signed(json.dumps(changed(json.loads(PAYLOAD), change)).encode()))


def test_one_kind_of_statement_does_not_pass_for_another():
    for envelope in (ENVELOPE, signed(b"[]")):
        with pytest.raises(EvidenceError, match="its type is"):
            opened(envelope, Denial)


@pytest.mark.parametrize("metrics", [b'{"a": 1e999}', b'{"a": %d}' % 10**400, b'{"\\ud800": 1}'])
def test_a_metric_that_has_no_canonical_form_is_refused(metrics):
    fields = dict.fromkeys(Summary.model_fields)
    fields |= {"outcome": "failed", "detail": "", "images": {}, "probes": []}
    with pytest.raises(EvidenceError, match="metrics"):
        Summary.parse(fields | {"metrics": read_json(metrics)})


def nested(depth):
    return b"[" * depth + b"]" * depth


BAD_JSON = {
    "repeated key": b'{"a": 1, "a": 1}',
    "NaN": b"NaN",
    "not UTF-8": b'"\xff"',
    "byte order mark": b"\xef\xbb\xbf1",
    "two values": b"1 1",
    "long number": b"1" * 5000,
    "deep": nested(MAX_DEPTH + 1),
    "deep tables": b'{"a":' * (MAX_DEPTH + 1) + b"1" + b"}" * (MAX_DEPTH + 1),
    "deeper than the stack": nested(100_000),
}


@pytest.mark.parametrize("name", BAD_JSON)
def test_json_with_no_single_meaning_is_refused(name):
    with pytest.raises(EvidenceError, match="JSON"):
        read_json(BAD_JSON[name])


def test_json_at_the_depth_limit_is_read():
    assert canonical(read_json(nested(MAX_DEPTH))) == nested(MAX_DEPTH)


@pytest.mark.parametrize(
    "value",
    [
        "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10100)])),
        {chr(code): [code, -code, None, True, {}, []] for code in reversed(range(128))},
        {"a": [{"\uffff": 1, "\U00010000": 2}]},  # UTF-16 sorts these the other way round
        {"a": [1.0, 1e21, 1e-7, -0.0]},
        [2**53 - 1, 1 - 2**53],
    ],
    ids=["text", "plain keys", "other keys", "floats", "integers"],
)
def test_canonical_json_is_the_standards(value):
    assert canonical(value) == rfc8785.dumps(value)


@pytest.mark.parametrize("value", [2**53, -(2**53), {1: 1}, "\ud800", float("nan"), b""])
def test_a_value_with_no_canonical_form_is_not_written(value):
    with pytest.raises(ValueError):
        canonical({"a": [value]})


def test_an_audit_reuses_an_answer_only_for_the_same_kind_bytes_and_keys():
    verified = Remembering()
    assert verified(Release, ENVELOPE, [KEY.public]) is verified(Release, ENVELOPE, [KEY.public])
    other = base64.b64encode(PAYLOAD.replace(b'"number":1', b'"number":2'))
    with pytest.raises(EvidenceError, match="does not match"):
        verified(Release, ENVELOPE.replace(base64.b64encode(PAYLOAD), other), [KEY.public])
    with pytest.raises(EvidenceError, match="not trusted"):
        verified(Release, ENVELOPE, [KEYS["stranger"].public])
    with pytest.raises(EvidenceError, match="its type"):
        verified(Denial, ENVELOPE, [KEY.public])
    large = ENVELOPE + b" " * 10_000
    assert verified(Release, large, [KEY.public]) is not verified(Release, large, [KEY.public])


def test_a_public_key_has_one_spelling():
    text = KEY.public.text
    assert PublicKey.from_text(text) == PrivateKey.from_pem(KEY.pem()).public
    for bad in ("", text.split()[1], text[:-4], text.replace("AAAAC3", "AAAAC4")):
        with pytest.raises(ValueError, match="not a key"):
            PublicKey.from_text(bad)


def test_only_an_ed25519_private_key_is_read():
    other = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    for data in (other, KEY.public.pem(), b""):
        with pytest.raises(ValueError, match="Ed25519"):
            PrivateKey.from_pem(data)
