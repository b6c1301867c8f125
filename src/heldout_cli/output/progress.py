"""Says what a slow command is doing, on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from heldout_app.progress import Reporter, warn

_QUIET_SECONDS = 5


@contextmanager
def shown() -> Iterator[Reporter]:
    """A live line on a terminal. Elsewhere, a plain line now and then, and none for quick work."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("", total=1, visible=False)
        pulse = progress.add_task("", total=None, visible=False)

        def report(doing: str, fraction: float | None) -> None:
            progress.update(
                bar, description=doing, completed=fraction, visible=fraction is not None
            )
            progress.update(pulse, description=doing, visible=fraction is None)

        yield report


def _lines() -> Reporter:
    last, said = time.monotonic(), ""

    def report(doing: str, fraction: float | None) -> None:
        nonlocal last, said
        if time.monotonic() - last >= _QUIET_SECONDS:
            line = doing if fraction is None else f"{doing}: {fraction:.0%}"
            if line != said:
                warn(line)
                last, said = time.monotonic(), line

    return report
