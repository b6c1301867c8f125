"""Reads a TPM's endorsement certificate, and follows it to its maker's root.

Dates are not checked: a TPM cannot renew its certificate, and a verdict reads no clock.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from heldout.encoding import sha256
from heldout.errors import EvidenceError

FOR_ENDORSEMENT = x509.ObjectIdentifier("2.23.133.8.1")
_TPM_MAKER = x509.ObjectIdentifier("2.23.133.2.1")
_UNREADABLE = (
    *(ValueError, TypeError, KeyError, UnsupportedAlgorithm),
    *(x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
)


@dataclass(frozen=True)
class Endorsement:
    key: rsa.RSAPublicKey
    chain: tuple[x509.Certificate, ...]  # its own certificate, and then each one's issuer

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the key as X.509 encodes it, by which terms and trust files pin it."""
        return sha256(self.key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))

    def leads_to(self, roots: Iterable[bytes]) -> bool:
        """Whether one of these certificates issued one of the chain's."""
        return any(issued(link, root) for root in map(certificate, roots) for link in self.chain)


def certificate(der: bytes, what: str = "the certificate") -> x509.Certificate:
    """Parse all of a certificate that is used later. Raises EvidenceError."""
    try:
        found = x509.load_der_x509_certificate(der)
        _ = found.extensions, found.issuer, found.subject, found.public_key()
    except _UNREADABLE as error:
        raise EvidenceError(f"{what} is malformed: {str(error)[:200]}") from None
    return found


def read(der: bytes, issuers: Sequence[bytes] = ()) -> Endorsement:
    """Raises EvidenceError unless this is a TPM's certificate, and `issuers` lead on from it."""
    own = certificate(der, "the endorsement certificate")
    key = own.public_key()
    if not isinstance(key, rsa.RSAPublicKey) or key.key_size != 2048:
        raise EvidenceError("the endorsement certificate is not for an RSA key of 2048 bits")
    # A maker's root may also certify keys that lie in no TPM.
    if is_authority(own) or not _names_a_tpm(own):
        raise EvidenceError("the endorsement certificate does not say that it is a TPM's")
    chain = (own, *(certificate(each, "an issuer's certificate") for each in issuers))
    if not all(issued(link, issuer) for link, issuer in pairwise(chain)):
        raise EvidenceError("the endorsement certificate's chain of issuers is broken")
    return Endorsement(key, chain)


def is_authority(found: x509.Certificate) -> bool:
    return any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in found.extensions)


def issued(found: x509.Certificate, issuer: x509.Certificate) -> bool:
    """Whether `issuer` is an authority, and signed the other."""
    try:
        found.verify_directly_issued_by(issuer)
    except (InvalidSignature, *_UNREADABLE):
        return False
    return is_authority(issuer)


def _names_a_tpm(found: x509.Certificate) -> bool:
    for value in (extension.value for extension in found.extensions):
        if isinstance(value, x509.ExtendedKeyUsage) and FOR_ENDORSEMENT in value:
            return True
        if isinstance(value, x509.SubjectAlternativeName):
            names = value.get_values_for_type(x509.DirectoryName)
            if any(name.get_attributes_for_oid(_TPM_MAKER) for name in names):
                return True
    return False
