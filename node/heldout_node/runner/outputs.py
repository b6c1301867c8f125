"""Checks what the harness wrote, and seals all that it or the model could influence."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from heldout import age, archive
from heldout.encoding import read_json
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.plan import Limits, Metric, Plan
from heldout.formats.record import Member
from heldout_node.ferry import Ferry

Notes = dict[str, tuple[bytes, int]]  # by name, a file's content and the most that it could be

_METRICS_BYTES = 1 << 16
_SMALLEST_RESULTS = 256 << 10
_ZEROS = bytes(1 << 16)


def collect(out: Path, limits: Limits) -> list[archive.Entry]:
    try:
        return archive.scan(out, limits=archive.Limits(limits.out_bytes, limits.out_files))
    except archive.TooLarge as error:
        raise ReasonError("output-too-large", str(error)) from None
    except InputError as error:
        raise ReasonError("output-invalid", str(error)) from None


def read_metrics(out: list[archive.Entry], declared: dict[str, Metric]) -> dict[str, float]:
    file = next((e.path for e in out if e.name == "metrics.json" and not e.is_dir), None)
    if file is None:
        raise ReasonError("metrics-missing", "there is no /out/metrics.json")
    if file.stat().st_size > _METRICS_BYTES:
        raise ReasonError("metrics-invalid", f"larger than {_METRICS_BYTES} bytes")
    try:
        found = read_json(file.read_bytes())
    except EvidenceError as error:
        raise ReasonError("metrics-invalid", str(error)) from None
    if not isinstance(found, dict):
        raise ReasonError("metrics-invalid", "not a JSON object")
    if undeclared := found.keys() - declared.keys():
        raise ReasonError("metrics-undeclared", ", ".join(sorted(undeclared)))
    if missing := declared.keys() - found.keys():
        raise ReasonError("metrics-missing", ", ".join(sorted(missing)))
    return {name: _rounded(name, found[name], metric) for name, metric in declared.items()}


def _rounded(name: str, value: object, metric: Metric) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) == math.inf:
        raise ReasonError("metrics-invalid", f"{name} is {value!r}")
    if not metric.min <= value <= metric.max:
        raise ReasonError("metrics-out-of-range", f"{name} is {value}")
    return round(float(value), metric.decimals) + 0.0  # which drops the sign of a zero


def send_results(
    ferry: Ferry, plan: Plan, out: list[archive.Entry], notes: Notes, calls: Path
) -> str:
    """Seal to the evaluator, padded to a power of two. Returns the ciphertext's digest."""
    entries = [archive.Entry("out", is_dir=True), *(replace(e, name=f"out/{e.name}") for e in out)]
    entries.append(archive.Entry("logs", is_dir=True))
    if calls.exists():
        entries.append(archive.Entry("logs/calls.log", calls, calls.stat().st_size))
    # The padded size counts each note at its limit, so what a note holds cannot move it.
    at_limit = [archive.Entry(name, size=limit) for name, (_, limit) in notes.items()]
    size = max(_SMALLEST_RESULTS, 1 << (archive.packed_size(entries + at_limit) - 1).bit_length())
    entries += [archive.Entry(name, data=data[:limit]) for name, (data, limit) in notes.items()]

    digest = hashlib.sha256()
    with ferry.putting(Member.RESULTS, age.encrypted_size(size)) as send:

        def write(piece: bytes) -> None:
            digest.update(piece)
            send(piece)

        sealed = age.Encryptor(plan.recipient, write)
        archive.pack(entries, sealed.write)
        _pad(sealed.write, size - archive.packed_size(entries))
        sealed.close()
    return digest.hexdigest()


def logs(limits: Limits, kept: dict[str, bytes]) -> Notes:
    names = ("model", "harness", "relay", "runner")
    return {f"logs/{name}.log": (kept.get(name, b""), log_limit(name, limits)) for name in names}


def log_limit(name: str, limits: Limits) -> int:
    return limits.log_bytes if name in ("model", "harness") else 8 << 10


def _pad(write: Callable[[bytes], object], size: int) -> None:
    for done in range(0, size, len(_ZEROS)):
        write(_ZEROS[: size - done])
