"""Images with Python packages."""

import os
import subprocess
import zipfile

import pytest

from heldout.errors import InputError
from heldout_images import images, tools


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "folder"
    path.mkdir()
    (path / "run").write_text("#!/bin/sh\ngreet\n")
    (path / "run").chmod(0o755)
    return path


def test_requirements_are_importable_and_on_path(tmp_path, folder):
    wheel = tmp_path / "greeter-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeter.py", "def main(): print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greeter:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"greeter-1.dist-info/{name}", text)
    (tmp_path / "requirements.txt").write_text(f"--no-index\n{wheel}\n")
    out = tmp_path / "with a space"
    out.mkdir()
    images.build(folder, out / "image.sif", requirements=tmp_path / "requirements.txt")
    assert os.listdir(out) == ["image.sif"]
    script = "/app/run; python3 -Ic 'import greeter; greeter.main()'; find /usr/local ! -perm -o=r"
    command = [tools.apptainer(), "--quiet", "exec", "--userns", "--containall", out / "image.sif"]
    assert subprocess.check_output([*command, "sh", "-c", script]) == b"hello\nhello\n"


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "there is no file"), ("--no-index\nabsent==1", "absent==1")]
)
def test_bad_requirements_leave_no_image(tmp_path, folder, text, cause):
    if text:
        (folder / "requirements.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        images.build(folder, tmp_path / "image.sif", requirements=folder / "requirements.txt")
    assert os.listdir(tmp_path) == ["folder"]
