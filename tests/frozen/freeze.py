"""freeze.py NAME: store one of everything that heldout stores, as tests/frozen/NAME.tar.xz.

Run it as root on x86-64, on the code that is to be released. It boots virtual machines, and takes
several minutes. A sample that has been released is never made again: it stands for what users
have. Its keys and data guard nothing.
"""

import base64
import contextlib
import io
import os
import re
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import sample_inputs
import sample_steps

from checkout import CHECKOUT
from heldout import files
from heldout.crypto import age
from heldout.errors import EvidenceError
from heldout_images import tools
from heldout_node import install

RELEASED = ("v1", "v2")


def move_python(folder):
    """Put a `heldout` on the PATH that runs on a copy of this Python.

    A simulated run signs the paths of its mounts, and those include the Python's.
    """
    install.install_python(folder)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    packages.mkdir()
    adding = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (packages / "checkout.pth").write_text(adding)
    command = folder / "bin/heldout"
    command.write_text(f"#!{folder}/bin/python3\nfrom heldout_cli.main import main\nmain()\n")
    command.chmod(0o755)
    (only := folder / "path").mkdir()
    (only / "heldout").symlink_to(command)
    os.environ["PATH"] = f"{only}:{os.environ['PATH']}"


def layers(data, identities):
    """These bytes, and all that zip, base64 or one of these age keys hides in them."""
    yield data
    inner = []
    if data.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            inner = [archive.read(name) for name in archive.namelist()]
    elif data.startswith(b"age-encryption.org/"):
        for identity in identities:
            with contextlib.suppress(EvidenceError):
                inner.append(age.decrypt(identity, data))
    else:
        found = re.findall(rb'(?:"payload|"document)\\?": ?\\?"([\w+/=]+)', data)
        inner = [base64.b64decode(text + b"==") for text in found if len(text) % 4 != 1]
    for each in inner:
        yield from layers(each, identities)


def refuse_local_paths(folder):
    """The sample is published, so it must not say where this checkout or its user's files lie."""
    local = [os.fsencode(f"{path}/") for path in (CHECKOUT.resolve(), sys.prefix, Path.home())]
    identities = [key.read_text().strip() for key in folder.rglob("results.key")]
    for path in filter(Path.is_file, folder.rglob("*")):
        for data in layers(path.read_bytes(), identities):
            if named := [each.decode() for each in local if each in data]:
                sys.exit(f"{path.relative_to(folder)} names {named[0]}, so no sample was written.")


def main(name):
    output = Path(__file__).with_name(f"{name}.tar.xz").absolute()
    if name in RELEASED:
        sys.exit(f"{output} was released, and must stay as it is. Give the new version's name.")
    tools.cache().mkdir(parents=True, exist_ok=True)
    with (
        # A container has its own /tmp, so its Python cannot lie there.
        tempfile.TemporaryDirectory(prefix="sample-python-", dir=tools.cache()) as python,
        tempfile.TemporaryDirectory(prefix="heldout-sample-", dir="/tmp") as folder,
    ):
        move_python(Path(python))
        os.chdir(folder)
        sample_inputs.write()
        for step in sample_steps.STEPS:
            print(step.__name__, flush=True)
            step()
        refuse_local_paths(Path(folder))
        # The highest preset finds the copies of each run's results, which do not compress.
        with (
            files.replacing(output, 0o644) as file,
            tarfile.open(fileobj=file, mode="w:xz", preset=9) as archive,
        ):
            archive.add(".")
    print(f"Wrote {output}, of {output.stat().st_size} bytes.")


if __name__ == "__main__":
    main(*sys.argv[1:])
