"""What a run's sealed results say about its score: error statuses, and the harness's warnings.

Neither is public, since the model could write a message into them. Only the evaluator sees them.
"""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from heldout import archive, bounded_json
from heldout.errors import EvidenceError
from heldout.formats.base import printable
from heldout_app.evaluator import sealed_files
from heldout_app.home.home import Home
from heldout_node.relay.tally import LINE_BYTES

_MOST_SUMMARY_BYTES = 1 << 20
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Notes:
    """`error_replies` counts replies by their status, and is None if there is no call log."""

    error_replies: dict[str, int] | None = None
    warnings: list[str] = field(default_factory=list)


def read(home: Home, path: Path, digest: str | None) -> Notes:
    """Read a verified bundle's notes. There are none if this home cannot open its results."""
    errors, warnings = None, []
    try:
        for name, body in sealed_files.each(home.results_identity, path, digest) if digest else ():
            if name == "logs/calls.log":
                errors = _error_replies(body)
            elif name == "out/summary.json" and body.size <= _MOST_SUMMARY_BYTES:
                warnings = warnings_in(body.read())
    except EvidenceError:
        return Notes()
    return Notes(errors, warnings)


def warnings_in(summary: bytes) -> list[str]:
    """Return a summary's warnings, fit for a terminal. Any harness may write any such file."""
    try:
        found = bounded_json.read(summary, 10_000)
    except EvidenceError:
        return []
    said = found.get("warnings") if isinstance(found, dict) else None
    if not isinstance(said, list):
        return []
    return [printable(line, 600) for line in said if isinstance(line, str)][:_MOST_WARNINGS]


def _error_replies(log: archive.Member) -> dict[str, int]:
    statuses = Counter[bytes]()
    while lines := log.read(4096 * LINE_BYTES):
        statuses.update(b"".join(line.split(b" ", 2)[1:2]) for line in lines.splitlines())
    return {s.decode(): n for s, n in sorted(statuses.items()) if s.isdigit() and s >= b"400"}
