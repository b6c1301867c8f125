"""Starts one of our scripts in a Python that takes nothing from the caller's surroundings."""

import importlib.util
import sys
from pathlib import Path


def command(script: Path, *libraries: str) -> list[str]:
    """Return a command that runs `script`, with the folders to import from as its arguments.

    Those are the folders that hold `heldout_node` and each of the `libraries`.
    """
    folders = [Path(__file__).parent.parent]
    for name in libraries:
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:
            raise ModuleNotFoundError(f"{name} is not installed. Install heldout again.")
        folders.append(Path(spec.origin).parent.parent)
    return [sys.executable, "-I", "-S", "-B", str(script), *map(str, folders)]
