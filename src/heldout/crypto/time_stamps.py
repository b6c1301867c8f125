"""RFC 3161 time stamps, through rfc3161-client."""

import math
from collections.abc import Sequence

from cryptography import x509
from rfc3161_client import (
    HashAlgorithm,
    TimestampRequestBuilder,
    VerifierBuilder,
    decode_timestamp_response,
)

from heldout.errors import EvidenceError

MOST_BYTES = 64 << 10


def request(message: bytes) -> bytes:
    """A request for a stamp on this message, and for the authority's certificate."""
    builder = TimestampRequestBuilder().data(message).hash_algorithm(HashAlgorithm.SHA256)
    return builder.cert_request(cert_request=True).build().as_bytes()


def time_of(reply: bytes, message: bytes, roots: Sequence[bytes]) -> int | None:
    """The latest Unix time that a stamp allows, or None if it is of no authority under `roots`.

    Raises EvidenceError for one that is malformed, or that names one of them and does not verify.
    """
    try:
        if len(reply) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES} bytes")
        stamp, trusted = (
            decode_timestamp_response(reply),
            [*map(x509.load_der_x509_certificate, roots)],
        )
        carried = map(x509.load_der_x509_certificate, stamp.signed_data.certificates)
        issuers = {c.issuer for c in carried} | {s.issuer for s in stamp.signed_data.signer_infos}
        if not (named := [root for root in trusted if root.subject in issuers]):
            return None
        VerifierBuilder(roots=named).build().verify_message(stamp, message)
        info = stamp.tst_info
        within = info.accuracy and (info.accuracy.seconds or 0) + 1
        return math.ceil(info.gen_time.timestamp()) + (within or 0)
    except Exception as error:  # the library documents no one type for bytes that are malformed
        raise EvidenceError(f"it does not verify ({str(error)[:200]})") from None
