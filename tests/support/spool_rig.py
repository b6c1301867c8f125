"""A run whose harness waits, and a spool that is full for that run's node alone."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from heldout_node import linux, procfs
from rig import ECHO_HARNESS, until

WAITING = f"""\
import os, time
open("/tmp/held", "w").write(os.environ["TOKEN"])
while os.path.exists("/tmp/held"): time.sleep(0.02)
{ECHO_HARNESS}"""


class HeldRun:
    """Make it before the run, and call `find` once that has been started."""

    def __init__(self, desk, state="run/heldout"):
        self._token, self._state = secrets.token_hex(8), state
        self.plan = desk.plan(harness_program=WAITING, harness={"env": {"TOKEN": self._token}})

    def find(self):
        """The oldest process that sees the run's node memory shares its mounts with the epilog."""
        _, self.pid, self.held = min(until(lambda: list(self._seeing())))
        self.job = self.held.parents[3]
        self.run_folder = json.loads((self.job / "notes.json").read_text())["mailbox"]

    def _seeing(self):
        pattern = f"{self._state}/runs/*/memory/harness/tmp/held"
        # Newest first: once one process sees the file, so do the older ones looked at after it.
        for started, pid in sorted(_processes(), reverse=True):
            with suppress(OSError):
                for held in Path(f"/proc/{pid}/root").glob(pattern):
                    if held.read_text() == self._token:
                        yield started, pid, held

    @contextmanager
    def spool_full(self):
        """The mailbox is covered by a file system with no free block."""
        with ThreadPoolExecutor(1) as thread, open(f"/proc/{self.pid}/ns/mnt") as mounts:

            def cover():
                linux.unshare(linux.NEWNS)  # a thread must have its own root before it can move
                linux.setns(mounts.fileno(), linux.NEWNS)
                linux.mount("full", self.run_folder, "tmpfs", options="size=4k")
                Path(self.run_folder, "filler").write_text("x")

            thread.submit(cover).result()
            try:
                yield
            finally:
                thread.submit(linux.unmount, self.run_folder, linux.DETACH).result()

    def await_refused_writes(self, count):
        """Each attempt makes a file and removes it. Also returns if the job gives up."""
        folder, seen = Path(f"/proc/{self.pid}/root{self.run_folder}"), set()

        def enough():
            with suppress(OSError):
                seen.add(int(folder.stat().st_mtime * 2))
            return len(seen) > count or not self.job.exists()

        until(enough)

    def let_go(self):
        """Returns once the harness has given its score."""
        self.held.unlink()
        metrics = self.held.parents[1] / "out/metrics.json"
        until(lambda: metrics.exists() or not self.job.exists())

    def await_wipe(self):
        until(lambda: not self.job.exists())


def _processes():
    for pid, _ in procfs.processes():
        with suppress(*procfs.GONE):
            yield int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]), pid


def outlasts_a_full_spool(desk, run):
    """The spool is full from before the harness ends until several writes have failed."""

    def meanwhile(process):
        run.find()
        with run.spool_full():
            run.let_go()
            run.await_refused_writes(3)

    return desk.run(run.plan, meanwhile)


def is_cancelled_with_a_full_spool(desk, run, cancel):
    """The spool is full until the job has ended and its node has been wiped."""

    def meanwhile(process):
        run.find()
        with run.spool_full():
            cancel()
            run.await_wipe()

    return desk.run(run.plan, meanwhile)
