"""Resolves a docker:// reference to a digest, and pulls that digest with skopeo."""

import ipaddress
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from heldout.errors import InputError
from heldout_images import tools
from heldout_images.docker import manifests
from heldout_images.docker.manifests import Config, Image, Manifest

SCHEME = "docker://"
_REFERENCE = re.compile(
    r"docker://(?P<name>(?:[A-Za-z0-9.-]+(?::[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")


@dataclass(frozen=True)
class Reference:
    name: str
    tag: str = "latest"
    digest: str | None = None  # which wins over the tag, as in Docker

    def __str__(self) -> str:
        return f"{SCHEME}{self.name}" + (f"@{self.digest}" if self.digest else f":{self.tag}")

    @property
    def on_loopback(self) -> bool:
        """Like Docker, we accept plain HTTP only from this machine itself."""
        host = self.name.partition("/")[0].partition(":")[0] if "/" in self.name else ""
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    def at(self, digest: str) -> "Reference":
        return Reference(self.name, digest=digest)


def parse(text: str) -> Reference:
    if not (match := _REFERENCE.fullmatch(text)):
        raise InputError(
            f"{text!r} is not an image reference. Write docker://REGISTRY/NAME:TAG or "
            "docker://REGISTRY/NAME@sha256:DIGEST, with the name in lower case."
        )
    return Reference(match["name"], match["tag"] or "latest", match["digest"])


def pull(reference: Reference, scratch: Path) -> tuple[Reference, Image]:
    """Download this machine's image into `scratch`. Also return the reference, with its digest.

    The tag is asked for once. All else is asked for by digest, and is checked against it.
    """
    source = str(reference)
    first = _inspect(reference, scratch)
    pinned = reference.at(reference.digest or manifests.digest_of(first))
    config, layers, chosen = manifests.choose(
        source,
        manifests.parse(Manifest, first, "its manifest", pinned.digest),
        fetch=lambda digest: _inspect(reference.at(digest), scratch),
        has=lambda _: True,
    )
    if any(part.urls for part in (config, *layers)):
        raise InputError(
            f"{source} has parts that lie at other addresses than its registry's, and heldout "
            "does not follow those. Ask the vendor for an archive from `docker save`."
        )
    exact = reference.at(chosen) if chosen else pinned
    described = _inspect(exact, scratch, "--config")
    parsed = manifests.parse(Config, described, "the image's configuration", config.digest)
    if parsed.name != manifests.this_platform():  # before gigabytes are downloaded
        raise manifests.other_platform(source, [parsed.name])
    folder = scratch / "pulled"
    # skopeo does not start without a policy on signatures. One that the user has is obeyed.
    has_policy = any(Path(path).expanduser().exists() for path in _POLICIES)
    options = [] if has_policy else ["--insecure-policy"]
    options += ["--src-tls-verify=false"] if reference.on_loopback else []
    _skopeo(reference, "copy", "--quiet", *options, str(exact), f"dir:{folder}")
    opening = [partial(_open, folder, layer.digest) for layer in layers]
    return pinned, Image(config.digest, parsed, list(opening))


def _open(folder: Path, digest: str) -> IO[bytes]:
    return (folder / digest.partition(":")[2]).open("rb")


def _inspect(reference: Reference, scratch: Path, *options: str) -> bytes:
    """A manifest or a configuration, byte for byte."""
    plain = ["--tls-verify=false"] if reference.on_loopback else []
    with (scratch / "document").open("w+b") as file:
        _skopeo(reference, "inspect", "--raw", *plain, *options, str(reference), output=file)
        file.seek(0)
        return file.read(manifests.MOST_BYTES + 1)


def _skopeo(reference: Reference, *arguments: str, output: IO[bytes] | None = None) -> None:
    purpose = f"pull {reference} (check the name and the network, or use `skopeo login`)"
    tools.call([tools.program("skopeo", "skopeo"), *arguments], purpose, output=output)
