"""Runs tpm2-tools against the node's TPM, with a time limit."""

import subprocess
import tomllib
from pathlib import Path

from heldout.errors import InputError

DEFAULT_TCTI = "device:/dev/tpmrm0"  # a TCTI is how tpm2-tools name the way to a TPM
ENDORSEMENT_KEY = "0x81010001"  # the standard handle
ATTESTATION_KEY = "0x81016864"
SECONDS = 10.0
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin"}


class TpmError(InputError):
    """The TPM is missing or busy, or it refused."""


def tcti_of(config: Path) -> str:
    """The TPM that node-policy.toml names, or else the kernel's. Raises TpmError."""
    file = config / "node-policy.toml"
    try:
        settings = tomllib.loads(file.read_text()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise TpmError(f"cannot read {file}: {error}") from None
    return str(settings.get("tpm", DEFAULT_TCTI))


def call(tcti: str, folder: Path, line: str, seconds: float | None = None) -> bytes:
    """Run `tpm2_LINE` in `folder`, and return what it printed. Raises TpmError."""
    name, *arguments = f"tpm2_{line}".split()
    env, pipe = ENVIRONMENT | {"TPM2TOOLS_TCTI": tcti}, subprocess.PIPE
    try:
        tool = subprocess.Popen(
            [name, *arguments], env=env, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        raise TpmError(f"cannot run {name} ({error.strerror}); install tpm2-tools") from None
    try:
        printed, errors = tool.communicate(timeout=seconds or SECONDS)
    except subprocess.TimeoutExpired:
        tool.kill()  # without waiting, since a stuck driver would hold up the node
        raise TpmError(f"the TPM at {tcti} is busy: {name} got no answer in time") from None
    if tool.returncode:
        lines = errors.decode("ascii", "replace").splitlines()
        said = next((x for x in lines if x.startswith("ERROR: ")), "it gave no cause")
        if "Could not load tcti" in said:
            raise TpmError(f"the TPM at {tcti} is missing, or closed to this account")
        cause = "".join(filter(str.isprintable, said.removeprefix("ERROR: ")))[:300]
        raise TpmError(f"{name} failed on the TPM at {tcti}: {cause}")
    return printed
