"""What the host does with a hostile guest's frames and files, and with a damaged snapshot."""

import io
import os
import socket
import tarfile
from types import SimpleNamespace

import pytest

from heldout.errors import ReasonError
from heldout.formats.plan import Limits
from heldout_node.microvm import folders, guest, sparse, supervisor
from heldout_node.microvm.link import PIECE, Broken, Link
from heldout_node.runner import outputs

DATA = 1


def frame(kind, data, length=None):
    return bytes([kind]) + (7).to_bytes(4) + (length or len(data)).to_bytes(4) + data


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_a_stream_crosses_whole_and_then_ends(ends):
    links, outer = [Link(end.fileno()) for end in ends], []
    for link in links:
        inner, far = socket.socketpair()
        far.setblocking(False)
        link.attach_socket(7, inner.detach())
        outer.append(far)
    sent = os.urandom(3 << 20)
    left, received = sent, b""
    with outer[0], outer[1]:
        for _ in range(100_000):
            for link in links:
                link.pump([], 0)
            try:
                if left and not (left := left[outer[0].send(left) :]):
                    outer[0].shutdown(socket.SHUT_WR)
            except BlockingIOError:
                pass
            try:
                if not (piece := outer[1].recv(1 << 14)):
                    break
                received += piece
            except BlockingIOError:
                pass
    assert (received == sent, piece) == (True, b"")
    for link in links * 3:
        link.pump([], 0)
    assert [link.channels for link in links] == [{}, {}]


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (frame(DATA, b"", length=1 << 31), "too long"),
        (frame(99, b""), "not asked for"),
        (frame(DATA, bytes(PIECE)), "not asked for"),  # again and again, with nobody reading
    ],
    ids=["long", "unknown", "flood"],
)
def test_a_guest_cannot_make_the_host_hold_its_bytes(ends, sent, words):
    link, (reader, writer) = Link(ends[0].fileno()), os.pipe2(os.O_NONBLOCK)
    link.attach(7, None, writer)

    def flood():
        for _ in range(100):
            ends[1].sendall(sent)
            link.pump([], 0)

    with open(reader, "rb"), open(writer, "wb"), pytest.raises(Broken, match=words):
        flood()


def tar(*entries):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, given in entries:
            entry = tarfile.TarInfo(name)
            if isinstance(given, bytes):
                entry.size = len(given)
            else:
                entry.type, entry.linkname = given
            archive.addfile(entry, io.BytesIO(given) if entry.size else None)
    return io.BytesIO(file.getvalue())


def collected(folder, stream):
    folders.unpack(stream, folder, 1000, 5)
    return outputs.collect(folder, Limits(out_bytes=1000, out_files=5))


def test_files_and_hard_links_come_out(tmp_path):
    entries = (".", (tarfile.DIRTYPE, "")), ("./a/b", b"1"), ("./c", (tarfile.LNKTYPE, "./a/b"))
    assert [entry.name for entry in collected(tmp_path, tar(*entries))] == ["a", "a/b", "c"]
    assert (tmp_path / "c").read_bytes() == b"1"


@pytest.mark.parametrize(
    ("entries", "code"),
    [
        ([("link", (tarfile.SYMTYPE, "/etc"))], "output-invalid"),
        ([("big", bytes(1 << 20))], "output-too-large"),
        ([(str(number), b"1") for number in range(50)], "output-too-large"),
        ([("a/" * 100 + "b", b"1")], "output-too-large"),
    ],
)
def test_what_a_container_may_not_leave_a_guest_may_not_either(tmp_path, entries, code):
    with pytest.raises(ReasonError, match=code):
        collected(tmp_path, tar(*entries))
    left = list(tmp_path.rglob("*"))
    assert len(left) <= 6
    assert sum(path.lstat().st_size for path in left if not path.is_dir()) <= 1001


@pytest.mark.parametrize(
    "entries",
    [
        [("../secret", b"changed")],
        [("copy", (tarfile.LNKTYPE, "../secret"))],
        [("link", (tarfile.SYMTYPE, "..")), ("link/secret", b"changed")],
        [("pipe", (tarfile.FIFOTYPE, "")), ("pipe", b"1")],
        [("a", b"1"), ("pipe", (tarfile.FIFOTYPE, "")), ("pipe", (tarfile.LNKTYPE, "a"))],
        [("x" * 100_000, b"1")],
    ],
)
def test_a_guests_files_stay_within_their_folder(tmp_path, entries):
    (tmp_path / "secret").write_text("kept")
    (tmp_path / "out").mkdir()
    with pytest.raises(Broken, match="cannot be unpacked"):
        collected(tmp_path / "out", tar(*entries))
    assert (tmp_path / "secret").read_text() == "kept"


def test_a_sparse_file_returns_and_a_damaged_one_is_refused(tmp_path):
    plain, packed, again = (tmp_path / name for name in ("plain", "packed", "again"))
    plain.write_bytes(bytes(1 << 20) + os.urandom(100_000) + bytes(1 << 20))
    sparse.pack(plain, packed)
    size, whole = packed.stat().st_size, plain.stat().st_size
    sparse.unpack(packed, 0, size, again, whole)
    assert (again.read_bytes() == plain.read_bytes(), size < 110_000) == (True, True)
    with pytest.raises(ValueError, match="out of place"):
        sparse.unpack(packed, 0, size, again, whole - 1)
    packed.write_bytes(packed.read_bytes()[:-3])
    with pytest.raises(ValueError, match="cut short"):
        sparse.unpack(packed, 0, size, again, whole)


def test_no_guest_is_emulated_where_the_site_allows_only_kvm(tmp_path):
    order = dict.fromkeys(("tools", "kernel", "folder", "image"), str(tmp_path))
    order |= dict.fromkeys(("offset", "size", "memory", "disk", "cpus"), 1)
    with pytest.raises(Broken, match="allows no emulation"):
        supervisor._start(order | {"kvm": False, "emulation": False, "snapshot": None})


def host_side(channels, proxy_port=1):
    """What `Guest._hear` uses of a guest that has been asked one thing, under the number 3."""
    link = SimpleNamespace(channels=channels, refuse=(refused := []).append, refused=refused)
    return SimpleNamespace(_link=link, _proxy_port=proxy_port, _statuses={3: None})


@pytest.mark.parametrize(
    ("number", "word", "proxy_port"),
    [(4, b"0", 1), (3, b"1000", 1), (3, b"done", 1), (5, b"called", 1), (6, b"called", None)],
)
def test_a_guest_may_say_only_what_it_was_asked(number, word, proxy_port):
    with pytest.raises(Broken, match="not asked for"):
        guest.Guest._hear(host_side({5: None}, proxy_port), number, [word])


def test_a_guest_cannot_open_channels_without_end():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        full = host_side(dict.fromkeys(range(guest._MOST_CHANNELS)), proxy.getsockname()[1])
        guest.Guest._hear(full, 9999, [b"called"])
    assert full._link.refused == [9999]
