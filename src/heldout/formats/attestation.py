"""What version 2 adds to a node's word: its TPM, its boot, and the site's list of revoked nodes.

A prolog cannot know its plan's version, and a certificate serves plans of every version. So both
stay at version 1, and each has a second statement here, which travels in a key request.
"""

from typing import Annotated

from pydantic import Field

from heldout.encoding import sha256
from heldout.formats.base import Base64, Count, Digest, Format, KeyId, Statement, Text, Word

MAX_LOG_BYTES = 256 << 10  # so that a key request with an event log can still be signed
MOST_ISSUERS = 4

Der = Annotated[Base64, Field(max_length=8192)]  # an X.509 certificate
EventLog = Annotated[Base64, Field(max_length=-(-MAX_LOG_BYTES // 3) * 4)]
Structure = Annotated[Base64, Field(max_length=1024)]  # as a TPM writes it
Envelope = Annotated[str, Field(max_length=128 << 10)]


class NodeTpm(Statement):
    """The site's word on which TPM a certified node has."""

    KIND = "node-tpm"
    VERSIONS = (2,)
    SUBJECT = "certificate"

    certificate: Digest  # the node's
    endorsement: Der
    issuers: list[Der] = Field(max_length=MOST_ISSUERS)  # from that towards its maker's root
    attestation_key: Structure  # TPM2B_PUBLIC


class Quote(Format):
    message: Structure  # TPMS_ATTEST
    signature: Structure  # TPMT_SIGNATURE
    registers: list[Digest] = Field(min_length=10, max_length=10)  # 0 to 9, of the SHA-256 bank


class Attestation(Statement):
    """What the prolog observed beyond its first statement. The node's key signs it."""

    KIND = "attestation"
    VERSIONS = (2,)
    SUBJECT = "prolog"

    prolog: Digest
    clears_freed_memory: bool
    tpm: Envelope | None = None  # a `NodeTpm`
    quote: Quote | None = None  # for the digest `prolog`
    tpm_fault: Text = ""  # why a node that was enrolled with a TPM has no quote


class RevokedNode(Format):
    node: Word
    key: KeyId
    since: Count  # Unix time. A run whose key a broker released before then still counts


class RevokedNodes(Statement):
    KIND = "revoked-nodes"
    VERSIONS = (2,)

    site: Word
    nodes: list[RevokedNode] = Field(min_length=1, max_length=4000)

    def subjects(self) -> dict[str, str]:
        return {"site": sha256(self.site.encode())}
