"""From an archive or a registry's reference to a SIF."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from heldout.errors import InputError
from heldout.formats.base import printable
from heldout_images import images
from heldout_images.docker import archive, manifests, registry, startup, tars
from heldout_images.docker.manifests import Image, Settings
from heldout_images.docker.tars import Damaged
from heldout_images.docker.tree import Tree

ORIGIN = "origin.json"
Report = Callable[[str, float | None], None]


@dataclass(frozen=True)
class Converted:
    origin: dict[str, str]  # as the SIF records it
    notes: list[str]


def convert(source: Path | registry.Reference, output: Path, report: Report) -> Converted:
    """Write the SIF `output`. Raises `InputError`, and writes nothing, if the image is unfit."""
    # Beside the output, since /tmp is often too small for a model.
    with tempfile.TemporaryDirectory(prefix=".heldout-build-", dir=output.parent) as name:
        scratch = Path(name).absolute()
        try:
            converted = _pack(source, scratch, report)
        except Damaged as error:
            raise InputError(
                f"{source} is damaged: {printable(str(error))}. Get the image again."
            ) from None
        attachments = {ORIGIN: json.dumps(converted.origin).encode()}
        images.sif_of_squashfs(scratch, attachments).replace(output)
    return converted


def _pack(source: Path | registry.Reference, scratch: Path, report: Report) -> Converted:
    """Leave the image's file system as `scratch`/squashfs."""
    work = scratch / "layers"
    work.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, work)
        report(f"reading {source}", None)
        if isinstance(source, Path):
            image = stack.enter_context(archive.opened(source, work))
            origin = {"source": printable(source.name)}
        else:
            pinned, image = registry.pull(source, work)
            origin = {"source": str(source), "pulled": str(pinned)}
        if image.config.name != manifests.this_platform():
            raise manifests.other_platform(str(source), [image.config.name])
        origin |= {"image_id": image.id, "platform": image.config.name}
        tree = _merge(image, work, stack, report)
        labels = {f"heldout.{key}": value for key, value in origin.items()}
        notes = startup.furnish(tree, image.config.config or Settings(), labels)
        report("compressing the image", None)
        images.pack_tar(tree.write, scratch / "squashfs")
    return Converted(origin, notes)


def _merge(image: Image, work: Path, stack: ExitStack, report: Report) -> Tree:
    """Check each layer against its digest and apply it. The layers stay open on `stack`."""
    digests, tree = image.config.rootfs.diff_ids, Tree()
    if len(digests) != len(image.layers):
        raise Damaged(f"it has {len(image.layers)} layers, and digests for {len(digests)}")
    for number, (open_layer, digest) in enumerate(zip(image.layers, digests, strict=True), 1):
        what, plain = f"layer {number}", work / f"{number}.tar"
        report(f"reading {what} of {len(digests)}", None)
        with open_layer() as layer:
            tars.decompress(layer, plain, what)
        with plain.open("rb") as file:
            if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" != digest:
                raise Damaged(f"{what} does not match its digest {digest}")
        if plain.stat().st_size:  # some builders write no bytes at all for an empty layer
            tree.apply(stack.enter_context(tars.opened(plain, what)))
    return tree
