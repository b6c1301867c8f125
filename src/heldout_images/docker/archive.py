"""Finds the one image in a Docker archive, of either layout, or in an OCI archive."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import BaseModel, Field

from heldout.errors import InputError
from heldout_images.docker import manifests, tars
from heldout_images.docker.manifests import Config, Image, Manifest, Texts
from heldout_images.docker.tars import Damaged

_SUFFIXES = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".oci")


class _Saved(BaseModel):
    """An entry of the manifest.json that `docker save` writes."""

    config: str = Field(alias="Config")
    layers: Texts = Field(alias="Layers")
    tags: Texts = Field([], alias="RepoTags")


def is_archive(path: Path) -> bool:
    """Whether this is meant as an archive, by its name or by its first bytes."""
    if not path.is_file():
        return path.suffix.lower() in _SUFFIXES and not path.is_dir()
    start = _start(path)
    return path.suffix.lower() in _SUFFIXES or tars.is_plain(start) or tars.is_compressed(start)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def opened(path: Path, scratch: Path) -> Iterator[Image]:
    """Yield the archive's image. A compressed archive is first copied into `scratch`."""
    if not path.is_file():
        raise InputError(f"there is no file {path}. Name an archive from `docker save`.")
    plain = path
    if tars.is_compressed(_start(path)):
        with path.open("rb") as file:
            tars.decompress(file, plain := scratch / "archive.tar", "the archive")
    with tars.opened(plain, "the archive") as tar:
        yield _Archive(str(path), tar).image()


class _Archive:
    def __init__(self, source: str, tar: tarfile.TarFile) -> None:
        self._source, self._tar = source, tar
        self._members = {posixpath.normpath(member.name): member for member in tar}

    def image(self) -> Image:
        has_index = "index.json" in self._members
        if "manifest.json" in self._members:
            image = self._docker_image()
            # Docker's list has one platform of an image, and the index beside it may have more.
            if image.config.name == manifests.this_platform() or not has_index:
                return image
            with suppress(Damaged):
                return self._oci_image()
            return image
        if has_index:
            return self._oci_image()
        raise InputError(
            f"{self._source} has no manifest.json and no index.json, so it is not a Docker or OCI "
            "archive. Make one with `docker save`. What `docker export` writes has no entry point."
        )

    def _docker_image(self) -> Image:
        listed = manifests.parse(list[_Saved], self._read("manifest.json"), "manifest.json")
        images = list({saved.config: saved for saved in listed}.values())
        if not images:
            raise Damaged("manifest.json lists no image")
        if len(images) > 1:
            names = [saved.tags[0] if saved.tags else saved.config for saved in images]
            raise manifests.several_images(self._source, names)
        return self._image(images[0].config, images[0].layers)

    def _oci_image(self) -> Image:
        config, layers, _ = manifests.choose(
            self._source,
            manifests.parse(Manifest, self._read("index.json"), "index.json"),
            fetch=lambda digest: self._read(_blob(digest)),
            has=lambda digest: _blob(digest) in self._members,
        )
        return self._image(_blob(config.digest), [_blob(layer.digest) for layer in layers])

    def _image(self, config: str, layers: list[str]) -> Image:
        data = self._read(config)
        named = re.search(r"(?:^|[/:])([0-9a-f]{64})(\.json)?$", config)
        digest = f"sha256:{named[1]}" if named else None
        parsed = manifests.parse(Config, data, "the image's configuration", digest)
        return Image(manifests.digest_of(data), parsed, [partial(self._open, n) for n in layers])

    def _read(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.read(manifests.MOST_BYTES + 1)

    def _open(self, name: str) -> IO[bytes]:
        """Docker's older layout links a repeated layer to its first copy, within the archive."""
        member = self._members.get(posixpath.normpath(name))
        if member and (member.issym() or member.islnk()):
            folder = posixpath.dirname(member.name) if member.issym() else ""
            member = self._members.get(posixpath.normpath(posixpath.join(folder, member.linkname)))
        if not (member and member.isreg() and (file := self._tar.extractfile(member))):
            raise Damaged(f"it lacks the file {name!r}")
        return file


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"
