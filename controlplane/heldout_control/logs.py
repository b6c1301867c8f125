"""JSON lines on stderr. Callers pass names, numbers and digests: never a token, a code or a key."""

import json
import logging
import sys
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

_LOG = logging.getLogger("heldout")


def configure() -> None:
    """Send events, and libraries' warnings, to stderr. Until then, events go nowhere."""
    logging.basicConfig(handlers=[_JsonLines()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _LOG.setLevel(logging.INFO)


def event(name: str, /, **fields: object) -> None:
    """Log one event as a JSON line, with these fields."""
    _LOG.info(name, extra={"fields": fields})


def fault(error: BaseException) -> dict[str, object]:
    """Describe an unexpected error by type and place, without its message, which may be secret."""
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    where = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
    return {"error": type(error).__name__, "where": where}


class _JsonLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        now = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: dict[str, object] = {"time": now}
        if record.name == _LOG.name:
            line |= {"event": record.msg, **getattr(record, "fields", {})}
        else:
            said = record.getMessage().partition("\n")[0]
            line |= {"event": "warning", "source": record.name, "message": said}
        if record.exc_info and record.exc_info[1]:
            line |= fault(record.exc_info[1])
        with suppress(OSError):  # a full log disk must not stop the work
            sys.stderr.write(json.dumps(line, default=str) + "\n")
            sys.stderr.flush()
