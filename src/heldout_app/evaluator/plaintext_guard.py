"""Remembers where sealed data came from, so that the plaintext does not travel by mistake.

Images and inputs go to the spool unencrypted, and the model reads its own.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from heldout import files, sif
from heldout.errors import InputError


def remember(home: Path, ciphertext: str, source: Path, sealed: Path) -> None:
    (home / "sources").mkdir(mode=0o700, exist_ok=True)
    note = {"version": 1, "source": str(source.resolve()), "sealed": str(sealed.resolve())}
    files.write(home / "sources" / f"{ciphertext}.json", json.dumps(note).encode(), 0o600)


def remember_image(home: Path, image: Path, digest: str, contents: Iterable[Path]) -> None:
    """A file that was built into an image may be sealed only later."""
    folder = home / "sources" / "images"
    for made in (folder.parent, folder):
        made.mkdir(mode=0o700, exist_ok=True)
    note = {"version": 1, "files": sorted(map(str, contents))}
    name = f"{image.stat().st_size}-{digest}.json"
    files.write(folder / name, json.dumps(note).encode(), 0o600)


def _sources(home: Path, *, gone_too: bool = False) -> Iterator[tuple[Path, Path]]:
    for path in home.glob("sources/*.json"):
        note = json.loads(path.read_text())
        if gone_too or Path(note["source"]).exists():
            yield Path(note["source"]), Path(note["sealed"])


def _built_in(home: Path, image: Path) -> Path | None:
    """Sealed data that this home built into the image. The size spares most images a hashing."""
    for note in home.glob(f"sources/images/{image.stat().st_size}-*.json"):
        names = json.loads(note.read_text())["files"]
        for source, _ in _sources(home, gone_too=True):
            inside = any(f"{name}/".startswith(f"{source}/") for name in names)
            if inside and note.stem.endswith(sif.digest_of(image)):
                return source
    return None


def _overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def keep_out(home: Path, path: Path) -> None:
    """Refuse an image or input that holds the home, or any data that was sealed there."""
    if home.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{path} holds the heldout home, with its keys. Name a folder of its own.")
    for source, _ in _sources(home):
        if _overlap(source, path.resolve()):
            raise InputError(
                f"{path} would carry the plaintext {source} to the site and into a container. "
                "Keep the data and the images in separate folders."
            )
    if path.is_file() and (held := _built_in(home, path)):
        raise InputError(
            f"{path} was built with {held} in it, which has since been sealed. Move that data "
            "out of the source, or exclude it, and build again."
        )


def refuse_as_sample(home: Path, sample: Path, dataset: Path) -> None:
    for source, sealed in _sources(home):
        if sealed == dataset.resolve() and _overlap(source, sample.resolve()):
            raise InputError(
                f"{sample} is the held-out data of {dataset}, and a rehearsal prints the model's "
                "log. Give --data a few made-up items."
            )
