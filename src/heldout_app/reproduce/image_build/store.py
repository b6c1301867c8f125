"""The home's frozen images.

images/DIGEST.sif            an image, named by its SHA-256
images/builds/KEY.json       which image came of these inputs
images/failures/DIGEST.json  a set-up that failed, with all that it printed
"""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout import files
from heldout.errors import EvidenceError, InputError
from heldout.formats.base import Digest, Format, Version
from heldout.sif import digest_of
from heldout_app.reproduce.image_build import root


class Entry(Format):
    version: Version = 1
    key: Digest
    image: Digest


class Failure(Format):
    version: Version = 1
    key: Digest
    status: int | None  # None if it ran out of time
    output: str
    recipe: dict[str, Any]
    network: dict[str, Any]


class Store:
    def __init__(self, home: Path) -> None:
        self._folder = home.absolute() / "images"
        for folder in (self._folder, self._folder / "builds", self._folder / "failures"):
            folder.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def scratch(self, key: str) -> Iterator[Path]:
        """A private folder, for one build of these inputs at a time."""
        folder = self._folder / "builds" / key
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            root.remove(folder)  # of a build that was killed
            folder.mkdir(mode=0o700)
            try:
                yield folder
            finally:
                root.remove(folder)

    def find(self, key: str) -> Path | None:
        index = self._folder / "builds" / f"{key}.json"
        if not index.exists():
            return None
        advice = "Restore it, or build with --again, which gives another image."
        try:
            entry = Entry.parse(json.loads(index.read_bytes()))
        except (ValueError, EvidenceError):
            raise InputError(f"the store's entry {index} is damaged. {advice}") from None
        image = self._folder / f"{entry.image}.sif"
        if entry.key != key or not image.is_file() or digest_of(image) != entry.image:
            raise InputError(f"the stored image {image} is gone or changed. {advice}")
        return image

    def add(self, key: str, built: Path) -> Path:
        built.chmod(0o444)
        image = built.replace(self._folder / f"{digest_of(built)}.sif")
        files.sync_folder(self._folder)
        entry = Entry(key=key, image=image.stem)
        files.write(self._folder / "builds" / f"{key}.json", entry.encode())
        return image

    def keep(self, failure: Failure) -> Path:
        text = json.dumps(failure.model_dump(), indent=1).encode()
        path = self._folder / "failures" / f"{hashlib.sha256(text).hexdigest()}.json"
        files.write(path, text)
        return path
