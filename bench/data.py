"""Times sealing, opening on the node and wiping, each beside the usual tools.

    .venv/bin/python bench/data.py [seal | open | wipe | scale]... [--mib 1024] [--rounds 3]

Needs root, for a tmpfs in a mount namespace of its own; 22 GiB free in $TMPDIR, which must be a
disk; and 5 GiB of memory. The status is 1 if a target is missed.
"""

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import beside
import measure
import psutil

from heldout import files, sealing, spool
from heldout.crypto import age
from heldout.formats.plan import Extent
from heldout_images import tools
from heldout_node import linux, procfs, spool_pipe, unprivileged
from heldout_node.root import wipe
from heldout_node.runner.memory import Memory
from heldout_node.settings import Accounts

MIB = 1 << 20
Command = list[str | Path]


def require(condition: bool, fault: str) -> None:
    if not condition:
        sys.exit(fault)


# Our side. Each step has a process of its own, which times itself and so leaves start-up aside.


def seal_step(source: str, output: str) -> dict[str, Any]:
    with files.replacing(Path(output)) as file:
        sealed = sealing.seal(Path(source), file)
    return {"key": sealed.key, "ciphertext": sealed.digest, "data": sealed.extent.model_dump()}


def open_step(folder: str, memory: str, note: str) -> None:
    """The batch job and the runner, as two processes with pipes between them."""
    given = json.loads(note)
    plan: Any = SimpleNamespace(ciphertext=given["ciphertext"], data=Extent(**given["data"]))
    (requests, their_requests), (their_replies, replies) = os.pipe(), os.pipe()

    def runner() -> int:
        node = Memory(Path(memory), Accounts(os.getuid(), os.getgid(), None, None))
        Path(memory, "harness").mkdir()
        with open(their_replies, "rb") as source, open(their_requests, "wb") as sink:
            digest = node.copy_ciphertext(spool_pipe.SpoolPipe(source, sink), plan)
        node.open_data(given["key"], plan)
        return digest != plan.ciphertext

    child = unprivileged.fork(runner)
    os.close(their_requests)
    os.close(their_replies)
    with open(requests, "rb") as source, open(replies, "wb") as sink:
        spool_pipe.serve(Path(folder), "0" * 32, source, sink)
    require(unprivileged.status_of(child) == 0, "the data did not open, or has another digest")


def wipe_step(memory: str) -> None:
    require(wipe.overwrite(Path(memory)), "the wipe left files")


STEPS: dict[str, Callable[..., object]] = {"seal": seal_step, "open": open_step, "wipe": wipe_step}


class Step:
    def __init__(self, name: str, *arguments: str | Path) -> None:
        self._command = [sys.executable, __file__, "--step", name, *arguments]
        self.result: Any = None
        self.megabytes = 0.0

    def seconds(self) -> float:
        seconds, megabytes, self.result = json.loads(subprocess.check_output(self._command))
        self.megabytes = max(self.megabytes, megabytes)
        return float(seconds)


def take_step(name: str, arguments: list[str]) -> None:
    started = time.perf_counter()
    result = STEPS[name](*arguments)
    seconds = time.perf_counter() - started
    own = int(procfs.fields("/proc/self/status")["VmHWM"][0])
    peak = max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    print(json.dumps([seconds, peak * 1024 / 1e6, result]))


# The rows


def timed(*commands: Command) -> float:
    return sum(measure.seconds(list(map(str, command))) for command in commands)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def filled(path: Path, mib: int) -> Path:
    block = os.urandom(MIB)  # nothing compresses, so one block will do
    with files.replacing(path) as file:
        for number in range(mib):
            file.write(number.to_bytes(8) + block[8:])
    return path


def discard(path: Path) -> None:
    """Synced, or the next sample would pay for it."""
    path.unlink()
    files.sync_folder(path.parent)


@contextmanager
def tmpfs(path: Path) -> Iterator[Path]:
    path.mkdir(exist_ok=True)
    linux.mount("bench", path, "tmpfs", options="size=90%")
    try:
        yield path
    finally:
        linux.unmount(path)


def gib(mib: int) -> str:
    return f"{mib / 1024:.3g} GiB"


def sealing_seconds(step: Step, output: Path, mib: int) -> float:
    seconds = step.seconds()
    require(output.stat().st_size == step.result["data"]["size"] > mib * MIB, "it is cut short")
    discard(output)
    return seconds


def seal_row(folder: Path, mib: int, rounds: int) -> bool:
    source, output = filled(folder / "data", mib), folder / "sealed"
    own, recipient = Step("seal", source, output), age.recipient_of(age.generate_identity())
    peer: Command = [tools.program("age", "age"), "-r", recipient, "-o", output, source]

    def theirs() -> float:
        seconds = timed(peer, ["sync", output])
        discard(output)
        return seconds

    samples = beside.in_turn(partial(sealing_seconds, own, output, mib), theirs, rounds)
    peaks = own.megabytes, beside.megabytes(peer)
    return beside.report(f"Sealing {gib(mib)}", "age, then sync", samples, "s", 1, memory=peaks)


def scale_row(folder: Path, mib: int, rounds: int) -> bool:
    output = folder / "sealed"
    large, small = (Step("seal", filled(folder / str(n), n), output) for n in (10 * mib, mib))
    samples = beside.in_turn(
        partial(sealing_seconds, large, output, 10 * mib),
        partial(sealing_seconds, small, output, mib),
        rounds,
    )
    peaks = large.megabytes, small.megabytes
    return beside.report(f"Sealing {gib(10 * mib)}", gib(mib), samples, "s", 10, memory=peaks)


def open_row(folder: Path, mib: int, rounds: int) -> bool:
    source, memory, key = filled(folder / "data", mib), folder / "memory", folder / "key"
    expected, note = digest(source), seal_step(str(source), str(folder / "sealed"))
    blob = spool.blob(folder, note["ciphertext"])
    blob.parent.mkdir()
    (folder / "sealed").rename(blob)
    key.write_text(note["key"])
    (folder / "sums").write_text(f"{note['ciphertext']}  {blob}\n")
    own = Step("open", folder, memory, json.dumps(note))
    peer: Command = [tools.program("age", "age"), "-d", "-i", key, "-o", memory / "data.tar", blob]

    def ours() -> float:
        with tmpfs(memory):
            seconds = own.seconds()
            require(digest(memory / "harness/data/data") == expected, "other data was opened")
        return seconds

    def theirs() -> float:
        with tmpfs(memory):
            return timed(peer, ["sha256sum", "--check", folder / "sums"])

    samples = beside.in_turn(ours, theirs, rounds)
    with tmpfs(memory):
        peaks = own.megabytes, beside.megabytes(peer)
    work = f"Opening {gib(mib)} on the node"
    return beside.report(work, "age -d, then sha256sum", samples, "s", 1, memory=peaks)


def wipe_row(folder: Path, mib: int, rounds: int) -> bool:
    """Our side also removes the files and so frees their memory. `dd` only overwrites them."""
    memory = folder / "memory"
    paths = [memory / f"data-{number}" for number in range(4)]
    own = Step("wipe", memory)
    zeros = ["dd", "if=/dev/zero", "bs=1M", f"count={mib}", "conv=notrunc", "status=none"]
    peers: list[Command] = [[*zeros, f"of={path}"] for path in paths]

    def when_full(work: Callable[[], float]) -> float:
        for path in paths:
            if not path.exists():
                filled(path, mib)
        return work()

    with tmpfs(memory):
        # Not a sample: a file that is held open is not freed.
        with filled(paths[0], mib).open("rb") as held:
            own.seconds()
            require(all(held.read(MIB) == bytes(MIB) for _ in range(mib)), "the wipe left data")
        ours, theirs = partial(when_full, own.seconds), partial(when_full, partial(timed, *peers))
        samples = beside.in_turn(ours, theirs, rounds)
        peaks = own.megabytes, beside.megabytes(peers[0])
    work = f"Wiping {gib(4 * mib)} of node memory"
    return beside.report(work, "dd, which frees nothing", samples, "s", 1.2, memory=peaks)


ROWS = {"seal": seal_row, "open": open_row, "wipe": wipe_row, "scale": scale_row}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; default: all")
    parser.add_argument("--mib", type=int, default=1024, help="wipe takes 4 times this, scale 10")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step", choices=list(STEPS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        take_step(options.step, options.rows)
        return True
    rows, size = options.rows or list(ROWS), options.mib * MIB
    require(set(rows) <= ROWS.keys(), f"the rows are {', '.join(ROWS)}")
    require(os.geteuid() == 0, "run this as root: it mounts a tmpfs")
    disk = size * (22 if "scale" in rows else 2)
    free = shutil.disk_usage(tempfile.gettempdir()).free
    require(free > disk, f"$TMPDIR needs {gib(disk // MIB)} free. Or lower --mib.")
    available = psutil.virtual_memory().available
    require(available > 5 * size, f"this needs {gib(5 * options.mib)} of memory. Or lower --mib.")
    linux.private_mounts()
    met = True
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            met &= ROWS[row](Path(folder), options.mib, options.rounds)
    return met


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
