"""What a software TPM adds to a run in the lab, and to other people's jobs. Needs root."""

import json
import os
import subprocess
import sys
import tempfile

import other_jobs
from measure import HELDOUT, row

TARGET_MS = 1000
# All that a run asks of its TPM, by the node's own code, and all that broker and verifier do about
# it. Each is a new process, so that the imports are timed too.
_ONE_RUN = """import base64, pathlib, sys, tempfile, time
sys.path.append("/usr/local/lib/heldout/lib")
from heldout import statements
from heldout.formats.attestation import NodeTpm, Quote
from heldout_node import tpm_tools
from heldout_node.root import attest
config, digest = pathlib.Path("/etc/heldout"), "0" * 64
enrolled = statements.unverified(NodeTpm, (config / "node-tpm.json").read_bytes())
with tempfile.TemporaryDirectory() as name:
    started, folder = time.perf_counter(), pathlib.Path(name)
    from heldout.tpm import endorsement, quotes, wrapping
    from heldout_node.runner.hardware import Hardware
    tcti = tpm_tools.tcti_of(config)
    key = quotes.attestation_key(base64.b64decode(enrolled.attestation_key))
    certified = endorsement.read(base64.b64decode(enrolled.endorsement))
    for hook in ("prolog", "epilog"):
        quotes.check(Quote.parse(attest.quote(tcti, folder, digest)), key, digest)
    wrapped, _ = wrapping.wrap(b"a key", certified.key, key.name)
    assert Hardware(tcti=tcti, scratch=folder).unwrapped(wrapped)[0] == b"a key"
    print((time.perf_counter() - started) * 1000)"""
_PYTHON = ["/run/lab/bin/on", "n1", "/run/lab/python/bin/python3", "-I", "-c"]
_SCRIPT = 'one=$1 others=$2; shift 2; for _ in $(seq 20); do "$@" "$one"; done; "$@" "$others"'


def main() -> int:
    command = ["sh", "-ec", _SCRIPT, "sh", _ONE_RUN, other_jobs.TIMER, *_PYTHON]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HELDOUT_HOME": home}
        output = subprocess.check_output([HELDOUT, "lab", "--tpm", "--", *command], env=environment)
    *runs, others = map(json.loads, output.splitlines())
    met = row("the TPM's part of a run", runs, "ms", TARGET_MS)
    return 0 if row("other people's jobs", others, "ms", other_jobs.TARGET_MS) and met else 1


if __name__ == "__main__":
    sys.exit(main())
