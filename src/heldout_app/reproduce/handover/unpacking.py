"""Checks an export from somebody else, and makes a folder of it: the whole of it, or nothing."""

import hashlib
import itertools
import secrets
import shutil
import stat
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from heldout import bounded_json, bounded_zip, sif
from heldout.config import planfile
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import printable
from heldout_app.progress import Reporter
from heldout_app.reproduce.handover import manifest
from heldout_app.reproduce.handover.manifest import Manifest

_ATTACHED = ("recipe.json", "inventory.cdx.json", "network.json", "machine.json")
_BROKEN = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError)


@dataclass(frozen=True)
class Imported:
    manifest: Manifest
    plans: dict[str, planfile.PlanFile]
    images: list[str]  # the SIFs
    about: list[str]  # the recipes and inventories that the images hold


def unpack(path: Path, output: Path, report: Reporter) -> Imported:
    if output.is_symlink() or output.exists():
        raise InputError(f"{output} exists already. Give -o the name of a new folder.")
    if not output.parent.is_dir():
        raise InputError(f"{output.parent} is not a folder. Make it, or choose another -o.")
    draft = output.with_name(f".{secrets.token_hex(8)}.partial")
    draft.mkdir()
    try:
        with (
            path.open("rb") as file,
            bounded_zip.opened(file, manifest.MAX_DIRECTORY_BYTES) as zipped,
        ):
            listed = _manifest(zipped)
            _fill(draft, zipped, listed, report)
        plans = {name: _plan(draft, name, listed) for name in listed.plans}
        named = {name for plan in plans.values() for name in plan.paths()}
        images = [f.path for f in listed.files if f.path in named and sif.is_sif(draft / f.path)]
        imported = Imported(listed, plans, images, list(_about(draft, images)))
        draft.rename(output)
    except (EvidenceError, *_BROKEN) as error:
        raise EvidenceError(
            f"{path} is not a sound export: {error}. Ask for it again, as `heldout export` made it."
        ) from None
    except MemoryError:
        raise EvidenceError(
            f"{path} lists more than fits in memory. Ask for a smaller one."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return imported


def _manifest(zipped: zipfile.ZipFile) -> Manifest:
    counts = Counter(info.orig_filename for info in zipped.infolist())
    if manifest.NAME not in counts:
        raise EvidenceError(f"it has no {manifest.NAME}")
    most_bytes = manifest.most_bytes(len(counts))
    for info in zipped.infolist():
        faults = {
            "is repeated": counts[info.orig_filename] > 1,
            "is not a regular file": stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG),
            "is encrypted": info.flag_bits & 1,
            "is neither stored nor deflated": info.compress_type not in (0, 8),
            "lies outside the zip": info.header_offset < 0,
            "is too large": info.filename == manifest.NAME and info.file_size > most_bytes,
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise EvidenceError(f"member {info.orig_filename[:80]!r} {fault}")
    with zipped.open(manifest.NAME) as source:
        data = source.read(manifest.MAX_BYTES)
    listed = Manifest.parse(bounded_json.read(data, manifest.most_values(len(counts))))
    expected = {manifest.NAME, *(manifest.member(file.sha256) for file in listed.files)}
    if extra := counts.keys() - expected:
        raise EvidenceError(f"member {min(extra)[:80]!r} is not in the manifest")
    for file in listed.files:
        if (name := manifest.member(file.sha256)) not in counts:
            raise EvidenceError(f"{file.path} (sha256 {file.sha256}) is missing")
        if zipped.getinfo(name).file_size != file.size:
            raise EvidenceError(f"{file.path} is not of the listed size")
    return listed


def _fill(draft: Path, zipped: zipfile.ZipFile, listed: Manifest, report: Reporter) -> None:
    total, done = sum(file.size for file in listed.files), 0
    if total > (free := shutil.disk_usage(draft).free):
        raise InputError(f"the export needs {total:,} bytes, and {free:,} are free. Make room.")
    for name in listed.folders:
        (draft / name).mkdir()
    for file in listed.files:
        digest, end = hashlib.sha256(), done + file.size
        with (
            zipped.open(manifest.member(file.sha256)) as source,
            (draft / file.path).open("xb") as target,
        ):
            while piece := source.read(1 << 20):  # zipfile stops at the size that was checked
                digest.update(piece)
                done += target.write(piece)
                report("unpacking", done / total)
        if (digest.hexdigest(), done) != (file.sha256, end):
            raise EvidenceError(f"{file.path} does not have the listed digest")
        if file.executable:
            mode = (draft / file.path).stat().st_mode
            (draft / file.path).chmod(mode | (mode & 0o444) >> 2)


def _plan(draft: Path, name: str, listed: Manifest) -> planfile.PlanFile:
    """A plan that named any other path would hand the importer's own files to its containers."""
    try:
        typed = planfile.read(draft / name)
    except InputError as error:
        raise EvidenceError(printable(str(error).replace(f"{draft}/", ""))) from None
    inside = {*listed.folders, *listed.left_out, *(file.path for file in listed.files)}
    if outside := set(typed.paths()) - inside:
        raise EvidenceError(f"{name} names {min(outside)[:200]!r}, which is not in the export")
    return typed


def _about(draft: Path, images: list[str]) -> Iterator[str]:
    for image, part in itertools.product(images, _ATTACHED):
        if data := sif.attachment(draft / image, part, manifest.MAX_BYTES):
            name = f"{manifest.ABOUT}/{image}/{part}"
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
            yield name
