"""Times a sandbox from a frozen image, from asking for it to its first command's output.

    .venv/bin/python bench/first_command.py [--image X.sif] [--repeats N]

It needs root, and drives the runner's own `Container` with each runtime. The clock starts with
the image in node memory; a run's queue, copying and probes come before that and are left out.
The status is 1 if a runtime misses the target.
"""

import argparse
import os
import resource
import shutil
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import measure

from heldout import layout
from heldout.formats.base import ROLES
from heldout.formats.plan import Blob
from heldout_app.reproduce.image_build import build, root
from heldout_images import tools
from heldout_node import linux
from heldout_node.runner.apptainer import Apptainer
from heldout_node.runner.network import Network
from heldout_node.runner.processes import end_all
from heldout_node.runner.sandbox import Runtime, Sandbox, User
from heldout_simulate.lab.software import open_fuse
from heldout_simulate.runtime import Namespaces
from heldout_simulate.scheduler import unsquashfs_paths

TARGET_MS = 180
USER = User(1_920_000_000, 1_920_000_000)
STEPS = ("load the image", "network namespace", "start PID 1", "heldout-work echo")
WRITABLE = {"tmp": "/tmp", "var-tmp": "/var/tmp", "shm": "/dev/shm", "home": layout.HOME}
WRITABLE |= {"out": "/out"}


def frozen(scratch: Path) -> Path:
    (scratch / "source").mkdir()
    (scratch / "source/README").write_text("A source.\n")
    (scratch / "recipe.toml").write_text('source = "source"\n')
    build.build(scratch / "home", scratch / "recipe.toml", scratch / "image.sif", seconds=600)
    return scratch / "image.sif"


def cpu_seconds() -> float:
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(part.ru_utime + part.ru_stime for part in used)


def once(runtime: Runtime, image: Path, folder: Path) -> tuple[list[float], float]:
    """The milliseconds of each step, and of CPU in all, with the sandbox's ending."""
    for path in (folder, folder / "runtime", *(folder / name for name in WRITABLE)):
        path.mkdir()
        os.chown(path, USER.uid, USER.gid)
    shutil.copyfile(image, folder / "image")
    blob = Blob(kind="sif", digest="0" * 64, size=image.stat().st_size, files=0)
    sandbox = Sandbox(
        name="harness",
        user=USER,
        folder=folder,
        kind="sif",
        binds=[(folder / name, target, True) for name, target in WRITABLE.items()],
        env={},
        command=["heldout-work", "echo", "first output"],
        arguments=[],
        limits={"core": 0},
    )
    cpu, marks = cpu_seconds(), [time.perf_counter()]
    runtime.load(blob, folder / "image", USER)
    marks.append(time.perf_counter())
    network = Network(isolated=True)
    marks.append(time.perf_counter())
    container = runtime.start(sandbox, network, 1 << 16, held=True)
    container.control.recv(1)
    marks.append(time.perf_counter())
    container.release()
    while not container.ended and b"first output" not in container.log.so_far():
        time.sleep(0.0005)
    marks.append(time.perf_counter())
    if container.process.wait() or b"first output" not in container.log.whole():
        sys.exit(f"the sandbox failed: {container.log.whole().decode(errors='replace')}")
    end_all()
    cpu = cpu_seconds() - cpu
    root.remove(folder)
    return [1000 * (end - start) for start, end in pairwise(marks)], 1000 * cpu


def report(name: str, runtime: Runtime, image: Path, memory: Path, repeats: int) -> bool:
    runtime.prepare(memory, dict.fromkeys(ROLES, USER), base=False)
    steps, cpu = zip(
        *(once(runtime, image, memory / "harness") for _ in range(repeats)), strict=True
    )
    print(name)
    met = measure.row("to the first output", [sum(one) for one in steps], "ms", TARGET_MS)
    for step, values in zip(STEPS, zip(*steps, strict=True), strict=True):
        print(f"    {step:<24}{median(values):6.1f} ms")
    print(f"  {'CPU, with the ending':<26}{median(cpu):6.1f} ms")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="built from a recipe; default: the smallest")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("Run this as root.")
    with tempfile.TemporaryDirectory(prefix="heldout-bench-") as name:
        scratch = Path(name)
        image = options.image.resolve() if options.image else frozen(scratch)
        runtimes: dict[str, Runtime] = {
            "simulator": Namespaces([Path(path) for path in unsquashfs_paths()]),
            "Apptainer": Apptainer(str(tools.apptainer())),
        }
        print(f"image: {image.stat().st_size / 1e6:.0f} MB; load average: {os.getloadavg()[0]:.1f}")
        scratch.chmod(0o711)
        memory = scratch / "memory"
        memory.mkdir()
        linux.prctl(linux.SET_CHILD_SUBREAPER, 1)
        linux.private_mounts()
        linux.mount("memory", memory, "tmpfs", options="mode=0755")
        try:
            os.chdir(memory)
            open_fuse()
            met = [report(n, r, image, memory, options.repeats) for n, r in runtimes.items()]
        finally:
            os.chdir("/")
            linux.unmount(memory, linux.DETACH)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
