"""One sandbox, from its start to its removal. All that runs in it is hostile.

Its PID 1 is a shell that runs one script for each byte on its control socket, so an image needs
no program of ours. The runner never opens a file that the sandbox could have made.
"""

import base64
import errno
import os
import selectors
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from heldout import layout
from heldout.errors import ReasonError
from heldout.formats.plan import SANDBOX, Plan
from heldout_node import linux, procfs
from heldout_node.root import wipe
from heldout_node.runner import launcher
from heldout_node.runner.memory import Memory
from heldout_node.runner.network import Network
from heldout_node.runner.processes import tree
from heldout_node.runner.sandbox import Runtime
from heldout_node.runner.tools.messages import Command, Result
from heldout_node.runner.watchdog import exceeds

_IN = layout.COMMANDS.target
_LOOP = (
    f"while read -r _; do /bin/sh {_IN}/command <{_IN}/stdin >{_IN}/stdout 2>{_IN}/stderr; "
    "echo $? >&0; done"
)
_STREAMS = ("stdout", "stderr")
LOOK_SECONDS = 0.1  # between two looks at its memory
_STOP_SECONDS = 2.0  # for an overdue command to end, before the whole sandbox is ended


class FreshSandbox:
    def __init__(
        self, plan: Plan, memory: Memory, runtime: Runtime, slot: int, network: Network
    ) -> None:
        """Start it, without waiting. Each slot has a uid of its own, and holds one at a time."""
        assert plan.sandbox
        self._limits, self.network = plan.sandbox.limits, network
        spec = layout.containers(plan)[SANDBOX]
        self._user = user = memory.user(spec, slot)
        folder = memory.slot_folder(spec, slot)
        # Two file systems, so that one whose disk is full can still be told to empty it.
        self._disk, self._commands = folder / "disk", folder / "commands"
        files = 1000 + self._limits.disk // 4096
        _mount(self._disk, f"size={self._limits.disk},nr_inodes={files}")
        _mount(self._commands, f"size={4 * self._limits.output_bytes + (1 << 20)}")
        self.devices = {self._disk.stat().st_dev, self._commands.stat().st_dev}
        shared = launcher.describe(spec, plan, memory, {})
        binds = list(shared.binds)
        for bind in spec.binds:
            if bind.origin == "sandbox-disk":
                source = Path(f"{self._disk if bind.writable else self._commands}{bind.source}")
                memory.make_folder(source, user)
                binds.append((source, bind.target, bind.writable))
        own = replace(
            shared,
            user=user,
            folder=folder,
            shared_image=shared.image,
            binds=binds,
            command=["eval", _LOOP],
            limits=shared.limits | {"nproc": self._limits.processes},
        )
        self.container = runtime.start(own, network, 1024, held=False)
        self._stopped: str | None = None
        self._helpers: list[psutil.Process] = []

    def note_helpers(self) -> None:
        """Remember the runtime's processes, which become our orphans if it ends by itself."""
        self._helpers = tree(self.container.process.pid)

    def run(self, command: Command, abandoned: Callable[[], bool]) -> Result:
        """Run one command. It is given up once `abandoned` says so."""
        if self._stopped:
            return Result(None, self._stopped)
        seconds = min(command.seconds or self._limits.command_seconds, self._limits.command_seconds)
        began, deadline = time.clock_gettime(time.CLOCK_BOOTTIME), time.monotonic() + seconds
        with ExitStack() as opened, selectors.PollSelector() as waiting:
            output = _Output(self._limits.output_bytes)
            for name, pipe in self._hand_over(command, opened).items():
                waiting.register(pipe, selectors.EVENT_READ, name)
            waiting.register(self.container.control, selectors.EVENT_READ)
            said, overdue, next_look = None, False, time.monotonic() + LOOK_SECONDS
            while said is None and not self._stopped:
                for key, _ in waiting.select(0.01 if overdue else LOOK_SECONDS):
                    if key.data:
                        output.take(key.data, key.fd)
                    else:
                        said = self.container.message()
                if said is not None:
                    break
                now = time.monotonic()
                if overdue := now > deadline:
                    self._kill(started_after=began)
                if now > deadline + _STOP_SECONDS or abandoned():
                    self._stop("ended")
                if now > next_look:
                    self.check_memory()
                    next_look = time.monotonic() + LOOK_SECONDS
            for key in waiting.get_map().values():
                if key.data:  # a pipe holds no more than one read takes
                    output.take(key.data, key.fd)
        status = int(said) if said and said.strip().isdigit() and len(said) <= 4 else None
        if status is None:
            self._stop("ended")
        stopped = "time" if overdue else self._stopped
        stdout, stderr = (bytes(output.kept[name]) for name in _STREAMS)
        return Result(None if stopped else status, stopped, stdout, stderr, output.cut)

    def _hand_over(self, command: Command, opened: ExitStack) -> dict[str, int]:
        """Lay out a command's files, tell PID 1, and return the pipes of its output.

        Each is new, since what an earlier command left running may hold the old one.
        """
        folder, pipes = self._commands / layout.COMMANDS.name, {}
        contents = {"command": command.script(), "stdin": base64.b64decode(command.input)}
        try:
            for name in (*contents, *_STREAMS):
                (path := folder / name).unlink(missing_ok=True)
                if name in contents:
                    path.write_bytes(contents[name])
                else:
                    os.mkfifo(path, 0o600)
                    pipes[name] = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                    opened.callback(os.close, pipes[name])
                os.chown(path, self._user.uid, self._user.gid)
            self.container.control.send(b"\n", socket.MSG_DONTWAIT)
        except (ConnectionError, BlockingIOError):
            self._stop("ended")
        except OSError as error:
            if error.errno != errno.ENOSPC:  # it can fill this too, by holding old files open
                raise
            self._stop("ended")
        return pipes

    def check_memory(self) -> None:
        """End the sandbox if its processes use more than they may."""
        if not self._stopped and exceeds(self._inside(), self._limits.memory):
            self._stop("memory")

    def _inside(self) -> list[psutil.Process]:
        """Its processes, with PID 1 first. The runtime's helpers are not among them."""
        if self.container.ended:  # its pid may be another's by now
            return []
        depth, found = len(procfs.fields("/proc/self/status")["NSpid"]), []
        for process in tree(self.container.process.pid):
            with suppress(*procfs.GONE):
                if len(procfs.fields(f"/proc/{process.pid}/status")["NSpid"]) > depth:
                    found.append(process)
        return found

    def _kill(self, *, started_after: float) -> None:
        """Kill one command's processes, and spare any server that an earlier one started."""
        tick = int(started_after * os.sysconf("SC_CLK_TCK"))
        for process in self._inside()[1:]:
            with suppress(psutil.Error, *procfs.GONE):
                said = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2]
                if int(said.split()[19]) >= tick:
                    process.kill()

    def _stop(self, why: str) -> None:
        """Kill PID 1. The kernel then kills all the others, however fast they fork."""
        if self._stopped is None:
            self._stopped = why
            for init in self._inside()[:1]:
                with suppress(psutil.NoSuchProcess):
                    init.kill()

    def remove(self) -> None:
        """Return once nothing of it is left. Raises ReasonError."""
        started, helpers = self.container.process, self._helpers
        self._stop("ended")
        self.container.control.close()
        with suppress(subprocess.TimeoutExpired):
            started.wait(_STOP_SECONDS)  # the runtime unmounts the image
        started.kill()
        for helper in helpers:
            with suppress(psutil.NoSuchProcess):
                helper.kill()
        started.wait()
        # Orphans are ours to reap, and until then they count against the slot's processes.
        if psutil.wait_procs(helpers, timeout=launcher.OWN_SECONDS)[1]:
            raise ReasonError("sandbox-failed", "one of its processes cannot be ended")
        for mounted in (self._disk, self._commands):
            if not wipe.overwrite(mounted):
                raise ReasonError("sandbox-failed", "its files cannot be overwritten")
            linux.unmount(mounted, linux.DETACH)
        self.network.close()


class _Output:
    """The start of each of a command's two streams."""

    def __init__(self, limit: int) -> None:
        self._limit, self.cut = limit, False
        self.kept = {name: bytearray() for name in _STREAMS}

    def take(self, name: str, pipe: int) -> None:
        with suppress(BlockingIOError):
            data, room = os.read(pipe, 1 << 20), self._limit - len(self.kept[name])
            self.kept[name] += data[:room]
            self.cut |= len(data) > room


def _mount(folder: Path, options: str) -> None:
    folder.mkdir(exist_ok=True)
    linux.mount(SANDBOX, folder, "tmpfs", linux.NOSUID | linux.NODEV, f"mode=0711,{options}")
