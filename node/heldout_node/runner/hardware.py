"""The runner's part in attestation: it passes on what the prolog left, and has keys unwrapped."""

import base64
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from heldout import statements
from heldout.errors import EvidenceError, ReasonError
from heldout.formats.attestation import Attestation
from heldout.tpm import event_log, wrapping
from heldout_node import tpm_tools
from heldout_node.root.epilog import LATER_VERSION, QUOTE_WANTED
from heldout_node.settings import JobFolder

_CREDENTIAL_FILE = bytes.fromhex("badcc0de 00000001")  # how tpm2-tools start one


@dataclass(frozen=True)
class Hardware:
    """The first two are fields of a key request. A plan of version 1 has none of this."""

    attestation: str | None = None
    event_log: str | None = None
    tcti: str | None = None
    scratch: Path | None = None

    @classmethod
    def of(cls, job: JobFolder, config: Path) -> "Hardware":
        """Raises ReasonError if the node was enrolled with a TPM that gave no quote."""
        (job.memory / LATER_VERSION).write_bytes(b"1")
        envelope = job.attestation.read_bytes()
        said = statements.unverified(Attestation, envelope)  # root's own file
        if said.tpm_fault:
            raise ReasonError("tpm-failed", said.tpm_fault)
        if said.quote is None:
            return cls(envelope.decode())
        (job.memory / QUOTE_WANTED).write_bytes(b"1")
        return cls(envelope.decode(), _usable_log(job), tpm_tools.tcti_of(config), job.memory)

    @property
    def devices(self) -> list[str]:
        """The TPM's file in /dev, if it has one. The runner needs it, and no container gets it."""
        kind, _, path = (self.tcti or "").partition(":")
        return [path or "/dev/tpmrm0"] if kind == "device" and path[:5] in ("", "/dev/") else []

    def unwrapped(self, key: bytes) -> tuple[bytes, str | None]:
        """Take off any wrapping for the TPM, and return the answer to its challenge too.

        Raises ReasonError, or EvidenceError if the key was changed on its way.
        """
        if not (self.tcti and key.startswith(wrapping.MARK)):
            return key, None
        try:
            return wrapping.unwrap(key, self._activate)
        except tpm_tools.TpmError as error:
            raise ReasonError("tpm-failed", str(error)) from None

    def _activate(self, credential: bytes) -> bytes:
        assert self.tcti
        keys = f"-c {tpm_tools.ATTESTATION_KEY} -C {tpm_tools.ENDORSEMENT_KEY} -P session:session"
        with tempfile.TemporaryDirectory(prefix="tpm-", dir=self.scratch) as name:
            tcti, folder = self.tcti, Path(name)
            (folder / "credential").write_bytes(_CREDENTIAL_FILE + credential)
            tpm_tools.call(tcti, folder, "startauthsession --policy-session -S session")
            try:
                tpm_tools.call(tcti, folder, "policysecret -S session -c endorsement")
                tpm_tools.call(tcti, folder, f"activatecredential {keys} -i credential -o secret")
            finally:
                with suppress(tpm_tools.TpmError):  # a TPM has room for few sessions
                    tpm_tools.call(tcti, folder, "flushcontext session")
            return (folder / "secret").read_bytes()


def _usable_log(job: JobFolder) -> str | None:
    """A log that no broker could read would cost the run its key, and not only one property."""
    try:
        event_log.parse(log := job.event_log.read_bytes())
    except (FileNotFoundError, EvidenceError):
        return None
    return base64.b64encode(log).decode()
