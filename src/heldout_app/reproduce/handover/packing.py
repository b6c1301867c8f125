"""Writes an export, and keeps sealed data, its plaintext and private keys out of it."""

import hashlib
import io
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from heldout import archive, files, sif
from heldout.bounded_json import count_values
from heldout.config import config_files, planfile
from heldout.errors import InputError
from heldout_app import output_paths
from heldout_app.auditor import bundle_checks
from heldout_app.evaluator import plaintext_guard
from heldout_app.home.home import Home
from heldout_app.progress import Reporter
from heldout_app.reproduce.handover import manifest

_SECRET = re.compile(
    rb"\Aage-encryption\.org/v1\n|^(?:-----BEGIN [A-Z ]*PRIVATE KEY-----|AGE-SECRET-KEY-1)", re.M
)
_PIECE = 1 << 20


def export(
    home: Home, plans: Sequence[Path], bundles: Sequence[Path], output: Path, report: Reporter
) -> manifest.Manifest:
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give -o a file's name, like review.zip.")
    layout = _Layout(home, output)
    names = [layout.plan(path) for path in dict.fromkeys(plans)]
    runs = [layout.bundle(path) for path in dict.fromkeys(bundles)]
    is_export = output_paths.zip_with(manifest.NAME, manifest.MAX_DIRECTORY_BYTES)
    output_paths.check_replaceable(output, is_export, "an export", "-o")
    if runs:
        layout.add(manifest.TRUST, data=(home.path / "trust.toml").read_bytes())
    entries = layout.entries.values()
    listed = {
        "version": 1,
        "plans": names,
        "bundles": runs,
        "left_out": layout.left_out,
        "folders": [entry.name for entry in entries if entry.is_dir],
    }
    with files.replacing(output) as file, zipfile.ZipFile(file, "w") as zipped:
        stored: set[str] = set()
        listed["files"] = [_store(zipped, stored, e, report) for e in entries if not e.is_dir]
        whole = config_files.validate(manifest.Manifest, listed, "a file's name")
        data = whole.encode()
        if len(data) > manifest.most_bytes(len(stored)) or count_values(
            data
        ) > manifest.most_values(len(stored)):
            raise InputError("there are too many files to list. Put the small ones in an archive.")
        zipped.writestr(_info(manifest.NAME, len(data)), data)
    return whole


class _Layout:
    """Gives each file a place. An input keeps its own name, which its container sees."""

    def __init__(self, home: Home, output: Path) -> None:
        self._home, self._output = home, output
        self._placed: dict[tuple[Path, str], str] = {}
        self.entries: dict[str, archive.Entry] = {}
        self.left_out: list[str] = []

    def add(self, name: str, *, data: bytes) -> None:
        self._put(archive.Entry(name, data=data))

    def plan(self, path: Path) -> str:
        self._spare_from_output(path)
        typed = planfile.read(path)
        sealed = typed.sealed
        moved = typed.relocated(lambda given: self._input(path.parent / given, given == sealed))
        name = self._free(lambda mark: f"{path.stem}{mark}.toml")
        self.add(name, data=planfile.dumps(moved).encode())
        return name

    def bundle(self, path: Path) -> dict[str, str | None]:
        self._spare_from_output(path)
        verdict, _ = bundle_checks.verified(path, self._home.trust)
        name = self._free(lambda mark: f"bundles/{path.stem}{mark}.zip")
        self._put(archive.Entry(name, path.resolve(), path.stat().st_size))
        return {"path": name, "plan": verdict.name}

    def _input(self, path: Path, sealed: bool) -> str:
        self._spare_from_output(path)
        real = Path(os.path.realpath(path))
        own = real.name if real.is_dir() else path.name
        if name := self._placed.get((real, own)):
            return name
        top = "sealed" if sealed else "inputs"
        name = self._placed[real, own] = self._free(lambda mark: f"{top}{mark}/{own}")
        if sealed:
            self._make_parent(name)
            self.left_out.append(name)
            return name
        if not real.exists():
            raise InputError(f"{path} does not exist. Check the plan's path, or build it.")
        plaintext_guard.keep_out(self._home.path, path)
        frozen = real.is_file() and sif.is_sif(real)  # the home's store holds those
        if real.is_relative_to(self._home.path.resolve()) and not frozen:
            raise InputError(f"{path} lies in the heldout home, with its keys. Move it out.")
        if folder := real.is_dir():
            self._put(archive.Entry(name, is_dir=True))
        for entry in archive.scan_image(path):
            self._put(replace(entry, name=f"{name}/{entry.name}" if folder else name))
        return name

    def _spare_from_output(self, path: Path) -> None:
        if Path(os.path.realpath(self._output)).is_relative_to(os.path.realpath(path)):
            raise InputError(f"{self._output} would replace or change {path}. Choose another -o.")

    def _free(self, named: Callable[[str], str]) -> str:
        names = (named(f"-{count}" if count > 1 else "") for count in itertools.count(1))
        return next(n for n in names if n not in self.entries and n not in self.left_out)

    def _make_parent(self, name: str) -> None:
        if parent := name.rpartition("/")[0]:
            self.entries.setdefault(parent, archive.Entry(parent, is_dir=True))

    def _put(self, entry: archive.Entry) -> None:
        self._make_parent(entry.name)
        self.entries[entry.name] = entry


def _store(
    zipped: zipfile.ZipFile, stored: set[str], entry: archive.Entry, report: Reporter
) -> dict[str, object]:
    with files.open_regular(entry.path) if entry.path else io.BytesIO(entry.data or b"") as source:
        if _SECRET.search(source.read(4096)):
            raise InputError(
                f"{entry.path} is sealed data or a private key, which an export never holds. "
                "Move it out of the plan's images and inputs."
            )
        digest = _copy(source, len, entry, partial(report, f"hashing {entry.name}"))
        if digest not in stored:
            stored.add(digest)
            with zipped.open(_info(manifest.member(digest), entry.size), "w") as target:
                _copy(source, target.write, entry, partial(report, f"packing {entry.name}"), digest)
    size, executable = entry.size, entry.executable
    return {"path": entry.name, "sha256": digest, "size": size, "executable": executable}


def _copy(
    source: IO[bytes],
    write: archive.Write,
    entry: archive.Entry,
    report: Callable[[float], None],
    expected: str | None = None,
) -> str:
    digest, done = hashlib.sha256(), source.seek(0)
    while (piece := source.read(_PIECE)) and (done := done + len(piece)) <= entry.size:
        digest.update(piece)
        write(piece)
        report(done / entry.size)
    if done != entry.size or expected not in (None, digest.hexdigest()):
        raise InputError(f"{entry.path} changed while it was being packed. Try again.")
    return digest.hexdigest()


def _info(name: str, size: int) -> zipfile.ZipInfo:
    """Stored, since images are compressed already; and dateless, so that exports repeat."""
    info = zipfile.ZipInfo(name)
    info.external_attr, info.file_size = 0o100644 << 16, size
    return info
