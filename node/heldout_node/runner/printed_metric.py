"""Reads a metric from what the harness printed."""

import re
import signal
from collections import deque

from heldout.errors import ReasonError

_SEARCH_SECONDS = 10.0  # a pattern can take exponential time, while the data lies open
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GOES_ON = re.compile(r"([.,]|[eE][-+]?)?\d")
_BEGAN_EARLIER = re.compile(r"(\d[.,]?|\d[eE][-+]?|(^|[\s:=(])[-.\N{MINUS SIGN}])\Z")


def read(name: str, pattern: str, printed: bytes) -> float:
    """The number in the first group of the pattern's last match. Raises ReasonError."""
    text = _COLOUR.sub("", printed.decode(errors="replace")).replace("\r", "\n")
    match = _last_match(name, pattern, text)
    if match is None:
        raise ReasonError("metrics-missing", f"the end of the output has no match for {name}")
    found = (match[1] or "").strip()
    if not _NUMBER.fullmatch(found):
        raise ReasonError("metrics-invalid", f"{name} matched {found!r}, which is no number")
    start = text.index(found, match.start(1))
    before = text[max(0, start - 3) : start]
    if _GOES_ON.match(text, start + len(found)) or _BEGAN_EARLIER.search(before):
        raise ReasonError("metrics-invalid", f"{name} matched {found}, only a part of its number")
    return float(found)


def _last_match(name: str, pattern: str, text: str) -> re.Match[str] | None:
    def too_slow(*_: object) -> None:
        raise ReasonError("metrics-invalid", f"the pattern of {name} takes too long")

    handler = signal.signal(signal.SIGVTALRM, too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SEARCH_SECONDS)
    try:
        compiled = re.compile(pattern, re.MULTILINE)
        if not compiled.groups:
            raise re.error("it has no group")
        return next(iter(deque(compiled.finditer(text), maxlen=1)), None)
    except (re.error, OverflowError) as error:
        raise ReasonError("metrics-invalid", f"the pattern of {name}: {error}") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
