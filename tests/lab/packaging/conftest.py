import io
import subprocess
import sysconfig
import tarfile
import venv

import pytest

from checkout import CHECKOUT, RELEASE


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The release's `heldout` command, on today's libraries."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASE])
    with tarfile.open(fileobj=io.BytesIO(packed)) as source:
        source.extraction_filter = getattr(tarfile, "tar_filter", None)
        source.extractall(folder)
    venv.create(environment := folder / "venv", symlinks=True)
    paths = [folder / name for name in ("src", "controlplane", "node", "simulate")]
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "release.pth").write_text(
        "\n".join(map(str, [*paths, sysconfig.get_path("purelib")]))
    )
    command, python = environment / "bin/heldout", environment / "bin/python"
    command.write_text(f"#!{python}\nfrom heldout_cli.main import main\nmain()\n")
    command.chmod(0o755)
    where = [python, "-c", "import heldout_node; print(heldout_node.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(folder))
    return str(command)
