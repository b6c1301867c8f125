"""Keeps a program's output within a fixed size."""


def cut_middle(kept: bytearray, limit: int, mark: bytes) -> None:
    """Shorten `kept` to `limit` bytes, keeping its start and its end with `mark` between them."""
    head = limit // 4
    if (excess := len(kept) - limit) > 0:
        kept[head : head + excess + len(mark)] = mark
