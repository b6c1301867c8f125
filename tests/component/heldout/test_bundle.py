"""A real bundle, damaged in every simple way, through the auditor's command."""

import io
import json
import random
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest

from forge import real_run, zipped
from heldout import bundle
from heldout.encoding import sha256
from heldout.errors import EvidenceError
from heldout.formats.record import Member
from heldout_cli.main import cli

MEMBERS = [
    name for name in Member.ALL if name not in (Member.DENIAL, *Member.OF_OFFER, *Member.OF_STAMPS)
]
CONTRACT = {"verified", "outcome", "level", "site", "key_holder", "metrics", "checks"}


@pytest.fixture
def real(tmp_path_factory):
    return real_run(tmp_path_factory)


@pytest.fixture
def verify(real, tmp_path, capsys):
    """The command, in this process."""

    def run(data):
        (tmp_path / "bundle.zip").write_bytes(data)
        arguments = ["verify", f"{tmp_path}/bundle.zip", f"--trust={real.desk.trust}", "--json"]
        return cli.main(arguments, standalone_mode=False), json.loads(capsys.readouterr().out)

    return run


def faults(status, verdict):
    """The failed checks of a verdict that must be a rejection in the contract's shape."""
    assert status == 4
    assert verdict.keys() >= CONTRACT | {"not_established"}
    assert verdict["verified"] is False
    assert (verdict["outcome"], verdict["level"], verdict["metrics"]) == (None, None, {})
    for check in verdict["checks"]:
        assert check.keys() == {"id", "status", "detail"}
        assert check["status"] in ("passed", "failed", "not-checked")
    failed = {c["id"]: c["detail"] for c in verdict["checks"] if c["status"] == "failed"}
    assert failed
    return failed


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "first byte": lambda data: [flipped(data, 0)],
    "middle byte": lambda data: [flipped(data, len(data) // 2)],
    "last byte": lambda data: [flipped(data, len(data) - 1)],
    "newline": lambda data: [data + b"\n"],
    "missing": lambda data: [],
    "empty": lambda data: [b""],
    "repeated": lambda data: [data, data],
}


def damaged(real, name, how):
    others = [pair for pair in real.members.items() if pair[0] != name]
    return zipped(others + [(name, data) for data in DAMAGE[how](real.members[name])])


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("name", MEMBERS)
def test_a_damaged_member_exits_4(real, verify, name, how):
    assert faults(*verify(damaged(real, name, how)))


@pytest.mark.parametrize("name", [Member.CHECKPOINT, Member.PROOF])
def test_the_members_that_the_record_cannot_name_have_no_loose_bytes(real, verify, name):
    data = real.members[name]
    for at in range(0, len(data), 1 + len(data) // 200):
        assert faults(*verify(zipped((real.members | {name: flipped(data, at)}).items())))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("notes.txt", "does not belong"),
        ("../record.json", "does not belong"),
        ("Record.json", "does not belong"),
        ("folder/", "does not belong"),
        ("__MACOSX/._record.json", "a file manager added"),
        (Member.DENIAL, "is not in the record"),
    ],
)
def test_an_added_member_exits_4(real, verify, name, words):
    assert words in str(faults(*verify(zipped([*real.members.items(), (name, b"x")]))))


@pytest.mark.parametrize("data", [b"", b"not a zip", b"PK\x05\x06", zipped([])])
def test_what_is_no_bundle_exits_4(verify, data):
    assert faults(*verify(data))


def test_a_wrapping_folder_is_named(real, verify):
    wrapped = zipped((f"run/{name}", data) for name, data in real.members.items())
    assert "wrapping folder" in faults(*verify(wrapped))["bundle"]


def test_damage_to_the_zip_itself_is_refused_or_changes_no_member(real):
    whole = zipped(real.members.items(), zipfile.ZIP_DEFLATED)
    sound, chance, refused = bundle.read_from(io.BytesIO(whole)), random.Random(0), 0
    for at in [*range(100), *range(whole.index(b"PK\x01\x02"), len(whole))]:
        data = whole[:at] + chance.randbytes(1) + whole[at + 1 :]
        try:
            # A longer comment can swallow later members, which the record then misses.
            assert bundle.read_from(io.BytesIO(data)).digests.items() <= sound.digests.items()
        except EvidenceError:
            refused += 1
    assert refused > 100


def one(name=Member.RUN, data=b"abcd", compression=zipfile.ZIP_STORED, **header):
    """A zip of one member, with fields of its directory entry overwritten."""
    offsets = {"flags": (8, "<H"), "packed": (20, "<I"), "size": (24, "<I")}
    whole = bytearray(zipped([(name, data)], compression))
    for field, value in header.items():
        offset, form = offsets[field]
        struct.pack_into(form, whole, whole.rindex(b"PK\x01\x02") + offset, value)
    return bytes(whole)


BOMB = (Member.RESULTS, bytes(2 << 20), zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("is empty", lambda: one(data=b"")),
        ("is larger than", lambda: one(data=bytes(bundle.MAX_MEMBER_BYTES + 1))),
        ("inflates too far", lambda: one(*BOMB)),
        ("misstates its size", lambda: one(*BOMB, packed=2 << 20)),
        ("misstates its size", lambda: one(size=3)),
        ("shorter than it declares", lambda: one(compression=zipfile.ZIP_DEFLATED, size=5)),
        ("is encrypted", lambda: one(flags=1)),
        ("neither stored nor deflated", lambda: one(compression=zipfile.ZIP_BZIP2)),
        ("does not belong", lambda: one("run.json?x").replace(b"?x", b"\0x")),
        ("directory is larger", lambda: zipped((f"{n:60000}", b"x") for n in range(20))),
        ("more than 64", lambda: zipped((str(n), b"x") for n in range(65))),
    ],
)
def test_the_limits_of_the_zip(verify, words, make):
    assert words in faults(*verify(make()))["bundle"]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_large_results_are_within_the_limits(compression):
    data = random.Random(0).randbytes(3 << 20)
    read = bundle.read_from(io.BytesIO(one(Member.RESULTS, data, compression)))
    assert read.digests == {Member.RESULTS: sha256(data)}


def repeated(key):
    return lambda data: data.replace(key, key + b"0," + key, 1)


@pytest.mark.parametrize(
    ("words", "name", "change"),
    [
        ("a key is repeated", Member.RECORD, repeated(b'"payload":')),
        ("a key is repeated", Member.PROOF, repeated(b'"version":')),
        ("must be of version 1", Member.PROOF, lambda data: data[:-2] + b"2}"),
        ("reads versions 1 and 2, not 3", Member.PROOF, lambda data: data[:-2] + b"3}"),
        ("deeper than 16", Member.RECORD, lambda _: b"[" * 17 + b"]" * 17),
        ("not valid JSON", Member.PROOF, lambda _: b"[" * bundle.MAX_MEMBER_BYTES),
    ],
)
def test_the_limits_of_json(real, verify, words, name, change):
    members = real.members | {name: change(real.members[name])}
    assert words in str(faults(*verify(zipped(members.items()))))


def test_a_bundle_is_never_unpacked_to_disk(real, tmp_path):
    (tmp_path / "bad.zip").write_bytes(damaged(real, Member.RUN, "middle byte"))
    program = """import os, sys
def refuse_writing(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        os._exit(99)
sys.addaudithook(refuse_writing)
from heldout_cli.main import main
main()"""
    arguments = ["verify", real.bundle, tmp_path / "bad.zip", "--trust", real.desk.trust]
    assert subprocess.run([sys.executable, "-B", "-c", program, *arguments]).returncode == 4


def test_the_installed_command_exits_4(real, tmp_path):
    for data in (
        damaged(real, Member.RESULTS, "middle byte"),
        damaged(real, Member.RECEIPT, "missing"),
        zipped([*real.members.items(), ("notes.txt", b"x")]),
        b"not a zip",
    ):
        (tmp_path / "bad.zip").write_bytes(data)
        assert faults(*real.desk.verify(tmp_path / "bad.zip"))


def test_a_strangers_trust_file_exits_4(real, simulated):
    assert "not trusted" in faults(*simulated.verify(real.bundle))["record"]


def test_a_missing_file_exits_2(real):
    for path, trust in (("absent", real.desk.trust), (real.bundle, "absent")):
        done = real.desk.heldout("verify", path, "--trust", trust, "--json")
        assert done.returncode == 2
        assert "absent" in done.stderr


def test_unzipped_and_zipped_again_it_verifies(real, tmp_path):
    shutil.unpack_archive(real.bundle, tmp_path / "members")
    members = sorted((tmp_path / "members").iterdir(), reverse=True)
    zipfile.main(["--create", str(tmp_path / "again.zip"), *map(str, members)])
    status, verdict = real.desk.verify(tmp_path / "again.zip")
    assert (status, verdict["verified"], verdict["outcome"]) == (0, True, "succeeded")
