"""What the prolog signs for a plan of version 2: the TPM's quote, and how memory is freed."""

import base64
import os
import re
from contextlib import suppress
from pathlib import Path

from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey
from heldout_node import tpm_tools
from heldout_node.settings import NODE_TPM, JobFolder

EVENT_LOG = Path("/sys/kernel/security/tpm0/binary_bios_measurements")
_LOG_BYTES = 1 << 20  # more than a key request takes, which the runner then finds
_SETTINGS = ("init_on_free", "page_poison", "debug_pagealloc")


def attest(job: JobFolder, config: Path, key: PrivateKey, prolog: str) -> None:
    """Leave the signed attestation, and any event log, in the job's folder for the runner."""
    clears = False
    with suppress(OSError):  # some hosts hide it from a job that plays its own prolog
        clears = clears_freed_memory(Path("/proc/cmdline").read_bytes(), os.uname().release)
    facts: dict[str, object] = {"prolog": prolog, "clears_freed_memory": clears}
    if (config / NODE_TPM).exists():
        try:
            facts["quote"] = quote(tcti := tpm_tools.tcti_of(config), job.path, prolog)
            facts["tpm"] = (config / NODE_TPM).read_text()
        except tpm_tools.TpmError as error:
            facts["tpm_fault"] = str(error)
        else:
            if tcti.startswith("device"):  # the log is of the kernel's TPM, and of no other
                with suppress(OSError), EVENT_LOG.open("rb") as log:
                    job.event_log.write_bytes(log.read(_LOG_BYTES))
    signed = dsse.sign(key, dsse.statement("attestation", {"prolog": prolog}, facts, 2))
    job.attestation.write_bytes(signed)


def quote(tcti: str, folder: Path, digest: str) -> dict[str, object]:
    """Have the TPM sign its registers with this digest. Raises TpmError."""
    what = f"-c {tpm_tools.ATTESTATION_KEY} -g sha256 -l sha256:0,1,2,3,4,5,6,7,8,9 -q {digest}"
    tpm_tools.call(tcti, folder, f"quote {what} -m message -s signature -o registers -F values")
    read = {name: (folder / name).read_bytes() for name in ("message", "signature", "registers")}
    registers = re.findall(".{64}", read.pop("registers").hex())
    return {name: base64.b64encode(data).decode() for name, data in read.items()} | {
        "registers": registers
    }


def clears_freed_memory(command_line: bytes, release: str) -> bool:
    """Whether a kernel of this release, started with these arguments, zeroes what is freed.

    Linux has had init_on_free since 5.3, and turns it off where pages are poisoned instead.
    """
    given = {}
    for word in re.findall(r'(?:"[^"]*"?|[^\s"])+', command_line.decode("latin-1"), re.ASCII):
        if word == "--":  # the rest is for init
            break
        name, _, value = word.replace('"', "").partition("=")
        given[name.replace("-", "_")] = value.lower()
    clearing, *poisoning = (given.get(name, "0") for name in _SETTINGS)
    recent = [int(number) for number in re.findall(r"\d+", release)[:2]] >= [5, 3]
    return recent and clearing in ("1", "y", "on") and set(poisoning) <= {"0", "n", "off"}
