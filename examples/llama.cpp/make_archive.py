"""make_archive.py PREFIX OUTPUT: a Docker archive of a conda prefix's llama-server.

It stands in for `docker save` of llama.cpp's own image, and needs no Docker engine. Like that
image, it has /app as its working folder and /app/llama-server as its entry point.
"""

import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

prefix, output = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
CONDA = "opt/conda"


def system_layer(layer: tarfile.TarFile) -> None:
    """This machine's shell and C library, in place of a distribution's base image."""
    needed = subprocess.check_output(["ldd", "/bin/sh", prefix / "bin/llama-server"], text=True)
    paths = {word.rstrip(":") for word in needed.split() if word.startswith("/")}
    for path in sorted(paths):
        if not Path(path).resolve().is_relative_to(prefix):
            layer.add(Path(path).resolve(), path)


def server_layer(layer: tarfile.TarFile) -> None:
    for name in ("bin", "lib"):
        layer.add(prefix / name, f"{CONDA}/{name}")
    link = tarfile.TarInfo("app/llama-server")
    link.type, link.linkname = tarfile.SYMTYPE, f"/{CONDA}/bin/llama-server"
    layer.addfile(link)


def add(archive: tarfile.TarFile, file: io.IOBase, name: str | None = None) -> str:
    """Add a file, by default as a blob under its digest, and return its name."""
    file.seek(0)
    member = tarfile.TarInfo(
        name or f"blobs/sha256/{hashlib.file_digest(file, 'sha256').hexdigest()}"
    )
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    archive.addfile(member, file)
    return member.name


with tarfile.open(partial := output.with_suffix(".partial"), "w") as archive:
    layers = []
    for fill in (system_layer, server_layer):
        with tempfile.TemporaryFile(dir=output.parent) as file:
            with tarfile.open(fileobj=file, mode="w") as layer:
                fill(layer)
            layers.append(add(archive, file))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {
            "Entrypoint": ["/app/llama-server"],
            "WorkingDir": "/app",
            "Env": [f"PATH=/{CONDA}/bin:/bin", "LLAMA_ARG_HOST=0.0.0.0"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{name[-64:]}" for name in layers]},
    }
    name = add(archive, io.BytesIO(json.dumps(config).encode()))
    listed = [{"Config": name, "RepoTags": ["llama.cpp:server"], "Layers": layers}]
    add(archive, io.BytesIO(json.dumps(listed).encode()), "manifest.json")
partial.rename(output)
