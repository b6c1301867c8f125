"""Only regular files within the plan's limits enter /data or leave /out, and no name leaks."""

import base64
import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import zipfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest

from forge import frozen_run
from heldout import archive, sealing, statements
from heldout.crypto import age
from heldout.errors import ReasonError
from heldout.formats.plan import Extent, Limits, Plan
from heldout_node.runner import outputs, results
from heldout_node.runner.memory import Memory
from heldout_node.settings import Accounts
from heldout_node.spool_pipe import SpoolPipe
from office import changed
from rig import ANY_HOST, CLIENT

NAME = "patient-7c1f09e2b6a4"
LIMITS = Limits(out_bytes=4 << 20, out_files=100)
KIB = 1 << 10

# Whole runs. The harness takes the name from the data, so that no image holds it.

HARNESS = CLIENT + "name = open('/data/items.txt').read()\nos.chdir('/out')\nscore(1)\n"


def run_harness(desk, program):
    program = HARNESS + "print('harness spoke', flush=True)\n" + program
    return desk.run(desk.plan(harness_program=program, sealed=desk.seal(text=NAME)))


def assert_name_is_sealed(desk, ran):
    with zipfile.ZipFile(ran.bundle) as bundle:
        places = {member: bundle.read(member) for member in bundle.namelist()}
    places |= {path: path.read_bytes() for path in desk.home.rglob("*") if path.is_file()}
    places["terminal"] = (ran.stderr + json.dumps(ran.result)).encode()
    # Statements are in base64, where a text has three forms.
    name = NAME.encode()
    forms = [name, *(base64.b64encode(name[skip : skip + 15]) for skip in range(3))]
    assert not [place for place, data in places.items() if any(form in data for form in forms)]


def assert_fails_sealed(desk, ran, reason):
    assert ran.ending == (3, "failed", reason)
    assert ran.result["metrics"] == {}
    assert_name_is_sealed(desk, ran)
    opened = desk.open(ran.bundle)
    assert NAME in (opened / "logs/runner.log").read_text()
    assert not list((opened / "out").iterdir())
    return opened


def test_a_link_in_out_fails_the_run(anywhere):
    ran = run_harness(anywhere, "os.symlink('../../ciphertext', name)")
    opened = assert_fails_sealed(anywhere, ran, "output-invalid")
    assert "harness spoke" in (opened / "logs/harness.log").read_text()


def test_a_sparse_file_over_the_limit_fails_the_run(simulated):
    ran = run_harness(simulated, f"open(name, 'w').truncate({Limits().out_bytes})")
    assert_fails_sealed(simulated, ran, "output-too-large")


def test_locked_files_odd_names_and_a_child_that_writes_on_do_not_stop_collection(simulated):
    program = """
os.mkdir(name)
pathlib.Path(name, "\\udcff\\n").write_text("kept")
for path in (name + "/\\udcff\\n", name, "metrics.json"):
    os.chmod(path, 0)
growing = open("growing", "wb", buffering=0)
if not os.fork():
    os.setsid()
    while True:
        growing.write(b"x")
while not growing.tell():
    pass
os.chmod("/out", 0)
"""
    ran = run_harness(simulated, program)
    assert ran.ending == (0, "succeeded", None)
    assert_name_is_sealed(simulated, ran)
    out = simulated.open(ran.bundle) / "out"
    assert (out / NAME / "\udcff\n").read_text() == "kept"
    assert set((out / "growing").read_text()) == {"x"}


# `heldout seal` packs no link, so this one seals the bytes of its input in place of a folder.
SEAL_BY_HAND = """
import sys
from heldout import archive
from heldout_cli.main import main
tar = sys.stdin.buffer.read()
archive.packed_size = lambda entries: len(tar)
archive.pack = lambda entries, write: write(tar)
main()
"""


def test_a_sealed_link_fails_the_run_before_the_harness_starts(simulated):
    folder, sealed = simulated.folder / "by-hand", simulated.folder / "by-hand.sealed"
    folder.mkdir()
    for name in "ab":
        (folder / name).write_text("counted in the terms")
    subprocess.run(
        [sys.executable, "-c", SEAL_BY_HAND, "seal", folder, "-o", sealed, *ANY_HOST],
        input=tar_of(member(NAME, tarfile.SYMTYPE, "../out"), member(f"{NAME}/planted")),
        env=os.environ | {"HELDOUT_HOME": str(simulated.home)},
        check=True,
    )
    ran = simulated.run(simulated.plan(harness_program="print('started')", sealed=sealed))
    opened = assert_fails_sealed(simulated, ran, "data-unreadable")
    assert "started" not in (opened / "logs/harness.log").read_text()


# Opening


def member(name, kind=tarfile.REGTYPE, link="", size=0):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.size = kind, link, size
    return info.tobuf(tarfile.GNU_FORMAT)


def tar_of(*members):
    return b"".join(members) + bytes(1024)


def open_data(folder, tar):
    """Open `tar` as the runner does, under terms that state three files."""
    (folder / "harness/data").mkdir(parents=True)
    key = age.generate_identity()
    size = (folder / "data.sealed").write_bytes(age.encrypt(age.recipient_of(key), tar))
    memory = Memory(folder, Accounts(os.getuid(), os.getgid(), None, None))
    plan = statements.unverified(Plan, frozen_run().members["plan.json"])
    memory.open_data(key, changed(plan, data=Extent(size=size, files=3)))


def test_a_set_within_its_terms_opens(tmp_path):
    open_data(tmp_path, tar_of(*map(member, "abc")))
    assert sorted(os.listdir(tmp_path / "harness/data")) == ["a", "b", "c"]


BAD_SETS = {
    "symlink": (lambda _: [member("a", tarfile.SYMTYPE, ".."), member("a/b")], "not a regular"),
    "hard link": (lambda _: [member("a"), member("b", tarfile.LNKTYPE, "a")], "not a regular"),
    "character device": (lambda _: [member("a", tarfile.CHRTYPE)], "not a regular"),
    "block device": (lambda _: [member("a", tarfile.BLKTYPE)], "not a regular"),
    "FIFO": (lambda _: [member("a", tarfile.FIFOTYPE)], "not a regular"),
    "climbing": (lambda _: [member("../a")], "not a plain relative"),
    "climbing later": (lambda _: [member("a/../../b")], "not a plain relative"),
    "absolute": (lambda folder: [member(f"{folder}/a")], "not a plain relative"),
    "more files": (lambda _: map(member, "abcd"), "limit of 3 files"),
    "more folders": (lambda _: [member("a/b/c/d")], "limit of 3 files"),
    "more bytes": (lambda _: [member("a", size=1 << 40)], r"limit of \d+ bytes"),
}


@pytest.mark.parametrize(("members", "cause"), BAD_SETS.values(), ids=BAD_SETS)
def test_a_bad_set_is_unreadable_and_stays_in_data(tmp_path, members, cause):
    with pytest.raises(ReasonError, match=cause) as caught:
        open_data(tmp_path, tar_of(*members(tmp_path)))
    assert caught.value.code == "data-unreadable"
    data = tmp_path / "harness/data"
    written = set(tmp_path.rglob("*")) - {data, data.parent}
    assert len(written) <= 3
    assert all(p.parent == data and p.is_file() and not p.is_symlink() for p in written)


# Collecting


def bind_socket():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(NAME)


def sparse(size, name=NAME):
    with open(name, "wb") as file:
        file.truncate(size)


def link_metrics():
    Path(NAME).write_text('{"accuracy": 1}')
    os.symlink(NAME, "metrics.json")


def nested_link():
    os.makedirs("a/b")
    os.symlink("../..", f"a/b/{NAME}")


BAD_OUTS = {
    "link to a file": (lambda: os.symlink(__file__, NAME), "output-invalid"),
    "broken link": (lambda: os.symlink("nowhere", NAME), "output-invalid"),
    "nested link to a folder": (nested_link, "output-invalid"),
    "metrics.json as a link": (link_metrics, "output-invalid"),
    "metrics.json as a FIFO": (lambda: os.mkfifo("metrics.json"), "output-invalid"),
    "FIFO whose name is not UTF-8": (lambda: os.mkfifo(b"\xff\x1b"), "output-invalid"),
    "socket": (bind_socket, "output-invalid"),
    "files": (lambda: [sparse(0, str(n)) for n in range(101)], "output-too-large"),
    "folders": (lambda: [os.mkdir(str(n)) for n in range(101)], "output-too-large"),
    "bytes": (lambda: [sparse(4 << 20), sparse(1, "more")], "output-too-large"),
    "huge sparse file": (lambda: sparse(1 << 40), "output-too-large"),
    "deep": (lambda: os.makedirs("d/" * (archive.MAX_SCANNED_DEPTH + 1)), "output-too-large"),
    "long": (lambda: os.makedirs(("d" * 250 + "/") * 5), "output-too-large"),
}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "harness-out").mkdir()
    with chdir(tmp_path / "harness-out"):
        yield Path.cwd()


@pytest.mark.parametrize(("fill", "reason"), BAD_OUTS.values(), ids=BAD_OUTS)
def test_a_bad_out_has_a_fixed_reason(out, fill, reason):
    fill()
    with pytest.raises(ReasonError) as caught:
        outputs.collect(out, LIMITS)
    assert caught.value.code == reason


def send(out, logs):
    """All that crosses to the spool, the sealed results in it, and their key."""
    key, crossed = age.generate_identity(), io.BytesIO()
    plan = SimpleNamespace(limits=LIMITS, services=[], recipient=age.recipient_of(key))
    pipe = SpoolPipe(io.BytesIO(b'{"stored": "yes"}\n'), crossed)
    found, notes = outputs.collect(out, LIMITS), results.logs(plan, logs)
    digest = results.send(pipe, plan, found, notes, [])
    announcement, _, sealed = crossed.getvalue().partition(b"\n")
    assert json.loads(announcement)["size"] == len(sealed)
    assert hashlib.sha256(sealed).hexdigest() == digest
    return SimpleNamespace(crossed=crossed.getvalue(), sealed=sealed, key=key, digest=digest)


def test_an_out_at_every_limit_comes_back(out, tmp_path):
    deepest = "/".join(["d" * 15] * (archive.MAX_SCANNED_DEPTH - 1) + ["\udcff" * 16])
    assert len(os.fsencode(deepest)) == archive.MAX_SCANNED_NAME
    os.makedirs(os.path.dirname(deepest))
    sparse(LIMITS.out_bytes, deepest)
    for number in range(LIMITS.out_files - archive.MAX_SCANNED_DEPTH):
        sparse(0, f"{NAME}-{number}")
    sent, opened = send(out, {"model": NAME.encode()}), tmp_path / "opened"
    assert NAME.encode() not in sent.crossed
    sealing.open_results(sent.key, io.BytesIO(sent.sealed), sent.digest, opened)
    assert len(list((opened / "out").rglob("*"))) == LIMITS.out_files
    assert (opened / "out" / deepest).read_bytes() == bytes(LIMITS.out_bytes)
    assert (opened / "logs/model.log").read_text() == NAME


# With 100 KiB in /out, full logs would cross a power of two that empty ones stay under.
@pytest.mark.parametrize(("size", "padded"), [(0, 256), (100, 512), (400, 1024), (3000, 4096)])
def test_the_sealed_size_is_a_power_of_two_whatever_the_logs_hold(out, size, padded):
    sparse(size * KIB)
    for length in (0, 1, LIMITS.log_bytes, 1 << 20):
        logs = dict.fromkeys(["model", "harness", "relay", "runner"], b"x" * length)
        sent = send(out, logs)
        assert len(age.decrypt(sent.key, sent.sealed)) == padded * KIB
        assert len(sent.sealed) == age.encrypted_size(padded * KIB)
