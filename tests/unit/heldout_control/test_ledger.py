"""The ledger: its proofs, its one event of each kind, and the files that it will not open."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from heldout.crypto.keys import PrivateKey
from heldout.encoding import canonical, read_json, sha256
from heldout.errors import EvidenceError, InputError
from heldout.formats.trust import Trust, TrustedKey
from heldout.verdict import ledger_proof
from heldout.verdict.ledger_proof import trusted_checkpoint
from heldout_control.ledger.log import Ledger

ORIGIN, KEY, TERMS = "heldout/test", PrivateKey.generate(), "a" * 64
TRUST = Trust(version=1, keys=[TrustedKey(role="ledger", name=ORIGIN, key=KEY.public.text)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.sqlite"


@pytest.fixture
def ledger(path):
    ledger = Ledger(path, ORIGIN, KEY)
    for terms in (TERMS, "b" * 64):
        ledger.db.rows("INSERT INTO datasets VALUES (?, ?, '', 0, 'open')", terms, terms[::-1])
    return ledger


def proven(ledger, run, kinds=("admitted",)):
    entries = ledger_proof.proven(*ledger.prove(run, kinds), TRUST).entries
    return [(entry.event.run, entry.event.kind) for entry in entries]


def test_every_event_is_proven_at_every_size(ledger):
    for size in range(1, 18):
        ledger.append("admitted", TERMS, size)
        assert trusted_checkpoint(ledger.prove(size, ())[0], TRUST).size == size
        for run in range(1, size + 1):
            assert proven(ledger, run) == [(run, "admitted")]


def test_a_proof_shows_only_the_events_asked_for(ledger):
    for kind in ("admitted", "submitting", "recorded"):
        ledger.append(kind, TERMS, 1)
        ledger.append(kind, "b" * 64, 2)
    assert proven(ledger, 1, ("admitted", "recorded")) == [(1, "admitted"), (1, "recorded")]


@pytest.mark.parametrize("change", [{"index": 1}, {"salt": "0" * 32}, {"path": ["0" * 64]}])
def test_a_changed_proof_fails(ledger, change):
    for run in (1, 2):
        ledger.append("admitted", TERMS, run)
    checkpoint, proof = ledger.prove(1, ("admitted",))
    content = read_json(proof)
    content["entries"][0] |= change
    with pytest.raises(EvidenceError, match="not under the checkpoint"):
        ledger_proof.proven(checkpoint, canonical(content), TRUST)


def test_an_event_rewritten_in_the_database_cannot_be_proven(ledger):
    ledger.append("admitted", TERMS, 1)
    rewritten = ledger.entries(1)[0].event.model_copy(update={"time": 0})
    ledger.db.rows("UPDATE events SET event = ?", rewritten.encode())
    with pytest.raises(EvidenceError, match="not under the checkpoint"):
        proven(ledger, 1)


def test_the_first_event_of_a_kind_stands_and_outlives_the_process(ledger, path):
    assert ledger.append("requested", TERMS, 1, {"request.json": b"first"})
    assert not ledger.append("requested", TERMS, 1, {"request.json": b"second"})
    reopened = Ledger(path, ORIGIN, KEY)
    [entry] = reopened.entries(1)
    assert reopened.document(entry.event.documents["request.json"]) == b"first"
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_transaction_that_fails_leaves_nothing(ledger):
    with pytest.raises(KeyboardInterrupt), ledger.db.transaction():
        ledger.append("released", TERMS, 1, {"release.json": b"lost"})
        raise KeyboardInterrupt
    assert (ledger.size(), ledger.entries(1)) == (0, [])
    assert not ledger.db.one("SELECT 1 FROM documents WHERE digest = ?", sha256(b"lost"))
    ledger.append("admitted", TERMS, 1)
    assert proven(ledger, 1) == [(1, "admitted")]


def test_writers_that_race_log_each_event_once(ledger, path):
    def write(_):
        own = Ledger(path, ORIGIN, KEY)
        return sum(own.append("admitted", TERMS, run) for run in range(1, 11))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write, range(4))) == ledger.size() == 10
    assert all(proven(ledger, run) == [(run, "admitted")] for run in range(1, 11))


def test_a_ledger_from_a_later_release_is_left_alone(ledger, path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(InputError, match=r"version 2.*Upgrade heldout"):
        Ledger(path, ORIGIN, KEY)
    assert path.read_bytes() == before


def test_a_file_that_is_no_database_is_named_and_left_alone(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=r"ledger\.sqlite.*backup"):
        Ledger(path, ORIGIN, KEY)
    assert path.read_bytes() == b"not a database" * 100
