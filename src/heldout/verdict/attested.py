"""Opens what a key request carries of its node's hardware, and ties it to the prolog.

Everything here must hold whoever is trusted. Whether the TPM's maker or the boot is one that the
trust file accepts is for `properties`. The TPM's modules are imported late, since X.509 is slow
to load and most runs have no TPM.
"""

from base64 import b64decode
from dataclasses import dataclass
from typing import TYPE_CHECKING

from heldout.crypto import dsse
from heldout.encoding import canonical, read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.attestation import Attestation, NodeTpm, Quote
from heldout.formats.node import Certificate, KeyRequest, Prolog
from heldout.statements import Signed, Verifier

if TYPE_CHECKING:
    from heldout.tpm.endorsement import Endorsement
    from heldout.tpm.event_log import Event
    from heldout.tpm.quotes import AttestationKey, Quoted


@dataclass(frozen=True)
class Tpm:
    """The TPM that the site enrolled for the node, and what it quoted for the prolog."""

    endorsement: "Endorsement"
    key: "AttestationKey"
    quoted: "Quoted"
    events: "list[Event] | None"


@dataclass(frozen=True)
class Attested:
    said: Attestation
    tpm: Tpm | None


def opened(
    request: KeyRequest,
    certificate: Signed[Certificate],
    prolog: Signed[Prolog],
    verified: Verifier,
) -> Attested | None:
    """The request's attestation, if it has one. Raises EvidenceError."""
    if request.attestation is None:
        return None
    try:
        said = verified(Attestation, request.attestation.encode(), [prolog.signer]).body
        if said.prolog != prolog.digest:
            raise EvidenceError("it is another job's")
        if said.quote is None:
            return Attested(said, None)
        enrolled = verified(NodeTpm, (said.tpm or "").encode(), [certificate.signer]).body
        if enrolled.certificate != certificate.digest:
            raise EvidenceError("the site enrolled that TPM for another node")
        return Attested(said, _tpm(enrolled, said.quote, prolog.digest, request.event_log))
    except EvidenceError as error:
        raise EvidenceError(f"the node's attestation: {error}") from None


def _tpm(enrolled: NodeTpm, quote: Quote, prolog: str, log: str | None) -> Tpm:
    from heldout.tpm import endorsement, event_log, quotes

    key = quotes.attestation_key(b64decode(enrolled.attestation_key))
    issuers = [b64decode(issuer) for issuer in enrolled.issuers]
    return Tpm(
        endorsement.read(b64decode(enrolled.endorsement), issuers),
        key,
        quotes.check(quote, key, prolog),
        None if log is None else event_log.parse(b64decode(log)),
    )


def check_receipt(tpm: Tpm, quote: Quote, envelope: bytes) -> None:
    """Raises EvidenceError unless the TPM quoted the rest of this receipt, in the prolog's boot."""
    from heldout.tpm import quotes

    rest = read_json(dsse.split(envelope)[0])["predicate"]
    del rest["quote"]
    quoted = quotes.check(quote, tpm.key, sha256(canonical(rest)))
    if quoted.boot != tpm.quoted.boot or quoted.clock < tpm.quoted.clock:
        raise EvidenceError("its quote is from another boot than the prolog's, or from before it")
