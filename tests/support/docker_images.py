"""Writes Docker and OCI archives as the real tools lay them out. No Docker engine is needed."""

import functools
import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from heldout_images import tools

OURS, OTHER = ("amd64", "arm64") if platform.machine() == "x86_64" else ("arm64", "amd64")
OCI = "application/vnd.oci.image"

# Says how it was started. With the argument `serve`, it then serves its working folder's files.
_SERVER = rb"""#!/opt/busybox sh
printf 'cwd %s\0' "$(pwd -P)"
printf 'arg %s\0' "$0" "$@"
/opt/busybox xargs -0 /opt/busybox printf 'env %s\0' </proc/$$/environ
[ "$1" != serve ] || exec /opt/busybox httpd -f -p "127.0.0.1:$HELDOUT_PORT"
"""


@functools.cache
def program():
    """A real program that needs no libraries."""
    return (tools.debian(["busybox-static"]) / "usr/bin/busybox").read_bytes()


def started(output):
    """The working folder, arguments and variables that the program reported."""
    said = [entry.partition(" ")[::2] for entry in output.split("\0")]
    [cwd] = [text for kind, text in said if kind == "cwd"]
    variables = dict(text.split("=", 1) for kind, text in said if kind == "env")
    return cwd, [text for kind, text in said if kind == "arg"], variables


def entry(kind, linkname="", mode=0o755, content=b"", **fields):
    return {"type": kind, "linkname": linkname, "mode": mode, **fields}, content


def executable(content, mode=0o755):
    return entry(tarfile.REGTYPE, mode=mode, content=content)


def link(target):
    return entry(tarfile.SYMTYPE, str(target))


def hard_link(target):
    return entry(tarfile.LNKTYPE, str(target))


def tar(members):
    """`members` maps names to bytes or to an `entry`. A list of pairs may repeat a name."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, given in members.items() if isinstance(members, dict) else members:
            fields, content = ({}, given) if isinstance(given, bytes) else given
            member = tarfile.TarInfo(str(name))
            for field, value in (fields | {"size": len(content)}).items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def encoded(document):
    return json.dumps(document).encode()


def blob_name(data):
    return f"blobs/{digest(data).replace(':', '/')}"


def with_shell():
    """A layer with this machine's dash, found through links as in Debian and Alpine."""
    libraries = subprocess.check_output(["ldd", "/bin/dash"], text=True).split()
    layer = {name: executable(Path(name).read_bytes()) for name in libraries if name[0] == "/"}
    layer["usr/bin/dash"] = executable(Path("/bin/dash").read_bytes())
    return layer | {"bin": link("usr/bin"), "usr/bin/sh": link("/bin/dash")}


class Image:
    """The server above at /opt/srv, with no /bin/sh, and then `layers`. `settings` are Docker's."""

    def __init__(self, *layers, architecture=OURS, system="linux", tag="acme/m:1", **settings):
        layers = [
            {"opt/busybox": executable(program()), "opt/srv/server": executable(_SERVER)},
            *layers,
        ]
        self.layers = [layer if isinstance(layer, bytes) else tar(layer) for layer in layers]
        self.tag, self.platform = tag, {"os": system, "architecture": architecture}
        settings = {"WorkingDir": "/opt/srv", "Entrypoint": ["./server"], "Cmd": None} | settings
        rootfs = {"type": "layers", "diff_ids": list(map(digest, self.layers))}
        self.config = encoded(self.platform | {"config": settings, "rootfs": rootfs})
        self.id = digest(self.config)


def docker_layout(*images):
    """As before Docker 25, where a repeated layer is a link to its first copy."""
    members, listed, first = {}, [], {}
    for image in images:
        names = []
        for layer in image.layers:
            names.append(name := f"{len(members):064}/layer.tar")
            repeated = first.setdefault(layer, name) != name
            members[name] = link(f"../{first[layer]}") if repeated else layer
        members[config := f"{image.id[7:]}.json"] = image.config
        listed.append({"Config": config, "RepoTags": [image.tag], "Layers": names})
    return members | {"manifest.json": encoded(listed)}


def oci_layout(*images, compress=gzip.compress, as_one=False, **layer_fields):
    """With `as_one`, the images are the platforms of one image, beside an attestation."""
    members = {"oci-layout": encoded({"imageLayoutVersion": "1.0.0"})}

    def blob(data, kind, **fields):
        members[blob_name(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data), **fields}

    def document(kind, **fields):
        return encoded({"schemaVersion": 2, "mediaType": f"{OCI}.{kind}.v1+json", **fields})

    def manifest(image):
        layers = [blob(compress(x), "layer.v1.tar+gzip", **layer_fields) for x in image.layers]
        text = document("manifest", config=blob(image.config, "config.v1+json"), layers=layers)
        return blob(text, "manifest.v1+json", platform=image.platform)

    def named(descriptor, image):
        return descriptor | {"annotations": {"org.opencontainers.image.ref.name": image.tag}}

    if as_one:
        platforms = list(map(manifest, [Image(architecture="unknown", system="unknown"), *images]))
        listed = [named(blob(document("index", manifests=platforms), "index.v1+json"), images[0])]
    else:
        listed = [named(manifest(image), image) for image in images]
    return members | {"index.json": document("index", manifests=listed)}


def docker_25_layout(*images):
    """An OCI layout with plain layers, and Docker's list of its first image."""
    layers = list(map(blob_name, images[0].layers))
    listed = [{"Config": blob_name(images[0].config), "RepoTags": None, "Layers": layers}]
    members = oci_layout(*images, compress=bytes, as_one=len(images) > 1)
    return members | {"manifest.json": encoded(listed)}


def saved(path, members, compress=bytes):
    path.write_bytes(compress(tar(members)))
    return path
