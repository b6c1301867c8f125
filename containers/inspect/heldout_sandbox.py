"""A client for heldout's sandboxes. Copy this file into a harness; it needs only Python 3.8.

with Sandbox() as sandbox:
    sandbox.write("solution.py", code)
    passed = sandbox.run(["python3", "solution.py"], seconds=10).status == 0
"""

from __future__ import annotations

import base64
import json
import os
import socket
from contextlib import suppress
from dataclasses import dataclass


class SandboxError(Exception):
    """The runner refused a request or has gone. This is no fault of the model's."""


@dataclass(frozen=True)
class Result:
    status: int | None  # None if the command was stopped
    stopped: str | None  # "time", "memory", or "ended" if the whole sandbox has
    stdout: bytes
    stderr: bytes
    cut: bool  # whether the output was longer than sandbox.output_bytes


class Sandbox:
    """A fresh container, until `close`. Making one waits while all slots are in use."""

    def __init__(self) -> None:
        if "HELDOUT_SANDBOX_SOCKET" not in os.environ:
            raise SandboxError("the plan has no sandbox. Add [sandbox] with an image.")
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(os.environ["HELDOUT_SANDBOX_SOCKET"])
        self._replies = self._link.makefile("rb")
        self.limits = self._reply()

    def run(
        self,
        command: list[str],
        input: bytes = b"",
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        seconds: float | None = None,
    ) -> Result:
        """Run a command with no shell, and wait for it. One thread may do so at a time.

        Raises ValueError for a command that cannot be sent, as a model may well write one.
        """
        request = {"run": command, "cwd": cwd, "env": env or {}, "seconds": seconds}
        line = json.dumps({**request, "input": base64.b64encode(input).decode()}).encode()
        if len(line) > 2 * self.limits["output_bytes"]:
            raise ValueError("the command and its input are larger than sandbox.output_bytes")
        self._link.sendall(line + b"\n")
        said = self._reply()
        if "error" in said:
            raise ValueError(said["error"])
        streams = (base64.b64decode(said[name]) for name in ("stdout", "stderr"))
        return Result(said["status"], said["stopped"], *streams, said["cut"])

    def write(self, path: str, content: bytes | str) -> None:
        """Write a file, and any folders above it. Raises OSError."""
        data = content.encode() if isinstance(content, str) else content
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat >"$1"'
        _succeeded(self.run(["/bin/sh", "-c", script, "write", path], data), path)

    def read(self, path: str) -> bytes:
        """A file's content. Raises OSError."""
        return _succeeded(self.run(["cat", "--", path]), path).stdout

    def close(self) -> None:
        """Have the runner remove the sandbox, with all its files and processes."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)  # ends a command that another thread waits for
        self._replies.close()
        self._link.close()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _reply(self) -> dict:
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            raise SandboxError("the runner has closed the sandbox")
        return json.loads(line)


def _succeeded(result: Result, path: str) -> Result:
    if result.status != 0 or result.cut:
        why = "it is too large" if result.cut else result.stderr.decode(errors="replace").strip()
        raise OSError(f"{path}: {why or result.stopped}")
    return result
