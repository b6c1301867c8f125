"""The JSON documents that describe an image, and the choice of one image for this machine."""

import hashlib
import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_images.docker.tars import PIECE, Damaged

MOST_BYTES = 4 * PIECE  # of one document
_GO_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_T = TypeVar("_T")


def _as_list(given: Any) -> Any:
    """Docker writes null for an empty list, and accepts a lone string for a list of one."""
    return [given] if isinstance(given, str) else given or []


Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class Platform(BaseModel):
    os: str
    architecture: str
    variant: str | None = None

    @property
    def name(self) -> str:
        return printable(f"{self.os}/{_GO_NAMES.get(self.architecture, self.architecture)}", 60)


class Descriptor(BaseModel):
    digest: Digest
    platform: Platform | None = None
    annotations: dict[str, str] | None = None
    urls: Texts = []

    @property
    def name(self) -> str | None:
        return next(filter(None, map((self.annotations or {}).get, _NAMES)), None)


class Manifest(BaseModel):
    """An index, which has `manifests`, or one image's manifest, which has a `config`."""

    manifests: list[Descriptor] | None = Field(None, max_length=1000)
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Settings(BaseModel):
    entrypoint: Texts = Field([], alias="Entrypoint")
    cmd: Texts = Field([], alias="Cmd")
    env: Texts = Field([], alias="Env")
    workdir: Text | None = Field(None, alias="WorkingDir")


class _Layers(BaseModel):
    diff_ids: list[Digest] = Field(min_length=1, max_length=500)  # of each layer, uncompressed


class Config(Platform):
    config: Settings | None = None
    rootfs: _Layers


@dataclass(frozen=True)
class Image:
    id: str  # the digest of its configuration, which covers its layers too
    config: Config
    layers: list[Callable[[], IO[bytes]]]  # each opens a layer, lowest first


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse(kind: type[_T], data: bytes, what: str, digest: str | None = None) -> _T:
    """Check a document against its digest, if one is known, and then parse it."""
    if len(data) > MOST_BYTES:
        raise Damaged(f"{what} is larger than {MOST_BYTES // PIECE} MiB")
    if digest and digest_of(data) != digest:
        raise Damaged(f"{what} does not match its digest {digest}")
    try:
        return TypeAdapter(kind).validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{step}: " for step in first["loc"])
        raise Damaged(f"{what} is not valid ({where}{first['msg']})") from None


def this_platform() -> str:
    return Platform(os="linux", architecture=platform.machine()).name


def other_platform(source: str, found: Iterable[str]) -> InputError:
    """The refusal of an image that this machine's kind of processor cannot run."""

    def both_names(name: str) -> str:
        kernels = [kernel for kernel, go in _GO_NAMES.items() if name.endswith(f"/{go}")]
        return f"{name} ({kernels[0]})" if kernels else name

    ours = this_platform()
    return InputError(
        f"{source} is for {_listed(map(both_names, found))}, and this machine is "
        f"{both_names(ours)}. Get the image for {ours}, as with `docker pull --platform {ours}`, "
        "or convert it on a machine of the same kind as the nodes."
    )


def several_images(source: str, names: list[str]) -> InputError:
    return InputError(
        f"{source} holds {len(names)} images: {_listed(names)}. "
        "Save only the one that you want, as with `docker save NAME:TAG -o image.tar`."
    )


def _listed(names: Iterable[str]) -> str:
    return printable(", ".join(dict.fromkeys(names)), 400)


def choose(
    source: str, top: Manifest, fetch: Callable[[str], bytes], has: Callable[[str], bool]
) -> tuple[Descriptor, list[Descriptor], str | None]:
    """Follow indexes down to this machine's image, with `fetch` giving a manifest by its digest.

    Returns the image's configuration, its layers, and its manifest's digest unless that is `top`.
    An archive may list more platforms than it `has`.
    """
    manifest, digest = top, None
    for _ in range(5):
        if manifest.config:
            return manifest.config, manifest.layers or [], digest
        digest = _entry(source, [e for e in manifest.manifests or [] if has(e.digest)]).digest
        manifest = parse(Manifest, fetch(digest), "a manifest", digest)
    raise Damaged("its indexes are nested too deeply")


def _entry(source: str, entries: list[Descriptor]) -> Descriptor:
    # BuildKit lists its attestations beside the images, under the system "unknown".
    images = [e for e in entries if not (e.platform and e.platform.os == "unknown")]
    images = list({entry.digest: entry for entry in images}.values())
    if not images:
        raise Damaged("it lists no image that it holds")
    platforms = [entry.platform for entry in images if entry.platform]
    if len(platforms) == len(images) and len({entry.name for entry in images}) == 1:
        ours = [found for found in platforms if found.name == this_platform()]
        if not ours:
            raise other_platform(source, (found.name for found in platforms))
        # Of several builds for one architecture, such as amd64/v3, the plainest runs anywhere.
        plainest = min(ours, key=lambda found: found.variant or "")
        images = [entry for entry in images if entry.platform == plainest]
    if len(images) > 1:
        raise several_images(source, [entry.name or entry.digest for entry in images])
    return images[0]
