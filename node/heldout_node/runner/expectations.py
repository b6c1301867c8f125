"""Makes the checks of /out that the plan declares."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from heldout import archive, relations, validation
from heldout.formats.plan import Expected, Validation

_SECONDS = 120  # for all files: a schema's pattern can take for ever on text that a model chose


class _OutOfTime(BaseException):
    """No `except Exception` on the way may take it for a fault of one file."""


def outcomes(
    declared: Validation, out: list[archive.Entry], metrics: dict[str, float]
) -> dict[str, str | None]:
    """Make the declared checks, and return each one's fault, or None where it passed."""
    paths = {entry.name: entry.path for entry in out if not entry.is_dir}
    found: dict[str, str | None] = {f"file {name}": "out of time" for name in declared.files}
    with _time_limit():
        for name, expected in declared.files.items():
            found[f"file {name}"] = _fault(paths.get(name), expected)
    for relation in declared.relations:
        found[f"relation {relation}"] = None if relations.holds(relation, metrics) else "is false"
    return found


def _fault(path: Path | None, expected: Expected) -> str | None:
    if path is None:
        return "is not in /out"
    with path.open("rb") as file:
        if not any(piece.strip() for piece in iter(lambda: file.read(1 << 16), b"")):
            return "is empty"
    if not (expected.json_schema or expected.ranges):
        return None
    if path.stat().st_size > validation.MAX_JSON_BYTES:
        return f"is larger than the {validation.MAX_JSON_BYTES} bytes that can be checked"
    return validation.fault(path.read_bytes(), expected)


@contextmanager
def _time_limit() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS)
    try:
        yield
    except _OutOfTime:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
