"""Fuzz target for the archive opener, with tarfile as the second reader.

An input is a byte that sizes the reads, one that cuts the end off, and the archive's blocks. These
are kept apart by a mark and padded here, so that an insertion moves nothing in the next block.
"""

import io
import os
import stat
import tarfile
import tempfile
from pathlib import Path

from heldout import archive
from heldout.errors import EvidenceError

MAX_INPUT = 6144
LIMITS = archive.Limits(bytes=2000, files=12)
MARK = b"\xfe\xfd"
WORDS = [MARK, b"../", b"./", b"/", b"ustar\x0000", b"ustar  \0", b"././@LongLink", b"\x80\0\0\0"]


def check(data):
    """Whether the opener accepts the archive. Any exception is a finding."""
    if len(data) < 2:
        return False
    tar = b"".join(map(repaired, data[2:].split(MARK)[:40]))
    tar = tar[: len(tar) - data[1]]
    try:
        stream = archive.members(io.BytesIO(tar).read, LIMITS)
        listed = [(name, body.read()) for name, body in stream]
    except EvidenceError:
        listed = None
    accepted, tree = unpack(tar, step=64 + 4 * data[0])
    assert accepted == (listed is not None), "members and unpack disagree"
    if accepted:
        assert tree == read_with_tarfile(tar)
        assert sorted(listed) == sorted((name, file[0]) for name, file in tree.items() if file)
    return accepted


def repaired(piece):
    """Whole blocks, with the checksum put right if the first one has a header's shape."""
    blocks = bytearray(piece.ljust(512, b"\0"))
    blocks += bytes(-len(blocks) % 512)
    if blocks[154:156] == b"\0 ":
        blocks[148:156] = b" " * 8
        blocks[148:156] = b"%06o\0 " % sum(blocks[:512])
    return bytes(blocks)


def unpack(tar, step):
    """Whether it was accepted, and what is on disk, which keeps the rules even after a refusal."""
    stream, accepted = io.BytesIO(tar), True
    with tempfile.TemporaryDirectory() as outer:
        destination = Path(outer, "data")
        destination.mkdir()
        try:
            archive.unpack(lambda size: stream.read(min(size, step)), destination, LIMITS)
        except EvidenceError:
            accepted = False
        assert os.listdir(outer) == ["data"]
        tree = dict(walk(destination))
    assert len(tree) <= LIMITS.files
    assert sum(len(file[0]) for file in tree.values() if file) <= LIMITS.bytes
    return accepted, tree


def walk(folder, prefix=""):
    for child in list(os.scandir(folder)):
        name, status = prefix + child.name, child.stat(follow_symlinks=False)
        assert not status.st_mode & 0o7022
        if stat.S_ISDIR(status.st_mode):
            yield name, None
            yield from walk(child.path, name + "/")
        else:
            assert stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            yield name, (Path(child.path).read_bytes(), bool(status.st_mode & stat.S_IXUSR))


def read_with_tarfile(tar):
    tree = {}
    with tarfile.open(fileobj=io.BytesIO(tar), mode="r:", encoding="utf-8") as reader:
        for info in reader:
            parts = info.name.split("/")
            assert {"", ".", ".."}.isdisjoint(parts) and (info.isreg() or info.isdir())
            assert not tree.get(info.name), "a file is named twice"
            tree.update({"/".join(parts[:depth]): None for depth in range(1, len(parts) + 1)})
            if info.isreg():
                tree[info.name] = reader.extractfile(info).read(), bool(info.mode & stat.S_IXUSR)
    return tree


def member(name, data=b"", kind=tarfile.REGTYPE, form=tarfile.GNU_FORMAT, mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(data), mode
    info.linkname = ".." if kind in (tarfile.SYMTYPE, tarfile.LNKTYPE) else ""
    return info.tobuf(form, "utf-8", "surrogateescape") + data + bytes(-len(data) % 512)


def seeds():
    """Each input, and whether it is to be accepted."""
    folder = member("a", kind=tarfile.DIRTYPE)
    archives = {
        b"": True,
        folder + member("a/b", b"one") + member("a/c/d", b"two", mode=0o6777): True,
        member("a/b") + folder + member("\udcff", b"x" * 600): True,
        member("n" * 120, kind=tarfile.DIRTYPE) + member("n" * 120 + "/f", b"long"): True,
        member("p" * 90 + "/" + "q" * 90, b"prefix", form=tarfile.USTAR_FORMAT): True,
        member("a", bytes(LIMITS.bytes)): True,
        member("a", bytes(LIMITS.bytes)) + member("b", b"x"): False,
        member("a/" * (LIMITS.files - 1) + "f"): True,
        member("a/" * LIMITS.files + "f"): False,
        member("n" * 256): False,
        member("n" * 120, form=tarfile.PAX_FORMAT): False,
        member("../a"): False,
        member("a") + member("a"): False,
        member("a") + member("a/b"): False,
        member("a") + bytes(1024) + member("b"): False,
        **{member("a", kind=bytes([kind])): False for kind in b"123467SK"},
    }
    for tar, accepted in archives.items():
        whole = tar + bytes(1024)
        blocks = [whole[at : at + 512].rstrip(b"\0") for at in range(0, len(whole), 512)]
        yield b"\0\0" + MARK.join(blocks), accepted
    yield b"\0\1" + MARK, False
