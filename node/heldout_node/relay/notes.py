"""The relay's own log: why the first few calls of each kind did not go through.

Only the evaluator can read it. It quotes request lines, which the harness words, and never a
header, a body or anything that the model sent.
"""

import contextlib
import json
import os
import threading

from .framing import Request
from .peer import Cause, Fault, Side
from .refusals import explain

LINES_OF_A_KIND = 5
_QUOTED_CHARACTERS = 100


class Notes:
    """Shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._written: dict[tuple[Side, Cause], set[str]] = {}

    def add(self, fault: Fault, request: Request | None, replying: bool) -> None:
        if (answer := explain(fault)) is None:
            return
        status, message = answer
        line = f"relay: {'cut off' if replying else status} {_quote(request)}: {message}\n"
        with self._lock:
            written = self._written.setdefault((fault.side, fault.cause), set())
            if len(written) < LINES_OF_A_KIND and line not in written:
                written.add(line)
                with contextlib.suppress(OSError):  # A lost hint should not end the run.
                    os.write(2, line.encode())


def _quote(request: Request | None) -> str:
    if request is None:
        return "(no request line)"
    line = request.method + b" " + request.target
    quoted = json.dumps(line[:_QUOTED_CHARACTERS].decode("latin-1"))
    return quoted + ("..." if len(line) > _QUOTED_CHARACTERS else "")
