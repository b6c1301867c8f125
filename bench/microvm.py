"""Forks of a 512 MB microVM under emulation, beside a bare QEMU restore of the same snapshot.

    .venv/bin/python bench/microvm.py [--rounds N]

The snapshot lies unpacked in /dev/shm, as it would in node memory. heldout's side is the code that
a run's container executes. The bare side restores the guest and gives it the same command, with
no new clock, no reseeding and no dropping of caches.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import beside
import measure

from heldout import sif
from heldout_images import microvm, tools
from heldout_node import procfs
from heldout_node.microvm import qemu, supervisor
from heldout_node.microvm.guest import Guest
from heldout_node.runner import microvm as runner

MEMORY, DISK = 512 << 20, 1 << 30
RECIPE = f"""
source = "source"
setup = "source/setup.sh"
isolation = "microvm"
microvm = {{ memory = {MEMORY}, disk = {DISK} }}
"""
FILL = "for place in /dev/shm /run; do yes | head -c 180M >$place/held; done"
SETUPS = {"with its memory in use": FILL, "that is idle": "true"}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def built(folder: Path, setup: str) -> qemu.Machine:
    """Build a snapshot, and put it where a run would have it."""
    (folder / "source").mkdir(parents=True)
    (folder / "source/setup.sh").write_text(setup)
    (folder / "recipe.toml").write_text(RECIPE)
    stored, image = folder / "built.sif", folder / "image"
    measure.seconds([measure.HELDOUT, "build", str(folder / "recipe.toml"), "-o", str(stored)])
    copying = timed(lambda: sif.digest_of(Path(shutil.copyfile(stored, image))))
    root, extents, site = sif.extent(image), runner.snapshot_in(image), microvm.site_tools()
    assert root
    assert extents
    machine = qemu.Machine(site, site / "kernel", folder, image, *root, MEMORY, DISK, 1)
    unpacking = timed(lambda: supervisor.thaw(machine, extents))
    size = image.stat().st_size / 1e6
    print(
        f"    copying and hashing its {size:.0f} MB: {copying:.2f} s; unpacking: {unpacking:.2f} s"
    )
    return machine


def after_a_command(guest: Guest) -> Guest:
    if guest.wait(guest.start(*supervisor.entering(["true"], {}))):
        sys.exit("the guest's command failed")
    return guest


def first_command(start: Callable[[qemu.Machine], Guest], machine: qemu.Machine) -> float:
    started = time.perf_counter()
    guest = after_a_command(start(machine))
    seconds = time.perf_counter() - started
    guest.qemu.close()
    return seconds


def cold_boot(machine: qemu.Machine) -> float:
    with tempfile.TemporaryDirectory(dir=machine.folder) as name:
        tools.call(["cp", "--sparse=always", machine.folder / qemu.DISK, name], "copy the disk")
        return first_command(Guest.boot, replace(machine, folder=Path(name)))


def container_start(machine: qemu.Machine) -> float:
    """Apptainer and the supervisor's imports, which come before QEMU in a run."""
    if not (copy := machine.folder / "tools").exists():
        runner.copy_tools(machine.tools, copy)
    start = [str(tools.apptainer()), "--quiet", "exec", "--userns", f"--bind={copy}:/app"]
    command = [word.replace("; main()", "") for word in runner.command("supervisor")]
    return measure.seconds([*start, str(copy / "base.sif"), *command])


def megabytes(machine: qemu.Machine, count: int) -> float:
    """The snapshot's files, and each QEMU's own pages and its share of the programs."""
    guests = [after_a_command(supervisor.fork(machine)) for _ in range(count)]
    used = sum((machine.folder / name).stat().st_blocks * 512 for name in supervisor.PACKED)
    for guest in guests:
        fields = procfs.fields(f"/proc/{guest.qemu.process.pid}/smaps_rollup")
        used += 1024 * (int(fields["Pss_Anon"][0]) + int(fields["Pss_File"][0]))
    for guest in guests:
        guest.qemu.close()
    return used / 1e6


def compare(folder: Path, name: str, rounds: int) -> bool:
    print(f"A guest {name}; load average: {os.getloadavg()[0]:.1f}")
    machine = built(folder, SETUPS[name])
    samples = beside.in_turn(
        lambda: first_command(supervisor.fork, machine),
        lambda: first_command(Guest.restore, machine),
        rounds,
    )
    quick = beside.report("A fork's first command", "bare restore", samples, "s", 1.25)
    print(f"    cold boot: {median(cold_boot(machine) for _ in range(3)):.2f} s")
    print(f"    the container's start: {median(container_start(machine) for _ in range(5)):.2f} s")
    one, ten = megabytes(machine, 1), megabytes(machine, 10)
    return beside.report("The memory of ten forks", "one fork", ([ten], [one]), "MB", 2) and quick


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=25)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(prefix="heldout-bench-", dir="/dev/shm") as name:
        os.environ["HELDOUT_HOME"] = f"{name}/home"
        met = [compare(Path(name, str(n)), each, rounds) for n, each in enumerate(SETUPS)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
