"""Fuzz target for the bundle reader and the verifier behind it.

An input's first byte says what the rest is: a zip, an edit to a sound bundle's zip, an edit to one
of its members, or a new value for a field of a statement. The last is signed and logged afresh,
as by a party who holds every key, so it reaches the code behind the signatures.
"""

import functools
import io
import json
import tempfile
import zipfile
from pathlib import Path

from forge import STATEMENTS, Forged, real_run, zipped
from heldout import bundle
from heldout.crypto import dsse
from heldout.encoding import canonical, read_json, sha256
from heldout.errors import EvidenceError
from heldout.formats.record import Member
from heldout.verdict import result

MAX_INPUT = 1024
ZIP, ZIP_EDIT, MEMBER_EDIT, FIELD = range(4)
WORDS = [
    *(b"PK\1\2", b"PK\3\4", b"PK\5\6", b"PK\6\6", b"PK\6\7", b"\xff" * 4, b"\1\0\x08\0", b"up"),
    *(b"null", b"true", b"false", b"[]", b"{}", b'""', b"1e15", b"-1", b'"centre"', b"\\ud800"),
    *(b"\n\n", "— ".encode(), *(name.encode() for name in Member.ALL)),
]
SIGNED = [name for name in STATEMENTS if name != "denial"]


class Folders:
    """Stands in for pytest's factory when no test has made the real run."""

    def mktemp(self, name):
        self.kept = tempfile.TemporaryDirectory(prefix=name)
        return Path(self.kept.name)


FOLDERS = Folders()


class Sound:
    def __init__(self):
        self.real = real_run(FOLDERS)
        forged = Forged(self.real)
        self.members, self.trust, self.verdict = forged.members, forged.trust, forged.verdict()
        self.zip = zipped(self.members.items(), zipfile.ZIP_DEFLATED)
        self.fields = [(name, path) for name in SIGNED for path in paths(self.says(name))]

    def says(self, name):
        return read_json(dsse.split(self.members[STATEMENTS[name][0]])[0])["predicate"]


sound = functools.cache(Sound)


def paths(value, above=()):
    """Of every field, and of the first two items of every list."""
    inside = value.items() if isinstance(value, dict) else ()
    for step, item in enumerate(value[:2]) if isinstance(value, list) else inside:
        yield (*above, step)
        yield from paths(item, (*above, step))


def check(data):
    """Whether the bundle verifies. Any exception is a finding."""
    if len(data) < 5:
        return False
    kind, at, new = data[0] % 4, int.from_bytes(data[2:4]), data[5:]
    if kind == FIELD:
        return check_signed(*sound().fields[at % len(sound().fields)], new)

    def edited(old):
        start = len(old) - at % (len(old) + 1)  # from the end, where a zip has its directory
        return old[:start] + new + old[start + data[4] :]

    if kind == MEMBER_EDIT:
        name = sorted(sound().members)[data[1] % len(sound().members)]
        members = sound().members | {name: edited(sound().members[name])}
        return check_zip(zipped(members.items()))
    return check_zip(data[1:] if kind == ZIP else edited(sound().zip))


def check_zip(data):
    try:
        read = bundle.read_from(io.BytesIO(data))
    except EvidenceError:
        return False
    assert read.digests.keys() <= set(Member.ALL)
    for name, content in read.content.items():
        assert 0 < len(content) <= bundle.MAX_MEMBER_BYTES
        assert sha256(content) == read.digests[name]
    verdict = result.verify(read.content, read.digests, sound().trust)
    if accepts(verdict):
        assert verdict == sound().verdict
        for name, content in sound().members.items():
            if name == Member.CHECKPOINT:  # which may gain other people's signatures
                assert set(content.split(b"\n")) <= set(read.content[name].split(b"\n"))
            else:
                assert sha256(content) == read.digests[name], f"{name} changed, and verifies"
    return verdict.verified


def check_signed(name, path, text):
    try:
        value = read_json(text)
        canonical(value)
    except (EvidenceError, ValueError):
        return False

    def change(holder):
        for step in path[:-1]:
            holder = holder[step]
        holder[path[-1]] = value

    verdict = Forged(sound().real, **{f"{name}_as_signed": change}).verdict()
    if accepts(verdict):
        assert verdict.level in ("simulated", None), "a simulator passes for more"
        if name != "run":
            assert verdict.metrics in (sound().verdict.metrics, {}), "a score is not the job's"
    return verdict.verified


def accepts(verdict):
    json.dumps(verdict.to_json(), allow_nan=False, ensure_ascii=False).encode()
    assert verdict.verified == all(check.status != "failed" for check in verdict.checks)
    assert all(check.detail.isprintable() for check in verdict.checks)
    assert verdict.outcome == "succeeded" or not verdict.metrics
    return verdict.verified


def field(name, path, text):
    at = sound().fields.index((name, path))
    return bytes([FIELD, 0]) + at.to_bytes(2) + b"\0" + text


def seeds():
    """Each input, and whether it is to be accepted."""
    small = [(Member.RECORD, b'{"payload": ""}'), (Member.RESULTS, bytes(100))]
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        yield bytes([ZIP]) + zipped(small, compression), False
    yield bytes([ZIP_EDIT, 0, 0, 0, 0]), True
    yield bytes([ZIP_EDIT, 0, 0, 22, 1]) + b"Q", False
    for number in range(len(sound().members)):
        yield bytes([MEMBER_EDIT, number, 0, 0, 0]), True
        yield bytes([MEMBER_EDIT, number, 0, 9, 1]) + b"\xfe", False
    proof = sound().members[Member.PROOF]
    at = len(proof) - proof.index(b'"time":') - len(b'"time":')
    number = sorted(sound().members).index(Member.PROOF)
    yield bytes([MEMBER_EDIT, number]) + at.to_bytes(2) + b"\1" + b"9", False
    metric = ("metrics", next(iter(sound().verdict.metrics)))
    yield field("plan", ("name",), b'"another"'), True
    yield field("plan", ("containers", 0, "inputs"), b"[]"), False
    yield field("prolog", ("level",), b'"centre"'), True
    yield field("receipt", ("unmounted",), b"false"), True
    yield field("request", ("observed", "probes"), b"[]"), False
    yield field("run", metric, b"-1e300"), False
    yield field("record", ("summary", *metric), b"0.1234"), False
