"""The tools cache, and images built and run by the real Apptainer."""

import os
import stat
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout import shipped
from heldout.errors import InputError
from heldout_images import images, tools
from rig import ECHO_MODEL


def make_folder(path, script="echo hello"):
    path.mkdir()
    (path / "run").write_text(f"#!/bin/sh\n{script}\n")
    (path / "run").chmod(0o700)
    return path


def apptainer(*arguments):
    command = [tools.apptainer(), "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_image(image, *arguments):
    return apptainer("run", "--userns", "--containall", image, *arguments)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache that still has Apptainer and the base."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for entry in (images.base_image().parent, tools.apptainer().parent.parent):
        (folder / entry.name).symlink_to(entry)
    monkeypatch.setenv("HELDOUT_CACHE", str(folder))
    monkeypatch.setattr(tools, "SYSTEM_CACHE", tmp_path / "system")
    return folder


def test_an_entry_is_filled_once_however_many_ask(cache):
    fills = []

    def fill(entry):
        fills.append(subprocess.run(["touch", entry / "file"], check=True))

    with ThreadPoolExecutor(8) as pool:
        entries = set(pool.map(lambda _: tools.cached("entry", fill), range(8)))
    assert (entries, len(fills)) == ({cache / "entry"}, 1)


def test_an_interrupted_entry_is_neither_used_nor_kept(cache):
    def interrupted(entry):
        (entry / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tools.cached("entry", interrupted)
    (cache / ".entry.partial-of-a-killed-process").mkdir()
    assert os.listdir(tools.cached("entry", lambda entry: (entry / "whole").touch())) == ["whole"]
    assert not list(cache.glob("*partial*"))


def test_entries_are_open_to_all_and_never_set_uid(cache):
    def fill(entry):
        (entry / "program").touch()
        (entry / "program").chmod(0o6700)

    assert stat.S_IMODE((tools.cached("entry", fill) / "program").stat().st_mode) == 0o755


def test_the_system_cache_is_looked_in_too(cache):
    (tools.SYSTEM_CACHE / "entry").mkdir(parents=True)
    assert tools.cached("entry", pytest.fail) == tools.SYSTEM_CACHE / "entry"


def test_a_cache_that_cannot_be_written_names_the_way_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path / "file/cache"))
    with pytest.raises(InputError, match="Set HELDOUT_CACHE"):
        tools.cached(uuid.uuid4().hex, pytest.fail)


def test_no_apptainer_and_no_installer_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tools, "SYSTEM_CACHE", tmp_path)
    monkeypatch.setattr(tools, "SYSTEM_PATH", str(tmp_path))
    with pytest.raises(InputError, match="no micromamba, mamba or conda"):
        tools.apptainer()


def test_a_program_comes_from_debian_when_path_lacks_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    keygen = tools.program("age-keygen", "age")
    assert b"AGE-SECRET-KEY-1" in subprocess.check_output([keygen])


def test_the_base_offers_what_folders_rely_on():
    script = """set -e
        for tool in bash sed grep awk find xargs sort tar gzip; do command -v $tool; done
        for folder in app data out inputs run/heldout var/tmp home/heldout; do
            test -d /$folder; test -z "$(ls -A /$folder)"
        done
        test -L /bin
        python3 -c 'import asyncio, bz2, ctypes, http.server, lzma, sqlite3, ssl, uuid
ctypes.CDLL("libstdc++.so.6"); ctypes.CDLL("libgomp.so.1"); print(open(ssl.__cached__).name)'"""
    output = apptainer("exec", "--userns", "--containall", images.base_image(), "sh", "-c", script)
    assert output.endswith(".pyc\n")


def test_a_folder_is_at_app_readable_by_all_and_gets_its_arguments(tmp_path):
    awkward = tmp_path / "-a b:c,$(d) 'e\" *\n{{ é }}"
    script = 'pwd; printf "[%s]" "$@"; echo; cat link; find . -printf "%m %p\\n" | sort -k2'
    folder = make_folder(awkward, script)
    (folder / "private").mkdir(0o700)
    (folder / "private/-w x").write_text("weights\n")
    (folder / "private/-w x").chmod(0o600)
    (folder / "link").symlink_to(folder / "private/-w x")
    (folder / "private/__pycache__").mkdir()
    images.build(folder, awkward / "-old image.sif")
    images.build(folder, awkward / "-old image.sif")
    image = (awkward / "-old image.sif").rename(tmp_path / "image.sif")
    assert run_image(image, "one two", "three").splitlines() == [
        "/app",
        "[one two][three]",
        "weights",
        "755 .",
        "777 ./link",
        "755 ./private",
        "644 ./private/-w x",
        "755 ./run",
    ]
    assert sorted(os.listdir(folder)) == ["link", "private", "run"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ("rm run", "has no file `run`"),
        ("chmod -x run", "not executable"),
        ("ln -s ../secret link", "leads out of the folder"),
        ('ln -s "$PWD/../secret" link', "leads out of the folder"),
        ("mkdir deep; ln -s .. deep/up; ln -s deep/up/../secret link", "leads out of the folder"),
        ("mkdir ../folder-2; ln -s ../folder-2 link", "leads out of the folder"),
        ("mkfifo pipe", "not a file, a folder or a link"),
        ("rm -r ../folder", "is not a folder"),
    ],
)
def test_a_bad_folder_is_refused_and_the_output_is_left_alone(tmp_path, spoil, cause):
    folder = make_folder(tmp_path / "folder")
    (tmp_path / "secret").write_text("held-out")
    (tmp_path / "out").mkdir()
    output = tmp_path / "out/image.sif"
    output.write_text("earlier")
    subprocess.run(spoil, shell=True, cwd=folder, check=True)
    with pytest.raises(InputError, match=cause):
        images.build(folder, output)
    assert [path.read_text() for path in output.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize(("output", "cause"), [(".", "is a folder"), ("no/x.sif", "no folder")])
def test_a_bad_output_is_refused(tmp_path, output, cause):
    with pytest.raises(InputError, match=cause):
        images.build(make_folder(tmp_path / "folder"), tmp_path / output)


def test_a_cached_build_follows_the_content_and_stays_private(tmp_path, cache):
    folder = make_folder(tmp_path / "folder", "echo one")
    first = images.cached_build(folder)
    (folder / "__pycache__").mkdir()
    assert images.cached_build(folder) == first
    assert images.cached_build(make_folder(tmp_path / "twin", "echo one")) == first
    (folder / "run").write_text("#!/bin/sh\necho two\n")
    assert (run_image(first), run_image(images.cached_build(folder))) == ("one\n", "two\n")
    assert stat.S_IMODE(first.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("part", ["relay", "harness", "model"])
def test_each_definition_gives_what_build_gives(tmp_path, part):
    folder = make_folder(tmp_path / part, 'pwd; echo "$@"; ls -A; find . ! -perm -o=r')
    (folder / "__pycache__").mkdir()
    images.build(folder, tmp_path / "built.sif")
    base = f"base={images.base_image()}"
    definition = shipped.CONTAINERS / f"{part}.def"
    build = [tools.apptainer(), "build", "--sandbox", "--build-arg", base, "defined", definition]
    # Apptainer wants every capability of root, and only a user namespace is sure to give them.
    subprocess.run(["unshare", "--map-root-user", *build], cwd=tmp_path, check=True)
    for image in ("built.sif", "defined"):
        assert run_image(tmp_path / image, "argument") == "/app\nargument\nrun\n"


def test_the_simulator_unpacks_a_sif_with_condas_unsquashfs(simulated, monkeypatch):
    images.build(simulated.image(ECHO_MODEL), simulated.folder / "model.sif")
    prefix = tools.cached(tools.entry_name("apptainer"), tools._install_apptainer)
    monkeypatch.setenv("PATH", f"{prefix}/bin", prepend=":")
    ran = simulated.run(simulated.plan(model={"image": "model.sif"}))
    assert ran.ending == (0, "succeeded", None), ran.stderr
