"""How slow work tells its caller what it is doing, and how it warns."""

import sys
from collections.abc import Callable

# What is being done, and how much of it is done if that is known.
Reporter = Callable[[str, float | None], None]


def silent(doing: str, fraction: float | None) -> None:
    pass


def warn(line: str) -> None:
    print(f"heldout: {line}", file=sys.stderr, flush=True)
