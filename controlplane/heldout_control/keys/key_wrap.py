"""Wraps a key for the job that asked, and for its node's TPM if it showed one."""

import base64

from heldout.crypto import age
from heldout.formats.exchange import Exchange
from heldout.verdict.chain import Evidence


def wrapped(key: str, e: Evidence, exchange: Exchange) -> tuple[str, str | None]:
    """Return the key as an answer carries it, and the release's `tpm_challenge`.

    A TPM is used even if this broker does not trust its maker, since an auditor may.
    """
    data, challenge = age.encrypt(e.asked(exchange).body.recipient, key.encode()), None
    attested = e.attested.get(exchange.input)
    if attested and attested.tpm:
        from heldout.tpm import wrapping

        data, challenge = wrapping.wrap(data, attested.tpm.endorsement.key, attested.tpm.key.name)
    return base64.b64encode(data).decode(), challenge
