"""In-toto statements (v1) in DSSE envelopes, with one Ed25519 signature.

The predicate type is `urn:heldout:KIND:vVERSION`. Prolog and epilog sign with this module, so it
stays free of pydantic.
"""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import canonical, read_json
from heldout.errors import EvidenceError

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_ENVELOPE_BYTES = 1 << 20


def predicate_type(kind: str, version: int) -> str:
    return f"urn:heldout:{kind}:v{version}"


def statement(
    kind: str, subjects: Mapping[str, str], predicate: Any, version: int = 1
) -> dict[str, Any]:
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": n, "digest": {"sha256": d}} for n, d in sorted(subjects.items())],
        "predicateType": predicate_type(kind, version),
        "predicate": predicate,
    }


def sign(key: PrivateKey, content: Mapping[str, Any]) -> bytes:
    payload = canonical(content)
    signature = base64.b64encode(key.sign(signed_bytes(payload))).decode()
    return canonical(
        {
            "payloadType": PAYLOAD_TYPE,
            "payload": base64.b64encode(payload).decode(),
            "signatures": [{"keyid": key.public.id, "sig": signature}],
        }
    )


def verify(envelope: bytes, keys: Iterable[PublicKey]) -> tuple[bytes, PublicKey]:
    """The payload, and which of `keys` signed it."""
    payload, key_id, signature = split(envelope)
    for key in keys:
        if key.id == key_id:
            if not key.verifies(signature, signed_bytes(payload)):
                raise EvidenceError("the signature does not match the content")
            return payload, key
    raise EvidenceError(f"signed by {key_id[:60]!r}, a key that is not trusted for this")


def split(envelope: bytes) -> tuple[bytes, str, bytes]:
    """Payload, key id and signature, none of them verified."""
    if len(envelope) > MAX_ENVELOPE_BYTES:
        raise EvidenceError(f"larger than {MAX_ENVELOPE_BYTES} bytes")
    match read_json(envelope):
        case {
            "payloadType": str(payload_type),
            "payload": str(payload),
            "signatures": [{"keyid": str(key_id), "sig": str(signature), **in_signature}],
            **in_envelope,
        } if payload_type == PAYLOAD_TYPE and not in_signature and not in_envelope:
            return _decode(payload), key_id, _decode(signature)
    raise EvidenceError("not a DSSE envelope with one signature around an in-toto statement")


def _decode(text: str) -> bytes:
    # DSSE admits both alphabets.
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise EvidenceError("the envelope holds invalid base64") from None


def signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)
