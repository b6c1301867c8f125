"""The execution record. Model and harness can influence it, so it leaves only in the results."""

import hashlib
import json
import mimetypes
import os
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from heldout import archive, sif
from heldout.errors import ReasonError
from heldout.formats.base import printable
from heldout.formats.plan import Plan
from heldout.verdict import layers
from heldout_node.runner import observe
from heldout_node.runner.container import Container
from heldout_node.runner.processes import descendants
from heldout_node.runner.results import Notes

_INVENTORY, _INVENTORY_BYTES = "inventory.cdx.json", 8 << 20
_TREE_BYTES = 20 << 10
_DETAIL = 200  # characters, each at most two bytes in JSON


class Execution:
    def __init__(self) -> None:
        self._inventories: dict[str, bytes] = {}
        self.checks: dict[str, str | None] = {}
        self._processes: dict[tuple[int, int], dict[str, Any]] = {}
        self._room, self._cut = _TREE_BYTES, False
        self._use: dict[str, float] = {}
        self._began = self._next_look = self._cpu_before = 0.0

    def note_image(self, role: str, image: Path) -> None:
        if inventory := sif.attachment(image, _INVENTORY, _INVENTORY_BYTES):
            self._inventories[role] = inventory

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except ReasonError as error:
            self.checks[name] = str(error)
            raise
        self.checks[name] = None

    def begin(self) -> None:
        self._began, self._cpu_before = time.monotonic(), _children_cpu()
        self._next_look = self._began + 0.05

    def look(self, containers: Mapping[str, Container]) -> None:
        """Sample the processes, ever more seldom, so that a long run pays next to nothing."""
        if (now := time.monotonic()) >= self._next_look:
            self._sample(containers)
            self._next_look = now + min(5, 0.1 + (now - self._began) / 4)

    def end(self, containers: Mapping[str, Container], memory: Path) -> None:
        space = os.statvfs(memory)
        self._use = {
            "harness_seconds": round(time.monotonic() - self._began, 3),
            # The kernel counts a child once it has ended, and only the harness has.
            "ended_cpu_seconds": round(_children_cpu() - self._cpu_before, 3),
            "node_memory_bytes": (space.f_blocks - space.f_bfree) * space.f_frsize,
        }
        self._sample(containers)

    def _sample(self, containers: Mapping[str, Container]) -> None:
        for role, container in containers.items():
            if container.process.returncode is not None:
                continue  # its pid may be another's by now
            for pid, status in descendants(container.process.pid).items():
                with suppress(OSError, KeyError):  # it has ended
                    self._note_process(role, pid, status)

    def _note_process(self, role: str, pid: int, status: dict[str, list[str]]) -> None:
        numbers = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read(_DETAIL).replace(b"\0", b" ").decode(errors="replace")
        seen = {
            "part": role,
            "pid": pid,
            "parent": int(status["PPid"][0]),
            "command": printable(command),
            "cpu_seconds": (int(numbers[11]) + int(numbers[12])) / os.sysconf("SC_CLK_TCK"),
            "peak_bytes": int(status["VmHWM"][0]) * 1024,
        }
        key = pid, int(numbers[19])  # with its start time, since a pid comes round again
        before = len(json.dumps(self._processes[key])) + 2 if key in self._processes else 0
        if (growth := len(json.dumps(seen)) + 2 - before) > self._room:
            self._cut = True
        else:
            self._processes[key], self._room = seen, self._room - growth

    def notes(self, plan: Plan, out: list[archive.Entry]) -> Notes:
        listed = {f"{role}.cdx.json": (data, len(data)) for role, data in self._inventories.items()}
        return {"execution.json": self._encode(plan, out), **listed}

    def _encode(self, plan: Plan, out: list[archive.Entry]) -> tuple[bytes, int]:
        """The record, and a bound on its size that no process and no failed check can move."""
        host = os.uname()
        steady = {
            "version": 1,
            "kernel": f"{host.sysname} {host.release} {host.version}",
            "cpu": dict(zip(("model", "features"), observe.cpu_facts(), strict=True)),
            "cores": len(os.sched_getaffinity(0)),
            "layers": [asdict(layer) for layer in layers.of(plan)],
            "inventories": {r: hashlib.sha256(i).hexdigest() for r, i in self._inventories.items()},
            "artifacts": [_artifact(entry.name, entry.path) for entry in out if not entry.is_dir],
        }
        checks = [
            {"check": name, "status": "failed" if fault else "passed", "detail": _brief(fault)}
            for name, fault in self.checks.items()
        ]
        varying = {"resources": self._use, "processes_cut": self._cut, "checks": checks}
        whole = steady | varying | {"processes": list(self._processes.values())}
        declared = [*plan.validation.files, *plan.validation.relations, "harness", "out", "metrics"]
        bound = len(json.dumps(steady)) + _TREE_BYTES + 512
        bound += sum(len(json.dumps(name)) + 2 * _DETAIL + 64 for name in declared)
        return json.dumps(whole).encode(), bound


def _children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _brief(fault: str | None) -> str:
    return printable(fault or "", _DETAIL).encode("ascii", "replace").decode()


def _artifact(name: str, path: Path | None) -> dict[str, Any]:
    assert path
    with path.open("rb") as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
    kind = mimetypes.types_map.get(path.suffix.lower(), "application/octet-stream")
    return {"name": name, "type": kind, "size": size, "sha256": digest}
