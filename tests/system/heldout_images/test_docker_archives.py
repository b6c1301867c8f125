"""Docker and OCI archives, converted and then started by the real Apptainer."""

import bz2
import gzip
import json
import lzma
import os
import platform
import stat
import struct
import subprocess
import tarfile

import pytest

from docker_images import (
    OTHER,
    OURS,
    Image,
    blob_name,
    docker_25_layout,
    docker_layout,
    encoded,
    entry,
    executable,
    hard_link,
    link,
    oci_layout,
    program,
    saved,
    started,
    tar,
    with_shell,
)
from heldout import sif
from heldout.errors import InputError
from heldout_app.progress import silent
from heldout_images import images, tools
from heldout_images.docker import convert, tars

AWKWARD = ["two words", "", "it's", '"$HOME" `id` $(id) *', "a\\\nb\\", "-n", "é\t\n"]


def converted(folder, members, compress=bytes):
    archive = saved(folder / "image.tar", members, compress)
    return convert.convert(archive, folder / "image.sif", silent)


def run(folder, *arguments):
    command = [tools.apptainer(), "--quiet", "run", "--userns", "--containall", "--no-eval"]
    return subprocess.run([*command, folder / "image.sif", *arguments], capture_output=True)


def start(folder, *arguments):
    done = run(folder, *arguments)
    assert done.returncode == 0, done.stderr
    return started(done.stdout.decode())


def files_of(folder, *layers):
    converted(folder, docker_layout(Image(with_shell(), *layers)))
    image = folder / "image.sif"
    (folder / "squashfs").write_bytes(image.read_bytes()[sif.root_offset(image) :])
    images.unpack(folder / "squashfs", folder / "root")
    return folder / "root"


def zstd(data):
    return subprocess.check_output([tools.program("zstd", "zstd"), "-c"], input=data)


@pytest.mark.parametrize(
    ("layout", "compress"),
    [
        (docker_layout, bytes),
        (docker_layout, gzip.compress),
        (docker_layout, bz2.compress),
        (docker_25_layout, bytes),
        (lambda image: docker_25_layout(Image(architecture=OTHER), image), bytes),
        (oci_layout, lambda data: lzma.compress(data, preset=0)),
        (lambda image: oci_layout(image, compress=zstd), zstd),
        (lambda image: oci_layout(Image(architecture=OTHER), image, as_one=True), bytes),
    ],
)
def test_each_layout_gives_the_image_and_records_which(tmp_path, layout, compress):
    image = Image(with_shell(), {"a": b"1"}, b"", {"a": b"1"}, Env=["VENDOR=acme"], Cmd=["x"])
    result = converted(tmp_path, layout(image), compress)
    cwd, arguments, variables = start(tmp_path)
    assert (cwd, arguments, variables["VENDOR"]) == ("/opt/srv", ["./server", "x"], "acme")
    origin = {"source": "image.tar", "image_id": image.id, "platform": f"linux/{OURS}"}
    assert json.loads(sif.attachment(tmp_path / "image.sif", "origin.json", 999)) == origin
    assert (result.origin, result.notes) == (origin, [])
    assert sorted(os.listdir(tmp_path)) == ["image.sif", "image.tar"]


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive"])
def test_what_skopeo_writes_is_converted(tmp_path, form):
    ours = saved(tmp_path / "ours.tar", oci_layout(Image(with_shell(), Cmd=["x"])))
    copy = ["copy", "--insecure-policy", f"oci-archive:{ours}", f"{form}:{tmp_path}/theirs:m:1"]
    tools.call([tools.program("skopeo", "skopeo"), *copy], "copy")
    convert.convert(tmp_path / "theirs", tmp_path / "image.sif", silent)
    assert start(tmp_path)[:2] == ("/opt/srv", ["./server", "x"])


@pytest.mark.parametrize("shell", [with_shell, dict])
def test_no_shell_reads_arguments_variables_or_the_folder(tmp_path, shell):
    variables = {f"V{n}": value for n, value in enumerate(AWKWARD)} | {"PATH": "/opt/srv"}
    env = [f"{name}={value}" for name, value in variables.items()]
    folder = "/it's $(a) new folder"
    image = Image(shell(), Entrypoint=["server", *AWKWARD], Cmd=AWKWARD, Env=env, WorkingDir=folder)
    notes = converted(tmp_path, docker_layout(image)).notes
    assert ["has no /bin/sh" in note for note in notes] == ([] if shell() else [True])
    cwd, arguments, seen = start(tmp_path)
    assert (cwd, arguments) == (folder, ["/opt/srv/server", *AWKWARD, *AWKWARD])
    assert {name: seen.get(name) for name in variables} == variables
    assert start(tmp_path, "a b")[1] == ["/opt/srv/server", *AWKWARD, "a b"]


@pytest.mark.parametrize("entrypoint", [None, [""]])
def test_cmd_alone_is_the_program(tmp_path, entrypoint):
    image = Image(with_shell(), Entrypoint=entrypoint, Cmd=["opt/srv/server"], WorkingDir="")
    converted(tmp_path, docker_layout(image))
    assert start(tmp_path)[:2] == ("/", ["opt/srv/server"])


def test_an_image_with_no_program_says_so(tmp_path):
    [note] = converted(tmp_path, docker_layout(Image(with_shell(), Entrypoint=None))).notes
    assert "has no entry point" in note
    done = run(tmp_path)
    assert done.returncode == 2
    assert b"Give the plan a command" in done.stderr


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"Entrypoint": ["missing"]}, "missing is not an executable file"),
        ({"Entrypoint": ["sh"], "WorkingDir": "/tmp/app"}, "will not find the working folder"),
    ],
)
def test_an_image_that_will_not_start_as_it_is_gets_a_note(tmp_path, settings, note):
    [said] = converted(tmp_path, docker_layout(Image(with_shell(), **settings))).notes
    assert note in said


def test_files_in_a_folder_that_a_run_covers_get_a_note(tmp_path):
    layer = {"tmp/cache/model.bin": b"w", "inputs/w": b"w", "var/tmp/empty": entry(tarfile.DIRTYPE)}
    dropped, hidden = converted(tmp_path, docker_layout(Image(with_shell(), layer))).notes
    assert "files in /tmp are left out" in dropped and "files in /inputs are hidden" in hidden


def test_an_image_sets_no_variable_of_the_run_and_no_name_is_code(tmp_path):
    env = ["HELDOUT_WORKDIR=/etc", "HOME=/etc", "a.b=1", "A;exit 9;B=1", "UID=5", "KEPT=a=b"]
    [note] = converted(tmp_path, docker_layout(Image(with_shell(), Env=env))).notes
    assert note.endswith("left out: HELDOUT_WORKDIR, HOME, a.b, A;exit 9;B, UID")
    cwd, _, variables = start(tmp_path)
    assert (cwd, variables["KEPT"]) == ("/opt/srv", "a=b")
    assert variables["HOME"] != "/etc"


def test_layers_are_applied_as_docker_applies_them(tmp_path):
    long = "a/" + "n" * 200 + os.fsdecode(b"\xff")
    lower = dict.fromkeys(["a/gone", "a/kept", "b/old", "c/inner", "d", "real/file"], b"lower")
    lower |= {"same": hard_link("a/kept"), "twin": hard_link("a/kept"), "e": link("real")}
    upper = {"a/.wh.gone": b"", "a/kept": b"upper", "b/new": b"", "b/.wh..wh..opq": b"", "c": b""}
    upper |= {"d": entry(tarfile.DIRTYPE), "e": entry(tarfile.DIRTYPE), "e/.wh..wh..opq": b""}
    upper |= {"bin/tool": b"", long: entry(tarfile.REGTYPE, mtime=1234), "far": link(long)}
    root = files_of(tmp_path, lower, upper)
    assert {path.name for path in (root / "a").iterdir()} == {"kept", long[2:]}
    assert [os.listdir(root / name) for name in ("b", "d", "e")] == [["new"], [], []]
    assert [(root / name).read_text() for name in ("a/kept", "same", "c", "real/file")] == [
        *("upper", "lower", "", "lower")
    ]
    assert (root / "same").samefile(root / "twin")
    assert (root / "usr/bin/tool").is_file()
    assert (root / "far").stat().st_mtime == 1234


def test_any_uid_can_read_all_and_nothing_is_privileged(tmp_path):
    layer = {"root": entry(tarfile.DIRTYPE, mode=0o700), "root/su": executable(b"", 0o4700)}
    layer |= {"root/key": executable(b"", 0o600), "root/disk": entry(tarfile.BLKTYPE)}
    root = files_of(tmp_path, layer | {"root/pipe": entry(tarfile.FIFOTYPE)})
    modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in (root, *root.glob("root/*"))}
    assert modes == {"root": 0o755, "su": 0o755, "key": 0o644}
    assert stat.S_IMODE((root / "root").stat().st_mode) == 0o755


def test_links_lead_nowhere_on_this_machine(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("mine")
    links = dict.fromkeys(["up", "etc", "home", ".singularity.d", "run"], link(outside))
    links["climb"] = link("../" * 20 + str(outside))
    writes = {"up/.wh.mine": b"", "up/mine": b"theirs", "climb/new": b"", outside / "full": b""}
    root = files_of(tmp_path, links, writes)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"mine": "mine"}
    for name in ("etc", "home", "home/heldout", ".singularity.d", "run"):
        assert stat.S_ISDIR((root / name).lstat().st_mode)
    assert "localhost" in (root / "etc/hosts").read_text()


def test_the_images_own_start_up_scripts_are_dropped(tmp_path):
    planted = {".singularity.d/env/50-theirs.sh": b"exit 9"}
    converted(tmp_path, docker_layout(Image(with_shell(), planted)))
    assert start(tmp_path)[0] == "/opt/srv"


def changed(members, name, change):
    return members | {name: change(members[name])}


def without(members, name):
    return {key: value for key, value in members.items() if key != name}


def foreign_program():
    return program()[:18] + struct.pack("<H", 183 if OURS == "amd64" else 62) + program()[20:]


def header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("file")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def with_layer(layer):
    return tar(docker_layout(Image(layer)))


def with_layers_listed(names):
    members = docker_layout(image := Image())
    listed = [{"Config": f"{image.id[7:]}.json", "Layers": names}]
    return tar(members | {"manifest.json": encoded(listed), "out": link("/etc/passwd")})


FIRST = f"{0:064}/layer.tar"
BOTH = f"is for linux/{OTHER} .*this machine is linux/{OURS} \\({platform.machine()}\\)"
SPARSE = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 50)}
BAD = {
    "other architecture": (lambda: tar(docker_layout(Image(architecture=OTHER))), BOTH),
    "other architecture, OCI": (lambda: tar(oci_layout(Image(architecture=OTHER))), BOTH),
    "other system": (lambda: tar(docker_layout(Image(system="windows"))), f"for windows/{OURS}"),
    "mislabelled program": (
        lambda: with_layer({"opt/srv/server": executable(foreign_program())}),
        f"server is a program for .*this machine is {platform.machine()}",
    ),
    "mislabelled shell": (
        lambda: with_layer({"bin/sh": executable(foreign_program())}),
        "/bin/sh is a program for",
    ),
    "two images": (
        lambda: tar(docker_layout(Image(), Image(tag="b:2", Cmd=["b"]))),
        "holds 2 images: acme/m:1, b:2",
    ),
    "two images, OCI": (
        lambda: tar(oci_layout(Image(), Image(tag="b:2", architecture=OTHER))),
        "holds 2 images: acme/m:1, b:2",
    ),
    "no image": (lambda: tar(docker_layout()), "lists no image"),
    "no image, OCI": (lambda: tar(oci_layout()), "lists no image"),
    "docker export": (lambda: tar(with_shell()), "not a Docker or OCI archive"),
    "empty": (bytes, "damaged: the archive cannot be read"),
    "a web page": (lambda: b"<html>" * 999, "damaged: the archive cannot be read"),
    "cut short": (lambda: tar(docker_layout(Image()))[:99999], "damaged: .*end of data"),
    "cut short, gzip": (lambda: gzip.compress(with_layer({}))[:-99], "damaged: .*ended before"),
    "changed layer": (
        lambda: tar(
            changed(docker_layout(Image()), FIRST, lambda x: x.replace(b"httpd", b"HTTPD"))
        ),
        "layer 1 does not match its digest",
    ),
    "changed configuration": (
        lambda: tar(changed(oci_layout(Image()), blob_name(Image().config), lambda x: x + b" ")),
        "configuration does not match its digest",
    ),
    "missing layer": (lambda: tar(without(docker_layout(Image()), FIRST)), "lacks the file"),
    "unlisted layer": (lambda: with_layers_listed([]), "0 layers, and digests for 1"),
    "layer on this machine": (lambda: with_layers_listed(["/etc/passwd"]), "lacks the file"),
    "layer linked to this machine": (lambda: with_layers_listed(["out"]), "lacks the file"),
    "not JSON": (lambda: tar({"manifest.json": b"[" * 99999}), "manifest.json is not valid"),
    "huge JSON": (lambda: tar({"index.json": b" " * (5 << 20)}), "larger than 4 MiB"),
    "NUL in an argument": (lambda: tar(docker_layout(Image(Cmd=["\0"]))), "not valid.*Cmd"),
    "path that climbs": (lambda: with_layer({"a/../../x\x1b": b""}), "leads out of the image"),
    "hard link to this machine": (lambda: with_layer({"x": hard_link("/etc/passwd")}), "no file"),
    "empty link": (lambda: with_layer({"x": link("")}), "no valid target"),
    "loop of links": (lambda: with_layer({"x": link("x"), "x/y": b""}), "loop of links"),
    "long name": (lambda: with_layer({"n" * 256: b""}), "too long"),
    "bad header": (lambda: with_layer(header(0) + b"x" * 512), "layer 2 .*header is invalid"),
    "negative size": (lambda: with_layer(header(0) + header(-512)), "layer 2 cannot be read"),
    "huge header": (lambda: with_layer(header(1 << 40, tarfile.XHDTYPE)), "header is too large"),
    "huge sparse file": (
        lambda: with_layer({"x": entry(tarfile.REGTYPE, pax_headers=SPARSE)}),
        "more than 1 TiB",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, case):
    make, cause = BAD[case]
    (tmp_path / "image.tar").write_bytes(make())
    with pytest.raises(InputError, match=cause) as refusal:
        convert.convert(tmp_path / "image.tar", tmp_path / "image.sif", silent)
    assert str(refusal.value).isprintable()
    assert os.listdir(tmp_path) == ["image.tar"]


def test_the_number_of_files_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "MOST_MEMBERS", 5)
    with pytest.raises(InputError, match="layer 2 has more than 5 files"):
        converted(tmp_path, docker_layout(Image(dict.fromkeys("abcdef", b""))))


def test_the_command_knows_an_archive_by_its_content_and_prints_its_origin(simulated):
    image = Image()
    saved(simulated.folder / "download", docker_layout(image), gzip.compress)
    done = simulated.heldout("build", "download", "-o", "m.sif", "--json")
    said = json.loads(done.stdout)
    assert said["digest"] == sif.digest_of(simulated.folder / "m.sif")
    assert (said["outcome"], said["origin"]["image_id"]) == ("built", image.id)
    assert "has no /bin/sh" in done.stderr


def test_the_command_refuses_bad_use(simulated):
    (data := simulated.folder / "data").mkdir()
    for folder in (simulated.folder, data):
        archive = saved(folder / "m.tar", docker_layout(Image())).read_bytes()
    assert simulated.heldout("seal", data, "-o", "data.sealed").returncode == 0
    for arguments, cause in {
        "missing.tar -o m.sif": "there is no file missing.tar",
        "m.tar -o m.tar": "exists and is not a SIF",
        "m.tar -o nowhere/m.sif": "its folder is missing",
        "m.tar -o m.sif --requirements r.txt": "--requirements is for a folder",
        "data/m.tar -o m.sif": "would carry the plaintext",
        "docker://127.0.0.1:1/Upper -o m.sif": "is not an image reference",
    }.items():
        done = simulated.heldout("build", *arguments.split())
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (simulated.folder / "m.sif").exists()
    assert (simulated.folder / "m.tar").read_bytes() == archive
