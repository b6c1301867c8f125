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
    """Libraries' warnings take the same form. Until this is called, events go nowhere."""
    logging.basicConfig(handlers=[_JsonLines()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _LOG.setLevel(logging.INFO)


def event(name: str, /, **fields: object) -> None:
    _LOG.info(name, extra={"fields": fields})


def fault(error: BaseException) -> dict[str, object]:
    """Where an unexpected error arose. Its message is left out, as it may quote any value."""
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
