"""A SIF without /bin/sh is refused on the evaluator's machine."""

import random

import pytest

from heldout import sif
from heldout_images import images, squashfs, tools


def packed(folder, files, compression="gzip"):
    """`files` maps paths to a file's mode, or to a link's target."""
    for name, kind in files.items():
        (path := folder / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(kind) if isinstance(kind, str) else path.touch(kind)
    mksquashfs = images._squashfs_tool("mksquashfs")
    tools.call([mksquashfs, "root", "squashfs", "-comp", compression], "pack", cwd=folder)
    return images.sif_of_squashfs(folder, {})


@pytest.mark.parametrize(
    ("files", "lacks"),
    [
        ({"bin/sh": 0o755}, False),
        ({"bin/sh": "/bin/busybox", "bin/busybox": 0o755}, False),
        ({"bin": "../usr/bin", "usr/bin/sh": "../lib/dash", "usr/lib/dash": 0o755}, False),
        ({"server": 0o755}, True),
        ({"bin/sh": 0o644}, True),
        ({"bin/sh/inner": 0o755}, True),
        ({"bin": 0o755}, True),
        ({"bin/sh": "/usr/bin/dash"}, True),  # which this machine has
        ({"bin/sh": "sh"}, True),
    ],
)
def test_the_shell_is_looked_up_as_a_container_would(tmp_path, files, lacks):
    assert squashfs.lacks_program(packed(tmp_path, files), "/bin/sh") == lacks


@pytest.mark.parametrize("compression", ["gzip", "xz", "zstd"])
def test_a_large_folder_is_read_in_each_compression(tmp_path, compression):
    image = packed(tmp_path, {f"bin/program-{n:060}": 0o755 for n in range(1200)}, compression)
    assert not squashfs.lacks_program(image, f"/bin/program-{1199:060}")
    assert squashfs.lacks_program(image, "/bin/sh")


def test_what_cannot_be_read_is_left_to_the_node(tmp_path):
    assert not squashfs.lacks_program(packed(tmp_path, {"server": 0o755}, "lz4"), "/bin/sh")


def test_damage_raises_nothing(tmp_path):
    image = packed(tmp_path, {"bin": "usr", "usr/sh": 0o755}, "zstd")
    whole, start, chance = image.read_bytes(), sif.root_offset(image), random.Random(0)
    answers = set()
    for position in range(start, start + 400):
        image.write_bytes(whole[:position] + chance.randbytes(2) + whole[position + 2 :])
        answers.add(squashfs.lacks_program(image, "/bin/sh"))
    assert answers == {True, False}  # some damage changes a name or a mode


def test_check_and_run_refuse_before_anything_is_queued(simulated, tmp_path):
    plan = simulated.plan(model={"image": str(packed(tmp_path, {"server": 0o755}))})
    for command in ("check", "run"):
        done = simulated.heldout(command, plan)
        assert done.returncode == 2
        assert "has no /bin/sh" in done.stderr
    assert simulated.heldout("status", "1").returncode == 2
