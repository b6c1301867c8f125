"""An export is a zip of `manifest.json` and one `sha256/DIGEST` for each distinct content.

The manifest lays those contents out as a folder. Nobody signs it: it shows damage, not origin.
"""

import os
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from heldout import archive
from heldout.formats.base import Count, Digest, Format, Label, Version

NAME = "manifest.json"
MAX_BYTES = 64 << 20
MAX_DIRECTORY_BYTES = 80 << 20  # of the zip; enough for the files that a manifest can list
MAX_PLAN_BYTES = 8 << 20  # of all plans together
TRUST = "bundles/exporter-trust.toml"
ABOUT = "about"  # filled by the importer, from the images themselves


def _plain(name: str) -> str:
    parts = name.split("/")
    if not {"", ".", ".."}.isdisjoint(parts) or parts[0] == ABOUT:
        raise ValueError(f"{name!r} is not a plain relative path")
    if len(parts) > archive.MAX_DEPTH or max(len(os.fsencode(part)) for part in parts) > 255:
        raise ValueError(f"{name!r} is too long or too deep")
    return name


Name = Annotated[
    str, Field(pattern=r"^[^\p{Cc}]+$", max_length=archive.MAX_NAME), AfterValidator(_plain)
]


def most_bytes(members: int) -> int:
    """How large the manifest of a zip with so many members may be."""
    return min(MAX_BYTES, (16 << 20) + 1024 * members)


def most_values(members: int) -> int:
    """How many JSON values the manifest of a zip with so many members may hold.

    A file takes five. Folders, and files that repeat another's content, have no member.
    """
    return 600_000 + 6 * members


def member(digest: str) -> str:
    return f"sha256/{digest}"


class File(Format):
    path: Name
    sha256: Digest
    size: Count
    executable: bool


class Run(Format):
    path: Name
    plan: Label  # the name that the bundle's plan has


class Manifest(Format):
    version: Version
    plans: list[Name] = Field(min_length=1)
    bundles: list[Run]
    left_out: list[Name]  # where the plans look for sealed data
    folders: list[Name]  # each after its parent
    files: list[File]

    @model_validator(mode="after")
    def _one_tree(self) -> Self:
        files = [file.path for file in self.files]
        folders, seen = {"", *self.folders}, {""}
        for name in (*self.folders, *files, *self.left_out):
            parent = name.rpartition("/")[0]
            if name in seen:
                raise ValueError(f"{name!r} is repeated")
            if parent not in seen or parent not in folders:
                raise ValueError(f"{name!r} is in no listed folder")
            seen.add(name)
        needed = {*self.plans, *(run.path for run in self.bundles), *[TRUST][: len(self.bundles)]}
        if missing := needed.difference(files):
            raise ValueError(f"{min(missing)!r} is not a listed file")
        plans = set(self.plans)
        if sum(file.size for file in self.files if file.path in plans) > MAX_PLAN_BYTES:
            raise ValueError(f"the plans are larger than {MAX_PLAN_BYTES} bytes together")
        if len(plans) < len(self.plans):
            raise ValueError("a plan is listed twice")
        if any("/" in name for name in self.plans):
            raise ValueError("a plan is not at the top")
        return self
