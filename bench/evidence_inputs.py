"""Makes what bench/evidence.py measures: a home with many runs, and a ledger of any size."""

import hashlib
import os
import random
import secrets
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import measure

from heldout import statements
from heldout.crypto import merkle
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.attestation import Attestation
from heldout.formats.ledger import Event, dataset_tag
from heldout.formats.node import KeyRequest, Prolog, Receipt, Release, RunStatement
from heldout.formats.plan import Plan
from heldout.formats.record import Member, Record, Wipe
from heldout_app.home.home import Home
from heldout_control.ledger.log import Ledger

SIGNED: dict[str, Any] = {
    Member.PLAN: Plan,
    Member.PROLOG: Prolog,
    Member.REQUEST: KeyRequest,
    Member.RELEASE: Release,
    Member.RUN: RunStatement,
    Member.RECEIPT: Receipt,
    Member.RECORD: Record,
}
KINDS = ("admitted", "submitting", "submitted", "started", "requested", "released", "recorded")
TERMS, CIPHERTEXT = sha256(b"terms"), sha256(b"ciphertext")
_BATCH = 50_000


def home_with(folder: Path, runs: int) -> Home:
    env = os.environ | {"HELDOUT_HOME": str(folder / "home")}
    subprocess.run([measure.HELDOUT, "demo"], cwd=folder, env=env, capture_output=True, check=True)
    add_runs(folder / "home", runs - 1)
    return Home(folder / "home")


class Repeater:
    """Adds runs to a home that ran the demo. No job starts: run 1 is signed afresh each time."""

    def __init__(self, path: Path) -> None:
        self.home = home = Home(path)
        self._first = home.plane.runs.get(1)
        self._members = home.plane.runs.documents(self._first)
        self._said = {n: statements.unverified(k, self._members[n]) for n, k in SIGNED.items()}
        self._keys = {role: home.key(role) for role in ("evaluator", "broker", "operator")}
        self._keys["node"] = PrivateKey.from_pem((path / "simulator/node.key").read_bytes())

    def _sign(self, name: str, role: str, **fields: object) -> str:
        body = self._said[name].model_copy(update=fields)
        self._members[name] = statements.sign(self._keys[role], body)
        return sha256(self._members[name])

    def _begin(self) -> tuple[int, dict[str, str]]:
        """The next run's number, and the digests of its statements up to the key request."""
        number = self.home.plane.ledger.db.one("SELECT max(run) + 1 FROM runs")
        nonce, self._keys["job"] = secrets.token_hex(16), PrivateKey.generate()
        plan = self._sign(Member.PLAN, "evaluator", nonce=nonce, sequence=number)
        job_key = self._keys["job"].public.text
        prolog = self._sign(Member.PROLOG, "node", nonce=nonce, job_key=job_key)
        said = Attestation(version=2, prolog=prolog, clears_freed_memory=False)
        attestation = statements.sign(self._keys["node"], said).decode()
        request = self._sign(
            Member.REQUEST, "job", plan=plan, prolog=prolog, nonce=nonce, attestation=attestation
        )
        return number, {"plan": plan, "prolog": prolog, "request": request}

    def _end(self, named: dict[str, str], release: str) -> str:
        run = self._sign(Member.RUN, "job", release=release, **named)
        return self._sign(Member.RECEIPT, "node", prolog=named["prolog"], run=run)

    def through_the_plane(self) -> float:
        """One run through gate, broker and recorder. Returns the seconds spent in them."""
        plane, members, events = self.home.plane, self._members, self._first.events
        number, named = self._begin()
        config = {Member.SCHEDULER_CONFIG: members[Member.SCHEDULER_CONFIG]}
        started = time.perf_counter()
        plane.claim(plane.admit(members[Member.PLAN]), "token")
        plane.note(number, "submitted", job=events["submitted"].job)
        plane.note(number, "started", config, job=events["started"].job)
        answer = plane.request_key(number, members)
        spent = time.perf_counter() - started
        assert answer and answer.wrapped_key
        self._end(named, sha256(answer.statement.encode()))
        started = time.perf_counter()
        results = self._said[Member.RUN].results
        summary = plane.close(number, members, events["recorded"].job, None, results)
        assert summary.outcome == "succeeded", summary
        return spent + time.perf_counter() - started

    def into_the_ledger(self) -> None:
        """The same events and documents, written straight in, which is several times faster."""
        ledger, terms, record = self.home.plane.ledger, self._first.terms, self._said[Member.RECORD]
        number, named = self._begin()
        asked = {"plan": named["plan"], "request": named["request"]}
        receipt = self._end(named, self._sign(Member.RELEASE, "broker", number=number, **asked))
        summary = record.summary.model_copy(update={"wipe": Wipe(receipt=receipt, clean=True)})
        digests = {n: sha256(data) for n, data in self._members.items() if n != Member.RECORD}
        members = record.members | digests
        self._sign(Member.RECORD, "operator", run=number, summary=summary, members=members)
        insert = """INSERT INTO runs (run, plan, name, terms, owner, site, site_kind, outcome)
            SELECT ?, ?, name, terms, owner, site, site_kind, outcome FROM runs WHERE run = 1"""
        ledger.db.rows(insert, number, named["plan"])
        for kind, event in self._first.events.items():
            documents = {name: self._members[name] for name in event.documents}
            ledger.append(kind, terms, number, documents, job=event.job)


def add_runs(path: Path, count: int) -> None:
    repeater = Repeater(path)
    with repeater.home.plane.ledger.db.transaction():
        for _ in range(count):
            repeater.into_the_ledger()


def grow(path: Path, size: int) -> None:
    """Writes the rows that `append` would, in bulk: seven events a run, each with a document."""
    first = Ledger(path, "bench", PrivateKey.generate()).size()
    shared: dict[str, Any] = {"time": 0, "terms": TERMS, "ciphertext": CIPHERTEXT}
    marked = Event(kind="lapsed", run=987654321, documents={"d": "f" * 64}, **shared).encode()
    template = marked.replace(b"f" * 64, b"%b").replace(b"lapsed", b"%b")
    template, tag = template.replace(b"987654321", b"%d"), dataset_tag(CIPHERTEXT)
    with closing(sqlite3.connect(path)) as db, db:
        for setting in ("journal_mode = OFF", "synchronous = OFF", "cache_size = -1500000"):
            db.execute(f"PRAGMA {setting}")
        last = "SELECT hash FROM tree WHERE level = ? ORDER BY position DESC LIMIT 1"
        latest = {n: db.execute(last, (n,)).fetchone()[0] for n in range(first.bit_length())}
        for start in range(first, size, _BATCH):
            events, documents, nodes = [], [], []
            for index in range(start, min(start + _BATCH, size)):
                run, step = divmod(index, len(KINDS))
                digest = sha256(salt := random.randbytes(16))
                event = template % (digest.encode(), KINDS[step].encode(), run + 1)
                events.append((index, salt.hex(), event, KINDS[step], TERMS, run + 1))
                documents.append((digest, salt))
                leaf = merkle.leaf_hash(tag + hashlib.sha256(salt + event).digest())
                for node in merkle.appended(index, leaf, lambda level, _: latest[level]):
                    nodes.append(node)
                    latest[node[0]] = node[2]
            db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", events)
            db.executemany("INSERT INTO documents VALUES (?, ?)", sorted(documents))
            db.executemany("INSERT INTO tree VALUES (?, ?, ?)", nodes)
