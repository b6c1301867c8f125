"""What is installed under a root folder, as CycloneDX.

It reads the installers' own records. It runs nothing from the folder and follows no link.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from heldout import files
from heldout.errors import InputError
from heldout.formats.base import printable

_RECORD_BYTES = 32 << 20
_PYTHON = re.compile(r"\.dist-info/METADATA$|\.egg-info(/PKG-INFO)?$")
_DPKG = re.compile(r"^/var/lib/dpkg/status(\.d/[^/]+)?$")
_CONDA = re.compile(r"/conda-meta/[^/]+\.json$")


def of(root: Path) -> dict[str, Any]:
    found = set()
    for place in _files(root):
        if any(kind.search(place) for kind in (_PYTHON, _DPKG, _CONDA)):
            with files.open_regular(root / place[1:]) as file:
                text = file.read(_RECORD_BYTES + 1)
            if len(text) > _RECORD_BYTES:
                raise InputError(f"{place!r} is too large for a package record. Remove it.")
            found |= set(_packages(place, text.decode(errors="replace")))
    components = [
        {
            "type": "library",
            "name": printable(name, 200),
            "version": printable(version, 200),
            "purl": f"pkg:{kind}/{_quoted(name)}@{_quoted(version)}",
            "properties": [{"name": "heldout:location", "value": printable(place)}],
        }
        for kind, name, version, place in sorted(found)
    ]
    return {"bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "components": components}


def _quoted(text: str) -> str:
    return quote(printable(text, 200), safe="")


def _files(root: Path) -> Iterator[str]:
    waiting = [""]
    while waiting:
        folder = waiting.pop()
        for entry in list(os.scandir(f"{root}{folder}")):
            if entry.is_dir(follow_symlinks=False):
                waiting.append(f"{folder}/{entry.name}")
            elif entry.is_file(follow_symlinks=False):
                yield f"{folder}/{entry.name}"


def _packages(place: str, text: str) -> Iterator[tuple[str, str, str, str]]:
    if _DPKG.search(place):
        for fields in map(_fields, text.split("\n\n")):
            present = fields.get("Status", " installed").endswith(" installed")
            if present and {"Package", "Version"} <= set(fields):
                yield "deb/debian", fields["Package"], fields["Version"], "/"
    elif _CONDA.search(place):
        try:
            record = json.loads(text)
            name, version = str(record["name"]), str(record["version"])
        except (ValueError, KeyError, TypeError, RecursionError):
            return
        yield "conda", name, version, place.rpartition("/conda-meta/")[0] or "/"
    elif {"Name", "Version"} <= set(fields := _fields(text.partition("\n\n")[0])):
        name = re.sub(r"[-_.]+", "-", fields["Name"]).lower()
        yield "pypi", name, fields["Version"], os.path.dirname(_PYTHON.sub("", place))


def _fields(stanza: str) -> dict[str, str]:
    return dict(reversed(re.findall(r"^(\w+): *(\S[^\r\n]*)", stanza, re.MULTILINE)))
