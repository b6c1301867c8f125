"""Seals to the evaluator all that the harness or the model could influence."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from heldout import archive
from heldout.crypto import age
from heldout.formats.plan import Limits, Plan
from heldout.formats.record import Member
from heldout_node.spool_pipe import SpoolPipe

Notes = dict[str, tuple[bytes, int]]  # by name, a file's content and the most that it could be

_SMALLEST_RESULTS = 256 << 10
_ZEROS = bytes(1 << 16)


def send(
    pipe: SpoolPipe, plan: Plan, out: list[archive.Entry], notes: Notes, calls: list[Path]
) -> str:
    """Seal to the evaluator, padded to a power of two. Returns the ciphertext's digest."""
    entries = [archive.Entry("out", is_dir=True), *(replace(e, name=f"out/{e.name}") for e in out)]
    entries.append(archive.Entry("logs", is_dir=True))
    entries += [archive.Entry(f"logs/{c.name}", c, c.stat().st_size) for c in calls if c.exists()]
    # The padded size counts each note at its limit, so what a note holds cannot move it.
    at_limit = [archive.Entry(name, size=limit) for name, (_, limit) in notes.items()]
    size = max(_SMALLEST_RESULTS, 1 << (archive.packed_size(entries + at_limit) - 1).bit_length())
    entries += [archive.Entry(name, data=data[:limit]) for name, (data, limit) in notes.items()]

    digest = hashlib.sha256()
    with pipe.putting(Member.RESULTS, age.encrypted_size(size)) as send:

        def write(piece: bytes) -> None:
            digest.update(piece)
            send(piece)

        sealed = age.Encryptor(plan.recipient, write)
        archive.pack(entries, sealed.write)
        _pad(sealed.write, size - archive.packed_size(entries))
        sealed.close()
    return digest.hexdigest()


def logs(plan: Plan, kept: dict[str, bytes]) -> Notes:
    names = ["model", "harness", "relay", "runner"]
    names += [name for service in plan.services for name in (service.name, service.relay)]
    return {f"logs/{n}.log": (kept.get(n, b""), log_limit(n, plan.limits)) for n in names}


def log_limit(name: str, limits: Limits) -> int:
    return 8 << 10 if name.startswith(("relay", "runner")) else limits.log_bytes


def _pad(write: Callable[[bytes], object], size: int) -> None:
    for done in range(0, size, len(_ZEROS)):
        write(_ZEROS[: size - done])
