"""Times sealing, opening data and weights on the node, and wiping, each beside an alternative.

    .venv/bin/python bench/data.py [seal|open|weights|wipe|scale]... [--mib 1024] [--rounds 3]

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
from typing import Any

import beside
import measure
import psutil

from heldout import archive, files, sealing, spool
from heldout.crypto import age
from heldout.formats.offer import IMAGE, INPUTS, START, Start
from heldout.formats.plan import DATA, Blob, Extent, Harness, Part, Plan, Resources, SealedInput
from heldout.layout import Bind, ContainerSpec
from heldout_app.evaluator import artifacts
from heldout_app.progress import silent
from heldout_images import tools
from heldout_node import linux, procfs, spool_pipe, unprivileged
from heldout_node.root import wipe
from heldout_node.runner.memory import Memory
from heldout_node.settings import Accounts

MIB = 1 << 20
SPARE_MIB = 64  # of node memory, beyond one copy of a model
MOST_MEGABYTES = 200
Command = list[str | Path]


def require(condition: bool, fault: str) -> None:
    if not condition:
        sys.exit(fault)


# Our side. Each step has a process of its own, which times itself and so leaves start-up aside.


def seal_step(source: str, output: str) -> dict[str, Any]:
    with files.replacing(Path(output)) as file:
        sealed = sealing.seal(Path(source), file)
    return {"key": sealed.key, "ciphertext": sealed.digest, "data": sealed.extent.model_dump()}


def on_node(folder: str, memory: str, work: Callable[[Memory, spool_pipe.SpoolPipe], bool]) -> None:
    """The batch job and the runner, as two processes with pipes between them."""
    (requests, their_requests), (their_replies, replies) = os.pipe(), os.pipe()

    def runner() -> int:
        node = Memory(Path(memory), Accounts(os.getuid(), os.getgid(), None, None))
        with open(their_replies, "rb") as source, open(their_requests, "wb") as sink:
            return not work(node, spool_pipe.SpoolPipe(source, sink))

    child = unprivileged.fork(runner)
    os.close(their_requests)
    os.close(their_replies)
    with open(requests, "rb") as source, open(replies, "wb") as sink:
        spool_pipe.serve(Path(folder), "0" * 32, source, sink)
    require(unprivileged.status_of(child) == 0, "a file did not open, or has another digest")


def open_step(folder: str, memory: str, note: str) -> None:
    given = json.loads(note)
    data = SealedInput(
        name=DATA, terms="0" * 64, ciphertext=given["ciphertext"], extent=Extent(**given["data"])
    )
    unused = Blob(kind="sif", digest="0" * 64, size=1, files=0)
    harness = Harness(name="harness", role="harness", image=unused, network="none")
    plan = Plan.model_construct(
        version=2, sealed=[data], containers=[harness], resources=Resources()
    )

    def work(node: Memory, pipe: spool_pipe.SpoolPipe) -> bool:
        Path(memory, "harness").mkdir()
        copied = node.copy_ciphertexts(pipe, plan)
        node.open_data(given["key"], plan)
        return copied == {DATA: data.ciphertext}

    on_node(folder, memory, work)


def weights_step(folder: str, memory: str, note: str, key: str = "") -> None:
    """Make a model's files ready. With a key it is an offered model, whose image is all of it."""
    part = Part.parse(json.loads(note))
    binds = (Bind(source=f"/{part.name}/{INPUTS}", target=f"/{INPUTS}", writable=False),)
    spec = ContainerSpec(
        part=part, user=0, network=None, binds=binds, code=None, gpus=0, fixed_addresses=False
    )

    def work(node: Memory, pipe: spool_pipe.SpoolPipe) -> bool:
        copies, pinned = node.copy_part(pipe, spec), part.inputs.items()
        if key:
            node.open_model(key, spec)
        elif copies.manifests != {f"inputs/{n}": b.manifest for n, b in pinned}:
            return False
        return (copies.image, copies.inputs) == (
            part.image.digest,
            {n: b.digest for n, b in pinned},
        )

    on_node(folder, memory, work)


def wipe_step(memory: str) -> None:
    require(wipe.overwrite(Path(memory)), "the wipe left files")


STEPS: dict[str, Callable[..., object]] = {
    "seal": seal_step,
    "open": open_step,
    "weights": weights_step,
    "wipe": wipe_step,
}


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
def tmpfs(path: Path, size: str = "90%") -> Iterator[Path]:
    path.mkdir(exist_ok=True)
    linux.mount("bench", path, "tmpfs", options=f"size={size}")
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


def spooled_models(folder: Path, model: Path) -> tuple[Part, Part, str]:
    """Put the model into the spool as it is and sealed. Return both, and the key."""
    image = artifacts.file(model / IMAGE, "the image", silent)
    weights = artifacts.packed(model / INPUTS / "weights", "the weights", silent, version=2)
    for source in (image, weights):
        spool.blob(folder, source.digest).parent.mkdir(exist_ok=True)
        with files.replacing(spool.blob(folder, source.digest)) as file:
            source.produce(file.write)
    with files.replacing(folder / "sealed") as file:
        sealed = sealing.seal_entries(archive.scan(model), file, lambda *_: None)
    (folder / "sealed").rename(spool.blob(folder, sealed.digest))
    whole = Blob(kind="sif", digest=sealed.digest, **sealed.extent.model_dump())
    plain = Part(name="model", image=image.blob(), inputs={"weights": weights.blob()})
    return Part(name="model", image=whole), plain, sealed.key


def weights_row(folder: Path, mib: int, rounds: int) -> bool:
    """Node memory has no room for a second copy, so a side that held one would fail."""
    model, memory = folder / "model", folder / "memory"
    (model / INPUTS / "weights").mkdir(parents=True)
    (model / START).write_bytes(Start().encode())
    filled(model / IMAGE, 1)
    shards = [f"{INPUTS}/weights/{number}" for number in range(4)]
    expected = [digest(filled(model / shard, mib)) for shard in shards]
    offered, plain, key = spooled_models(folder, model)
    shutil.rmtree(model)
    sealed = Step("weights", folder, memory, offered.model_dump_json(), key)
    unsealed = Step("weights", folder, memory, plain.model_dump_json())

    def ready(step: Step, check: bool = False) -> float:
        with tmpfs(memory, f"{4 * mib + SPARE_MIB}m"):
            seconds = step.seconds()
            found = (digest(memory / "model" / shard) for shard in shards)
            require(not check or list(found) == expected, "other weights were opened")
        return seconds

    for step in (sealed, unsealed):  # not samples: they also bring the spool into the page cache
        ready(step, check=True)
    samples = beside.in_turn(partial(ready, sealed), partial(ready, unsealed), rounds)
    work = f"Making {gib(4 * mib)} of sealed weights ready, with {SPARE_MIB} MiB to spare"
    peaks = sealed.megabytes, unsealed.megabytes
    fast = beside.report(work, "unsealed weights", samples, "s", 1.5, memory=peaks)
    return measure.row("beside node memory", [sealed.megabytes], "MB", MOST_MEGABYTES) and fast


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


ROWS = {
    "seal": seal_row,
    "open": open_row,
    "weights": weights_row,
    "wipe": wipe_row,
    "scale": scale_row,
}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; default: all")
    parser.add_argument(
        "--mib", type=int, default=1024, help="weights and wipe take 4 times this, scale 10"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step", choices=list(STEPS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        take_step(options.step, options.rows)
        return True
    rows, size = options.rows or list(ROWS), options.mib * MIB
    require(set(rows) <= ROWS.keys(), f"the rows are {', '.join(ROWS)}")
    require(os.geteuid() == 0, "run this as root: it mounts a tmpfs")
    disk = size * (22 if "scale" in rows else 13 if "weights" in rows else 2)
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
