"""A ledger with a past, and an operator who rewrites it and signs the result."""

import base64
import json
import pickle
import shutil
from dataclasses import dataclass
from unittest.mock import patch

from heldout import statements
from heldout.audit import auditor
from heldout.audit.auditor import Asked, examine
from heldout.audit.backlog import Backlog
from heldout.crypto import merkle, signed_note
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.ledger import RESUMPTION, Entry, Event
from heldout.formats.record import Member
from office import Asker, Office, changed, denial


def released(office, plan):
    asker = Asker(office, plan)
    assert asker.ask().wrapped_key
    return asker


def close(asker):
    asker.plane.close(asker.number, {}, asker.job)


def honest(desk):
    """Dataset `main` has runs 1 to 3 and 5 to 9. Dataset `private` has run 4, and is revoked."""
    office = Office(desk, sealed=desk.seal("--max-runs", "4"))
    home, plane, plan = office.home, office.plane, office.plan
    office.stage()
    home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    office.admit(changed(plan, sequence=70), PrivateKey.generate())
    close(released(office, plan))
    office.private = changed(office.dataset(name="private-data"), name="private-plan")
    close(released(office, office.private))
    home.view.revoke(office.private.ciphertext)
    cancelled = office.fresh()
    home.view.cancel(office.admit(cancelled))
    plane.close(5, {}, None)
    office.admit(changed(cancelled, name="again"))
    denied = Asker(office, plan, job={"exclusive": False})
    assert denial(denied.ask())
    close(denied)
    close(released(office, plan))
    office.admit(office.fresh())
    return office


def copied(office, folder):
    shutil.copytree(office.home.path, folder, symlinks=True)
    return office.moved(folder)


@dataclass
class Row:
    event: Event
    documents: dict
    salt: str = "0" * 32
    hidden: bool = False


class Books:
    """Writes exports as docs/reference/formats.md describes them, with no code of the exporter."""

    def __init__(self, office):
        self.office, self.home, ledger = office, office.home, office.plane.ledger
        self.rows, self.listed = [], [d.terms for d in office.plane.datasets.all()]
        for salt, data in ledger.db.rows("SELECT salt, event FROM events ORDER BY position"):
            event = Event.parse(json.loads(data))
            documents = {name: ledger.document(d) for name, d in event.documents.items()}
            self.rows.append(Row(event, documents, salt))

    def at(self, kind, run=None):
        return next(
            n for n, r in enumerate(self.rows) if (r.event.kind, r.event.run) == (kind, run)
        )

    def row(self, kind, run=None):
        return self.rows[self.at(kind, run)]

    def drop(self, run, *kinds):
        gone = [r for r in self.rows if r.event.run == run and r.event.kind in (kinds or ALL)]
        self.rows = [row for row in self.rows if row not in gone]

    def put(self, kind, run=None, documents=None, *, before=None, **fields):
        fields = {
            "terms": self.office.plan.terms,
            "ciphertext": self.office.plan.ciphertext,
        } | fields
        if kind == "resumed" and documents is None:  # as if each release had had one plan
            count = fields["count"]
            documents = {RESUMPTION: self.office.resumption(fields["terms"], count, count)}
        row = Row(Event(kind=kind, time=0, run=run, **fields), documents or {})
        self.rows.insert(self.at(*before) if before else len(self.rows), row)

    def edit(self, kind, run=None, /, **fields):
        self.row(kind, run).event = changed(self.row(kind, run).event, **fields)

    def resign(self, kind, run, member, form, key, /, **fields):
        documents = self.row(kind, run).documents
        body = changed(statements.unverified(form, documents[member]), **fields)
        documents[member] = statements.sign(self.home.key(key), body)

    def register(self, **fields):
        terms = changed(self.office.resolved.terms, **fields)
        envelope = statements.sign(self.home.key("evaluator"), terms)
        named = {"terms": sha256(envelope), "ciphertext": terms.ciphertext}
        self.put("registered", None, {Member.TERMS: envelope}, **named)
        self.listed.append(sha256(envelope))

    def entries(self):
        for index, row in enumerate(self.rows):
            named = {name: sha256(data) for name, data in row.documents.items()}
            yield Entry.new(index, row.salt, changed(row.event, documents=named))

    def checkpoint(self, size=None):
        def root(leaves):
            if len(leaves) == 1:
                return merkle.leaf_hash(leaves[0])
            half = 1 << (len(leaves) - 1).bit_length() - 1
            return merkle.node_hash(root(leaves[:half]), root(leaves[half:]))

        leaves = [entry.leaf() for entry in self.entries()][:size]
        tree = signed_note.Checkpoint(self.home.settings.origin, len(leaves), root(leaves))
        return signed_note.sign_checkpoint(tree, self.home.key("ledger"))

    def lines(self, checkpoint=None):
        signed = (checkpoint or self.checkpoint()).decode()
        header = {"format": "heldout-ledger", "version": 1, "checkpoint": signed}
        lines = [header | {"datasets": self.listed}]
        rows = list(enumerate(self.rows))
        last = {data: n for n, row in rows if not row.hidden for data in row.documents.values()}
        for row, entry in zip(self.rows, self.entries(), strict=True):
            for data in () if row.hidden else row.documents.values():
                if data in last:
                    text = base64.b64encode(data).decode()
                    lines.append({"document": text, "last": last.pop(data)})
            lines.append({"leaf": entry.leaf().hex()} if row.hidden else entry.as_json())
        return [json.dumps(line).encode() + b"\n" for line in lines]

    def audit(self, lines=None, trust=None, **asked):
        lines = self.lines() if lines is None else lines
        return audit_both_ways(lines, trust or self.home.trust, Asked(**asked))


class Late:
    """Workers that get only copies, and whose results come after the whole export is read."""

    count = 10**6

    def __init__(self):
        self._jobs = []

    def send(self, job):
        self._jobs.append(pickle.dumps(job))

    def receive(self):
        return pickle.loads(pickle.dumps(pickle.loads(self._jobs.pop(0))()))


class Prompt(Backlog):
    """Uses each step's result before the next event is read."""

    def add(self, *step):
        super().add(*step)
        self.finish()


def audit_both_ways(lines, trust, asked):
    """The audit's result, which must be the same however early or late its steps are taken."""
    with patch.object(auditor, "Backlog", Prompt):
        found = examine(lines, trust, asked)
    assert examine(lines, trust, asked, Late()) == found
    return found


ALL = Event.model_fields["kind"].annotation.__args__


def failures(history):
    found = {check.id: check.detail for check in history.checks if check.status == "failed"}
    assert history.verified == (not found)
    return found
