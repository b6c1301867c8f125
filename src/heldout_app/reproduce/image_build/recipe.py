"""recipe.toml: everything that goes into a frozen image. Paths are relative to the file."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, Field

from heldout.config import config_files, planfile
from heldout.formats.base import Digest, Version

MIRRORS = ("@apt", "@pip", "@conda")
ISOLATION_KEYS = set(planfile.Isolation.model_fields)


def _destination(text: str) -> str:
    match = re.fullmatch(r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", text)
    if text not in MIRRORS and not (match and 0 < int(match[1]) < 1 << 16):
        raise ValueError(f'write "HOST:PORT", or one of {", ".join(MIRRORS)}')
    return text


def _inside(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError('write a path inside the source, like "data"')
    return str(path)


def _on_path(text: str) -> str:
    if not text.startswith("/") or ":" in text:
        raise ValueError('write one folder of the image, in full, like "/opt/venv/bin"')
    return text


Line = Annotated[str, Field(pattern=r"^[^\p{Cc}]+$", max_length=4096)]
Package = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9+.-]+(=[A-Za-z0-9.+:~-]+)?$")]


class Recipe(planfile.Isolation):
    version: Version = 1
    source: Line
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")] | None = None
    changes: Digest | None = None
    exclude: list[Annotated[Line, AfterValidator(_inside)]] = []
    system: list[Package] = []
    setup: Line | None = None
    network: list[Annotated[str, AfterValidator(_destination)]] = []
    path: list[Annotated[Line, AfterValidator(_on_path)]] = []
    entry: list[Line] = []


def read(path: Path) -> Recipe:
    return config_files.load(Recipe, path, "recipe")
