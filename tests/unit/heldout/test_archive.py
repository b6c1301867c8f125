import contextlib
import dataclasses
import io
import os
import stat
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout import archive
from heldout.archive import Entry, Limits, TooLarge
from heldout.errors import EvidenceError, InputError

ROOMY = Limits(bytes=10**7, files=1000)
TREE = {"b": b"two", "a": {"run": b"#!/bin/sh", "empty": {}}, "n" * 200: {"caf\udce9\n": b""}}
seeded = settings(derandomize=True, database=None, deadline=None)


def make(folder, tree):
    folder.mkdir(parents=True)
    for name, value in tree.items():
        if isinstance(value, dict):
            make(folder / name, value)
        else:
            (folder / name).write_bytes(value)
    return folder


def contents(folder):
    return {p.name: contents(p) if p.is_dir() else p.read_bytes() for p in folder.iterdir()}


def packed(entries):
    stream = io.BytesIO()
    archive.pack(entries, stream.write)
    assert stream.tell() == archive.packed_size(entries)
    return stream.getvalue()


def unpacked(data, folder, limits=ROOMY, **options):
    archive.unpack(io.BytesIO(data).read, make(folder, {}), limits, **options)
    return contents(folder)


def listed(data, limits=ROOMY):
    return {name: file.read() for name, file in archive.members(io.BytesIO(data).read, limits)}


def header(name, kind=tarfile.REGTYPE, size=0, mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, size, mode
    return info.tobuf(tarfile.GNU_FORMAT)


END = bytes(1024)
names = (st.binary(min_size=1, max_size=8) | st.integers(97, 102).map(lambda n: b"x" * n)).filter(
    lambda name: b"/" not in name and b"\0" not in name and name not in (b".", b"..")
)
files = st.binary(max_size=20) | st.sampled_from([b"x" * n for n in (511, 512, 513, 300_000)])
trees = st.dictionaries(
    names.map(os.fsdecode),
    st.recursive(files, lambda inner: st.dictionaries(names.map(os.fsdecode), inner), max_leaves=5),
    max_size=4,
)


@settings(seeded, max_examples=60)
@given(trees)
def test_any_tree_comes_back(tree):
    with tempfile.TemporaryDirectory() as scratch:
        data = packed(archive.scan(make(Path(scratch, "in"), tree)))
        assert unpacked(data, Path(scratch, "out")) == tree


@settings(seeded, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 4095), st.binary(min_size=1, max_size=4)), max_size=3))
def test_a_damaged_archive_is_refused_or_stays_in_its_folder(edits):
    entries = [Entry("d", is_dir=True), Entry("d/" + "n" * 120, data=b"x"), Entry("f", data=b"y")]
    data = bytearray(packed(entries))
    for at, new in edits:
        data[at : at + len(new)] = new
    for at in (0, 512, 1536, 2560):  # mend the checksums, or they would catch every edit
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.suppress(EvidenceError):
            unpacked(bytes(data), Path(scratch, "out"))
        assert os.listdir(scratch) == ["out"]
        modes = {path.lstat().st_mode for path in Path(scratch, "out").rglob("*")}
        assert {stat.S_IFMT(mode) for mode in modes} <= {stat.S_IFREG, stat.S_IFDIR}


def test_tar_opens_it(tmp_path):
    data = packed(archive.scan(make(tmp_path / "in", TREE)))
    subprocess.run(["tar", "-x", "-C", make(tmp_path / "out", {})], input=data, check=True)
    assert contents(tmp_path / "out") == TREE


def test_the_same_files_give_the_same_bytes(tmp_path):
    one = make(tmp_path / "one", TREE)
    two = make(tmp_path / "two", dict(reversed(TREE.items())))
    os.utime(two / "b", (5, 5))
    (two / "b").chmod(0o600)
    assert packed(archive.scan(one)) == packed(archive.scan(two))
    assert [entry.name for entry in archive.scan(one)][:4] == ["a", "a/empty", "a/run", "b"]


def test_one_file_goes_under_its_name(tmp_path):
    assert listed(packed(archive.scan(make(tmp_path / "in", TREE) / "b"))) == {"b": b"two"}


def test_skipped_names_are_left_out_at_any_depth(tmp_path):
    folder = make(tmp_path / "in", {"cache": {"x": b""}, "a": {"cache": b"", "kept": b""}})
    assert [entry.name for entry in archive.scan(folder, skip={"cache"})] == ["a", "a/kept"]


def test_the_deepest_scan_can_be_renamed_and_joined_with_data(tmp_path):
    deepest = "/".join(["n" * 15] * archive.MAX_SCANNED_DEPTH)
    (tmp_path / "in" / deepest).mkdir(parents=True)
    entries = [dataclasses.replace(e, name="out/" + e.name) for e in archive.scan(tmp_path / "in")]
    result = unpacked(packed([*entries, Entry("logs/model", data=b"log")]), tmp_path / "to")
    assert result["logs"] == {"model": b"log"}
    assert (tmp_path / "to/out" / deepest).is_dir()


@pytest.mark.parametrize("name", ["d/" * 65, ("n" * 255 + "/") * 5], ids=["deep", "long"])
def test_scan_bounds_names(tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    with pytest.raises(TooLarge, match="folders deep"):
        archive.scan(tmp_path)


def test_limits_are_exact_on_both_sides(tmp_path):
    folder = make(tmp_path / "in", {"a": b"123", "d": {"b": b"45"}})
    data = packed(archive.scan(folder, limits=Limits(5, 3)))
    assert len(listed(data, Limits(5, 3))) == 2
    for limits, reason in [(Limits(4, 3), "4 bytes"), (Limits(5, 2), "2 files")]:
        with pytest.raises(TooLarge, match=reason):
            archive.scan(folder, limits=limits)
        with pytest.raises(EvidenceError, match=reason):
            listed(data, limits)
    with pytest.raises(EvidenceError, match="2 files"):
        listed(header("implied/folders/count") + END, Limits(5, 2))


def test_scan_names_what_it_refuses(tmp_path):
    folder = make(tmp_path / "in", {"a": b""})
    (folder / "link").symlink_to("a")
    for path in (folder, folder / "link"):
        with pytest.raises(InputError, match="link' is a link"):
            archive.scan(path)
    os.mkfifo(folder / "pipe\x1b")
    with pytest.raises(InputError, match=r"pipe\\x1b' is a FIFO"):
        archive.scan(folder, links="inside")
    with pytest.raises(InputError, match="missing': No such file"):
        archive.scan(folder / "missing")


def test_links_inside_are_followed(tmp_path):
    folder = make(tmp_path / "in", {"lib": {"a": b"1"}})
    (folder / "lib64").symlink_to("lib")
    (folder / "lib/b").symlink_to(folder / "lib/a")
    (tmp_path / "named").symlink_to(folder)
    data = packed(archive.scan(tmp_path / "named", links="inside"))
    assert listed(data) == dict.fromkeys(["lib/a", "lib/b", "lib64/a", "lib64/b"], b"1")


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("../in2/secret", "leaves the folder"),
        ("..", "leaves the folder"),
        (".", "a loop"),
        ("link", "a loop"),
        ("missing", "broken"),
    ],
)
def test_other_links_are_refused(tmp_path, target, reason):
    make(tmp_path / "in2", {"secret": b"x"})
    (make(tmp_path / "in", {}) / "link").symlink_to(target)
    with pytest.raises(InputError, match=f"link' is .*{reason}"):
        archive.scan(tmp_path / "in", links="inside")


def test_a_hugging_face_snapshot_reaches_only_its_own_blobs(tmp_path):
    model = make(tmp_path / "models--a--b", {"blobs": {"9f": b"w"}, "snapshots": {"r": {}}})
    (model / "snapshots/r/weights").symlink_to("../../blobs/9f")
    assert listed(packed(archive.scan(model / "snapshots/r", links="inside"))) == {"weights": b"w"}
    (model / "blobs").rename(tmp_path / "elsewhere")
    (model / "blobs").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="leaves the folder"):
        archive.scan(model / "snapshots/r", links="inside")


@pytest.mark.parametrize("change", ["grown", "shrunk", "link", "linked folder", "fifo", "gone"])
def test_pack_refuses_a_file_that_changed(tmp_path, change):
    other = make(tmp_path / "other", {"f": b"secret"})
    file = make(tmp_path / "in", {"f": b"public"}) / "f"
    entries = archive.scan(file.parent)
    if change in ("grown", "shrunk"):
        file.write_bytes(b"x" * (7 if change == "grown" else 5))
    else:
        file.unlink()
    if change == "link":
        file.symlink_to(other / "f")
        entries = [Entry("f", file, 6)]  # no inode to go by
    elif change == "linked folder":
        file.parent.rmdir()
        file.parent.symlink_to(other)
    elif change == "fifo":
        os.mkfifo(file)
        entries = [Entry("f", file, 0)]
    written = io.BytesIO()
    with pytest.raises(InputError, match="in/f'"):
        archive.pack(entries, written.write)
    assert b"secret" not in written.getvalue()


def test_pack_refuses_names_that_unpack_would():
    with pytest.raises(InputError, match="repeated"):
        packed([Entry("a", data=b""), Entry("a", data=b"")])


ODD_TYPES = [b"1", b"2", b"3", b"4", b"6", b"7", b"x", b"g", b"K", b"S"]
BAD_ARCHIVES = [
    *((header("a", kind) + END, "not a regular file") for kind in ODD_TYPES),
    *((header(n) + END, "plain relative") for n in ["../a", "a/../../b", "./a", "a//b", ""]),
    (header("/dev/null/a") + END, "plain relative"),
    (header("n" * 120 + "\0a") + END, "plain relative"),
    (header("n" * 256) + END, "too long"),
    (header("d/" * 80 + "a") + END, "too deep"),
    (header("a") * 2 + END, "repeated"),
    (header("a", tarfile.DIRTYPE) * 2 + END, "repeated"),
    (header("a/b") + header("a") + END, "repeated"),
    (header("a") + header("a/b/c") + END, "under a file"),
    (header("a", tarfile.DIRTYPE, size=512) + header("b") + END, "not a regular file"),
    (header("a", tarfile.GNUTYPE_LONGNAME, size=2**40), "name longer than"),
    (header("n" * 120)[:1024] + header("n" * 120) + END, "not a regular file"),
    (header("a", size=2**40), "limit of"),
    (header("a", size=-512) + END, "negative"),
    (b"x" * 512 + END, "malformed header"),
    (header("a", size=1) + b"x" * 512 + END, "zero padding"),
    (END + bytes(300_000) + b"x", "zero padding"),
    (bytes(512) + header("a") + END, "zero padding"),
    (header("a", size=5000) + END, "cut short"),
    (header("a") + bytes(512), "cut short"),
    (b"", "cut short"),
]


@pytest.mark.parametrize(("data", "reason"), BAD_ARCHIVES, ids=[r for _, r in BAD_ARCHIVES])
def test_bad_archives(tmp_path, data, reason):
    with pytest.raises(EvidenceError, match=reason):
        unpacked(data, tmp_path / "out")
    with pytest.raises(EvidenceError, match=reason):
        listed(data)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    ("private", "umask", "modes"), [(False, 0o077, (0o755, 0o644)), (True, 0, (0o700, 0o600))]
)
def test_modes_and_owner(tmp_path, private, umask, modes):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    data = header("d/run", mode=0o6777) + header("d/plain", mode=0o666) + END
    before = os.umask(umask)
    try:
        unpacked(data, tmp_path / "out", private=private, owner=owner)
    finally:
        os.umask(before)
    found = [(tmp_path / "out" / name).stat() for name in ("d", "d/run", "d/plain", "")]
    assert [stat.S_IMODE(status.st_mode) for status in found[:3]] == [modes[0], *modes]
    assert {(status.st_uid, status.st_gid) for status in found} == {owner}


def test_the_executable_bit_is_kept(tmp_path):
    folder = make(tmp_path / "in", {"run": b""})
    (folder / "run").chmod(0o700)
    unpacked(packed(archive.scan(folder)), tmp_path / "out")
    assert stat.S_IMODE((tmp_path / "out/run").stat().st_mode) == 0o755


def test_unpack_needs_an_empty_folder(tmp_path):
    for folder in (make(tmp_path / "full", {"a": b""}), tmp_path / "missing"):
        with pytest.raises(InputError, match="empty folder"):
            archive.unpack(io.BytesIO(END).read, folder, ROOMY)


@pytest.mark.parametrize(("name", "target"), [("d/f", "."), ("d", "f")])
def test_unpack_writes_through_no_link_that_appears(tmp_path, name, target):
    out, other = make(tmp_path / "out", {}), make(tmp_path / "other", {})
    stream = io.BytesIO(header(name) + END)

    def read(count):
        if not stream.tell():
            (out / "d").symlink_to(other / target)
        return stream.read(count)

    with pytest.raises((NotADirectoryError, FileExistsError)):
        archive.unpack(read, out, ROOMY)
    assert contents(other) == {}


def test_members_may_be_left_unread_and_the_stream_is_read_to_its_end():
    data = packed([Entry("a", data=b"x" * 600), Entry("b", data=b"two")]) + bytes(777)
    stream = io.BytesIO(data)
    found = archive.members(lambda count: stream.read(min(count, 100)), ROOMY)
    _, first = next(found)
    assert (first.size, first.read(2)) == (600, b"xx")
    assert [(name, file.read(10), file.read()) for name, file in found] == [("b", b"two", b"")]
    assert stream.tell() == len(data)
    with pytest.raises(ValueError, match="moved past"):
        first.read()
