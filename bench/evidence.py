"""Times `heldout verify` beside cosign, the ledger at two sizes, and an audit of many runs.

    .venv/bin/python bench/evidence.py [verify] [ledger] [audit] [capacity] [--entries N] ...

`--entries 10000000` is the ledger at ten times the size; it needs 10 GB and about ten minutes.
The status is 1 if a target is missed.
"""

import argparse
import base64
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

import beside
import evidence_inputs as inputs
import measure
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from measure import HELDOUT

from heldout import statements
from heldout.crypto import dsse
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.formats.node import Certificate, Prolog
from heldout.formats.record import Member
from heldout.formats.trust import Trust, TrustedKey
from heldout.verdict import ledger_proof
from heldout_app.home.home import Home
from heldout_control.ledger.log import Ledger
from heldout_images import tools

OFFLINE = ("unshare", "--map-root-user", "--net")
COSIGN_SAMPLE = 20
FLAT = 1.25  # the most that the peak may grow with ten times the runs


def timed(command: Sequence[str | Path], says: bytes, times: int = 1) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    spent = time.perf_counter() - started
    assert done.stdout.count(says) == times, done.stdout[:1000]
    return spent


def verify(folder: Path, options: argparse.Namespace) -> bool:
    count, home = options.bundles, inputs.home_with(folder, options.bundles)
    bundles = [folder / f"{number}.zip" for number in range(1, count + 1)]
    for number, path in enumerate(bundles, 1):
        home.view.write_bundle(number, path)
    cosign = [*OFFLINE, tools.conda("cosign=3") / "bin/cosign", "verify-blob-attestation"]
    cosign += ["--key", home.path / "keys/operator.pub", "--insecure-ignore-tlog"]
    cosign += ["--type", "urn:heldout:record:v2", "--signature"]
    calls = []
    for path in bundles[:COSIGN_SAMPLE]:
        with zipfile.ZipFile(path) as zipped:
            names = (Member.RECORD, Member.PLAN)
            calls.append(cosign + [zipped.extract(n, path.with_suffix("")) for n in names])
    ours = [*OFFLINE, HELDOUT, "verify", "--trust", home.path / "trust.toml"]
    one, every, peak = [*ours, bundles[0]], [*ours, *bundles], beside.megabytes(calls[0])
    samples = beside.in_turn(
        lambda: timed(one, b"VERIFIED") * 1e3, lambda: timed(calls[0], b"Verified OK") * 1e3, 15
    )
    memory = beside.megabytes(one), peak
    met = beside.report("Verifying one bundle", "cosign", samples, "ms", 4, memory=memory)
    samples = beside.in_turn(
        lambda: timed(every, b": VERIFIED", count),
        lambda: sum(timed(call, b"Verified OK") for call in calls) * count / len(calls),
        options.rounds,
    )
    peer, memory = f"cosign, scaled from {len(calls)} calls", (beside.megabytes(every), peak)
    return met & beside.report(
        f"Verifying {count:,} bundles", peer, samples, "s", 0.2, memory=memory
    )


class Grown:
    """A ledger of some size, opened as the control plane opens it."""

    def __init__(self, path: Path, size: int) -> None:
        key, self._runs = PrivateKey.generate(), size // len(inputs.KINDS)
        listed = TrustedKey(role="ledger", name="bench", key=key.public.text)
        self._trust, self._next = Trust(version=1, keys=[listed]), itertools.count(2 * size)
        inputs.grow(path, size)
        self._ledger = Ledger(path, "bench", key)

    def append(self) -> float:
        event = inputs.TERMS, next(self._next), {Member.PLAN: os.urandom(2048)}
        started = time.perf_counter()
        assert self._ledger.append("admitted", *event, ciphertext=inputs.CIPHERTEXT)
        return (time.perf_counter() - started) * 1e3

    def prove(self) -> float:
        run, started = random.randint(1, self._runs), time.perf_counter()
        proof = self._ledger.prove(run, ("admitted", "released", "recorded"))
        spent = time.perf_counter() - started
        assert len(ledger_proof.proven(*proof, self._trust).entries) == 3
        return spent * 1e3


def ledger(folder: Path, options: argparse.Namespace) -> bool:
    size = options.entries
    if shutil.disk_usage(folder).free < 1000 * size:
        sys.exit(f"{folder} needs {size / 1e6:g} GB free. Set TMPDIR.")
    return compare_ledgers(Grown(folder / "large", size), Grown(folder / "small", 1000), size)


def compare_ledgers(large: Grown, small: Grown, size: int) -> bool:
    os.sync()
    proofs = beside.in_turn(large.prove, small.prove, 500)
    appends = beside.in_turn(large.append, small.append, 200)
    met = beside.report(f"A run's proof at {size:,} entries", "at 1,000", proofs, "ms", 2)
    return met & beside.report(f"An append at {size:,} entries", "at 1,000", appends, "ms", 2)


def signatures(export: Path, trust: Trust) -> list[tuple[Ed25519PublicKey, bytes, bytes]]:
    """Key, signature and signed bytes of each distinct statement, ready to be checked."""
    listed = [entry.public for entry in (*trust.keys, *trust.sites)]
    with export.open("rb") as file:
        lines = (json.loads(line) for line in file if line.startswith(b'{"document"'))
        documents = (base64.b64decode(line["document"]) for line in lines)
        envelopes = [data for data in documents if data.startswith(b'{"payload"')]
    parts = [dsse.split(envelope) for envelope in envelopes]
    for envelope, (payload, _, _) in zip(envelopes, parts, strict=True):
        if b"urn:heldout:prolog:" in payload:
            listed.append(PublicKey.from_text(statements.unverified(Prolog, envelope).job_key))
        elif b"urn:heldout:node-certificate:" in payload:
            listed.append(PublicKey.from_text(statements.unverified(Certificate, envelope).key))
    keys = {key.id: Ed25519PublicKey.from_public_bytes(key.raw) for key in listed}
    return [(keys[key], signature, dsse.signed_bytes(data)) for data, key, signature in parts]


def audit(folder: Path, options: argparse.Namespace) -> bool:
    runs = options.runs
    if options.keep:
        (folder := options.keep.absolute() / f"audit-{runs}").mkdir(parents=True, exist_ok=True)
    if not (folder / "whole").exists():
        home = inputs.home_with(folder, runs // 10)
        home.view.write_ledger(None, folder / "tenth")
        inputs.add_runs(home.path, runs - runs // 10)
        home.view.write_ledger(None, folder / "whole")
    return compare_audits(folder, Home(folder / "home"), runs, options.rounds)


def compare_audits(folder: Path, home: Home, runs: int, rounds: int) -> bool:
    command = [HELDOUT, "audit", "--trust", home.path / "trust.toml"]
    checks = signatures(folder / "whole", home.trust)
    assert len(checks) == 7 * runs + 2  # all runs share the terms and the node's certificate

    def alone() -> float:
        started = time.perf_counter()
        for key, signature, data in checks:
            key.verify(signature, data)
        return time.perf_counter() - started

    ours = partial(timed, [*command, folder / "whole"], f"runs: {runs} succeeded".encode())
    samples = beside.in_turn(ours, alone, rounds)
    met = beside.report(f"Auditing {runs:,} runs", f"{len(checks):,} signatures", samples, "s", 2.5)
    many, few = (peaks([*command, folder / name]) for name in ("whole", "tenth"))
    for name in (name for name in many if name in few):  # a small export gets no worker
        sizes = [many[name]], [few[name]]
        met &= beside.report(f"The {name}'s memory", f"at {runs // 10:,} runs", sizes, "MB", FLAT)
    return met


def peaks(audit: Sequence[str | Path]) -> dict[str, float]:
    """The peak of the audit's own process, and that of its largest worker."""

    def name(lineage: list[str]) -> str | None:
        if " -P " in lineage[-1]:
            return "worker"
        return "reader" if f"{HELDOUT} audit" in lineage[-1] else None

    return measure.peak_megabytes(list(map(str, audit)), name, os.getpid())


def capacity(folder: Path, _: argparse.Namespace) -> bool:
    """No target: what one run costs the control plane, with its durable writes."""
    home, count = inputs.home_with(folder, 1), 200
    files = [home.path / "ledger.sqlite", home.path / "broker.sqlite"]
    before, repeater = [path.stat().st_size for path in files], inputs.Repeater(home.path)
    spent = [repeater.through_the_plane() * 1e3 for _ in range(count)]
    print(f"Gate, broker and record: {median(spent):.0f} ms a run ", end="")
    print(f"({min(spent):.0f} to {max(spent):.0f}, n={count})")
    for path, size in zip(files, before, strict=True):
        print(f"    {path.name}: {(path.stat().st_size - size) / count / 1e3:.1f} kB a run")
    return True


def main() -> bool:
    rows = {row.__name__: row for row in (verify, ledger, audit, capacity)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(rows))
    parser.add_argument("--bundles", type=int, default=1000)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the audit's inputs")
    parser.add_argument("--rounds", type=int, default=2, help="of the long timings")
    options, met = parser.parse_args(), True
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {unknown.pop()}")
    for name in options.rows or rows:
        # /tmp may be in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
            met &= rows[name](Path(folder), options)
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
