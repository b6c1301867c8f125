"""What harness and runner say on the sandbox socket: one line of JSON for each message.

A connection is one sandbox. The runner speaks first, once the sandbox is ready, and then answers
each command. docs/reference/sandbox.md describes the messages.
"""

import base64
import json
import shlex
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from heldout.formats.base import Format
from heldout.formats.plan import Variable

Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]


def _base64(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


class Command(Format):
    run: list[Word] = Field(min_length=1)
    input: Annotated[str, AfterValidator(_base64)] = ""
    cwd: Word | None = None
    env: dict[Variable, Word] = {}
    seconds: Annotated[float, Field(gt=0)] | None = None

    def script(self) -> bytes:
        """The command as the sandbox's shell reads it."""
        lines = ['cd -- "${HELDOUT_WORKDIR:-$HOME}" || exit 126']
        lines += [f"cd -- {shlex.quote(self.cwd)} || exit 126"] if self.cwd else []
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.env.items()]
        return "\n".join([*lines, f"exec {shlex.join(self.run)}\n"]).encode()


@dataclass(frozen=True)
class Result:
    """A command has either a status, or the limit that stopped it."""

    status: int | None
    stopped: str | None  # "time", "memory" or "ended"
    stdout: bytes = b""
    stderr: bytes = b""
    cut: bool = False  # whether either stream was longer than the limit

    def encode(self) -> bytes:
        streams = {n: base64.b64encode(getattr(self, n)).decode() for n in ("stdout", "stderr")}
        return line(vars(self) | streams)


def line(message: dict[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"
