"""What the runner tells the relay: where the model listens, what is admitted, and the limits."""

import re
from typing import Any, NamedTuple

from .control import ControlError
from .framing import TARGET, TOKEN


class Settings(NamedTuple):
    port: int
    routes: frozenset[bytes]  # b"POST /predict"
    ready: tuple[bytes, ...]  # Paths, each with or without a leading "?": see `readiness`.
    calls: int
    body_bytes: int
    call_seconds: float
    reply_bytes: int | None = None  # of all replies together, with their heads


def parse_settings(orders: dict[str, Any]) -> Settings:
    needed = [name for name in Settings._fields if name != "reply_bytes"]
    if set(orders) - {"reply_bytes"} != set(needed):
        raise ControlError(f"the settings must be exactly: {', '.join(needed)}")
    limited = "reply_bytes" in orders
    return Settings(
        port=int(_number(orders, "port", 1, 65535)),
        routes=frozenset(_texts(orders, "routes", TOKEN + b" " + TARGET)),
        ready=() if orders["ready"] is None else _texts(orders, "ready", rb"\??" + TARGET),
        calls=int(_number(orders, "calls", 0, 2**53)),
        body_bytes=int(_number(orders, "body_bytes", 0, 2**53)),
        call_seconds=_number(orders, "call_seconds", 0.001, 2**31),
        reply_bytes=int(_number(orders, "reply_bytes", 0, 2**53)) if limited else None,
    )


def _number(orders: dict[str, Any], name: str, least: float, most: float) -> float:
    value = orders[name]
    if type(value) not in (int, float) or not least <= value <= most:
        raise ControlError(f"{name} must be a number from {least} to {most}")
    return float(value)


def _texts(orders: dict[str, Any], name: str, pattern: bytes) -> tuple[bytes, ...]:
    values = orders[name]
    if not isinstance(values, list):
        raise ControlError(f"{name} must be a list")
    for value in values:
        if not (isinstance(value, str) and re.fullmatch(pattern.decode(), value)):
            raise ControlError(f"{name} holds {value!r}, which no request line can match")
    return tuple(value.encode() for value in values)
