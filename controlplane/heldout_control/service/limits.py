"""How large and how frequent requests may be."""

import asyncio
import math
import time
from collections.abc import Callable

from fastapi import Request
from starlette.requests import ClientDisconnect

from heldout_control.service.problems import Refusal
from heldout_control.service.wire import Problem
from heldout_control.storage.file_store import PIECE

SMALL_BODY = 64 << 10  # all that is ever read before authentication
JSON_BODY = 2 << 20  # one envelope, in base64
COURIER_BODY = 12 << 20  # every member that a node sends
SILENT_SECONDS = 30.0
_MOST_CALLERS = 10_000


def body_limit(method: str, path: str, *, open_to_all: bool) -> int:
    """Return the most bytes that a request's body may have on this route."""
    if open_to_all or method == "GET" or path.startswith("/console/"):
        return SMALL_BODY
    if method == "PUT":
        return PIECE
    return COURIER_BODY if path.startswith("/v1/courier/") else JSON_BODY


def too_large(limit: int, what: str = "this route's body") -> Refusal:
    """Return the refusal of a body that is over its limit."""
    message = f"{what} may have {limit} bytes at most. Send less."
    return Refusal(413, Problem(error="limit", message=message))


async def read_body(request: Request, limit: int) -> bytes | None:
    """Read the body, or return None as soon as it is over the limit.

    Raises Refusal if it stops arriving.
    """
    body, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), SILENT_SECONDS):
            body += piece
            if len(body) > limit:
                return None
    except (TimeoutError, ClientDisconnect):
        problem = Problem(error="limit", message="the body stopped arriving. Send it again.")
        raise Refusal(408, problem, {"Connection": "close"}) from None
    return bytes(body)


class Rate:
    """A token bucket for each caller. Only the event loop touches it."""

    def __init__(
        self, burst: int, per_second: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._burst, self._per_second, self._clock = burst, per_second, clock
        self._buckets: dict[str, tuple[float, float]] = {}  # the longest silent comes first

    def spend(self, caller: str) -> None:
        """Count one request, or raise Refusal if the caller is over the rate."""
        now = self._clock()
        left, then = self._buckets.pop(caller, (self._burst, now))
        left = min(self._burst, left + (now - then) * self._per_second)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _MOST_CALLERS:
            del self._buckets[next(iter(self._buckets))]
        if left < 1:
            wait = math.ceil((1 - left) / self._per_second)
            message = f"too many requests: the limit is {self._per_second:g} a second. Slow down."
            raise Refusal(429, Problem(error="limit", message=message), {"Retry-After": str(wait)})


class Rates:
    """The service's rate limits, one for each kind of caller."""

    def __init__(self) -> None:
        self.credential = Rate(2000, 200)
        self.console = Rate(1000, 50)  # apart, so that open tabs cannot starve their owner's runs
        # These three go by address.
        self.public = Rate(2000, 200)
        self.sign_in = Rate(30, 0.5)
        self.failures = Rate(100, 1)
