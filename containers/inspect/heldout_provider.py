"""heldout's sandbox as one of Inspect's sandbox providers. Importing this file registers it."""

import errno
import os
import threading
from collections.abc import Callable
from typing import Any

import anyio
from heldout_sandbox import Result, Sandbox
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
    store,
)

# The adapter looks for this key in the store of a sample that ended with an error.
TROUBLE = "heldout:sandbox"
_EXHAUSTED = (b"No space left on device", b"Resource temporarily unavailable", b"Cannot fork")
_FILE_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOSPC, errno.EROFS)
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && tee -- "$1" >/dev/null'


@sandboxenv(name="heldout")
class HeldoutSandbox(SandboxEnvironment):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox, self._lock = sandbox, threading.Lock()

    @classmethod
    def default_concurrency(cls) -> int:
        return int(os.environ.get("HELDOUT_SANDBOXES_AT_ONCE", 1))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Any, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await _in_thread(Sandbox))}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            environment.as_type(HeldoutSandbox)._sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        done = await self._run(cmd, input, user, cwd=cwd, env=env, seconds=timeout or None)
        assert done.status is not None
        return ExecResult(done.status == 0, done.status, _text(done.stdout), _text(done.stderr))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self._on_file(["/bin/sh", "-c", _WRITE, "write", file], contents, user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        content = await self._on_file(["cat", "--", file], None, user)
        try:
            return content.decode() if text else content
        except UnicodeDecodeError as error:
            _blamed(error)
            raise

    async def _on_file(self, command: list[str], input: Any, user: str | None) -> bytes:
        done = await self._run(command, input, user, env={"LC_ALL": "C"})
        if done.status == 0:
            return done.stdout
        said = _text(done.stderr).strip()
        code = next((n for n in _FILE_ERRORS if said.endswith(os.strerror(n))), errno.EIO)
        error = OSError(code, said, command[-1])
        if code == errno.EROFS:  # the task names a folder of the image, so no model could pass
            raise error
        raise _blamed(error)

    async def _run(
        self, command: list[str], input: Any, user: str | None, **options: Any
    ) -> Result:
        if user is not None:
            raise SandboxUserUnsupportedError("heldout's sandbox has one user. Remove `user`.")

        def run() -> Result:
            data = input.encode() if isinstance(input, str) else input or b""
            with self._lock:  # Inspect runs a reply's tool calls side by side
                return self._sandbox.run(command, data, **options)

        try:
            done = await _in_thread(run)
        except ValueError as error:  # too large, or with a null byte
            raise _blamed(SandboxUnavailableError(f"The command was not run: {error}")) from None
        output = _text(done.stderr + done.stdout) if done.stopped or done.cut else None
        if done.stopped == "time":
            raise _blamed(SandboxTimeoutError("The command took too long.", output))
        if done.stopped:
            why = "used too much memory" if done.stopped == "memory" else "has ended"
            raise _blamed(SandboxUnavailableError(f"The sandbox {why}."))
        if done.cut:
            limit = f"{self._sandbox.limits['output_bytes']} bytes"
            raise _blamed(OutputLimitExceededError(limit, output))
        if any(sign in done.stderr for sign in _EXHAUSTED):
            store().set(TROUBLE, "It ran out of disk or processes.")
        return done


def _blamed(error: Exception) -> Exception:
    """Note an error that the model's code can cause, and that so must not fail the whole run."""
    store().set(TROUBLE, str(error)[:300])
    return error


async def _in_thread(work: Callable[[], Any]) -> Any:
    # A limiter of its own: samples that wait for a slot must not hold up those that have one.
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)


def _text(output: bytes) -> str:
    return output.decode(errors="replace")


# These take the place of Inspect's own two. Its `local` would run commands beside the labels.
@sandboxenv(name="inspect_ai/local")
class _Local(HeldoutSandbox):
    pass


@sandboxenv(name="inspect_ai/docker")
class _Docker(HeldoutSandbox):
    @classmethod
    def config_files(cls) -> list[str]:
        """Inspect finds these beside a task, so that the evaluator is told they went unused."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "Dockerfile"]
