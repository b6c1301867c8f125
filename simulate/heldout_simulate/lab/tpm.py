"""Software TPMs for the lab's nodes, and the made-up maker who certifies them."""

import base64
import os
import socket as sockets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.trust import TpmRoot
from heldout.tpm import endorsement
from heldout_images import tools
from heldout_node import tpm_tools
from heldout_node.setup.tpm_identity import CERTIFICATE_INDEX
from heldout_simulate.lab import layout, processes

PACKAGES = ("libtss2-tcti-device0", "libtss2-tcti-swtpm0", "swtpm", "tpm2-tools")
_NAME = x509.Name.from_rfc4514_string("CN=heldout lab: software TPMs")
_READABLE = "ppwrite|ppread|ownerread|authread|no_da|platformcreate"
_SECONDS = 120


@dataclass(frozen=True)
class Maker:
    """A maker of TPMs. Its root follows from its key, so a home lists it only once."""

    key: PrivateKey

    @property
    def root(self) -> TpmRoot:
        """Its entry in a trust file, for the lab alone."""
        return TpmRoot(site=layout.SITE, certificate=base64.b64encode(self.certify(None)).decode())

    def certify(self, endorsement_key: RSAPublicKey | None) -> bytes:
        """A TPM's certificate or, for None, the maker's own."""
        signer = serialization.load_pem_private_key(self.key.pem(), None)
        assert isinstance(signer, Ed25519PrivateKey)
        draft = x509.CertificateBuilder(
            issuer_name=_NAME,
            subject_name=x509.Name.from_rfc4514_string("CN=swtpm") if endorsement_key else _NAME,
            public_key=endorsement_key or signer.public_key(),
            serial_number=x509.random_serial_number() if endorsement_key else 1,
            not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
            not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
        ).add_extension(x509.BasicConstraints(endorsement_key is None, None), critical=True)
        if endorsement_key:
            usage = x509.ExtendedKeyUsage([endorsement.FOR_ENDORSEMENT])
            draft = draft.add_extension(usage, critical=False)
        return draft.sign(signer, None).public_bytes(serialization.Encoding.DER)


def fetch() -> Path:
    """A root folder in the cache with swtpm and tpm2-tools."""
    return tools.debian(PACKAGES)


def command(state: Path, socket: Path) -> list[str]:
    """The command that serves a state on a Unix socket, as a TPM that has just been started."""
    return [
        *("swtpm", "socket", "--tpm2", "--tpmstate", f"dir={state}"),
        *("--server", f"type=unixio,path={socket},mode=0666"),
        *("--ctrl", f"type=unixio,path={socket}.ctrl,mode=0666"),
        *("--log", f"file={state}/log"),
        *("--flags", "not-need-init,startup-clear"),
    ]


@contextmanager
def running(state: Path) -> Iterator[str]:
    """Run a software TPM on the state in this folder, and yield its TCTI."""
    with tempfile.TemporaryDirectory(prefix="swtpm-", dir="/tmp") as folder:  # a short path
        socket = Path(folder, "tpm")
        with subprocess.Popen(command(state, socket), env=tpm_tools.ENVIRONMENT) as swtpm:
            try:
                processes.wait_until(lambda: _listens(socket) or swtpm.poll() is not None)
                if swtpm.poll() is not None:
                    raise InputError(f"swtpm ended with status {swtpm.returncode}.")
                yield f"swtpm:path={socket}"
            finally:
                swtpm.kill()  # each change to the state is on disk before it is acknowledged


def _listens(socket: Path) -> bool:
    with sockets.socket(sockets.AF_UNIX) as probe:
        return probe.connect_ex(str(socket)) == 0


def manufacture(state: Path, maker: Maker) -> None:
    """Make a TPM's state in a new folder, with an endorsement certificate where a chip has it.

    swtpm and tpm2-tools must be at their usual paths, as they are inside a lab with TPMs.
    """
    state.mkdir(0o700, parents=True)
    with running(state) as tcti, tempfile.TemporaryDirectory() as name:
        tpm, folder = partial(tpm_tools.call, tcti, Path(name), seconds=_SECONDS), Path(name)
        tpm(f"createek -G rsa -c {tpm_tools.ENDORSEMENT_KEY} -f der -u key")
        key = serialization.load_der_public_key((folder / "key").read_bytes())
        assert isinstance(key, RSAPublicKey)
        size = (folder / "certificate").write_bytes(maker.certify(key))
        tpm(f"nvdefine -C platform -s {size} -a {_READABLE} {CERTIFICATE_INDEX}")
        tpm(f"nvwrite -C platform -i certificate {CERTIFICATE_INDEX}")
        tpm("shutdown --clear")


def plug_in(maker: Maker, group: int) -> str:
    """Give this node a TPM, which only root and the group can reach. Returns its TCTI."""
    manufacture(state := layout.TPM / "state", maker)
    os.chown(layout.TPM, 0, group)
    layout.TPM.chmod(0o750)
    pid = f"file={layout.TPM}/swtpm.pid"
    processes.system(*command(state, layout.TPM / "socket"), "--daemon", "--pid", pid)
    return f"swtpm:path={layout.TPM}/socket"
