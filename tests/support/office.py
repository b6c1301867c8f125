"""A home driven in-process, one step at a time, and a stand-in for a job that asks for its key."""

import copy
import secrets

from heldout import bundle, statements
from heldout.config import planfile
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.node import Denial, KeyRequest, Prolog
from heldout.formats.observed import Observed
from heldout.formats.plan import Plan, Resumption, Terms
from heldout.formats.record import Member
from heldout.verdict import result
from heldout_app.evaluator import artifacts, pin_plan
from heldout_app.home.home import Home
from heldout_app.progress import silent
from heldout_control.interface import KeyCase


def changed(value, **fields):
    """A copy with other values. A plan's sealed data and containers may be given by name."""
    if isinstance(value, Plan):
        names = {"terms": "terms", "ciphertext": "ciphertext", "data": "extent"}
        sealed = {new: fields.pop(old) for old, new in names.items() if old in fields}
        parts = [fields.pop(part.name, part) for part in value.containers]
        lists = {
            "sealed": [changed(value.sealed[0], **sealed)],
            "containers": list(filter(None, parts)),
        }
        fields = lists | fields
    if isinstance(value, Observed) and "ciphertext" in fields:
        fields["ciphertexts"] = {"data": fields.pop("ciphertext")}
    assert fields.keys() <= type(value).model_fields.keys()
    return value.model_copy(update=fields)


def keys_given(home, terms):
    """Releases as the ledger counts them, and as the broker does."""
    query = """SELECT count(*) FROM events WHERE terms = ?
        AND kind IN ('released', 'lapsed', 'model-released', 'model-lapsed')"""
    counted = home.broker._db.one("SELECT count(number) FROM answers WHERE terms = ?", terms)
    return home.plane.ledger.db.one(query, terms), counted


class Office:
    def __init__(self, desk, **plan):
        self.desk, self.home = desk, Home(desk.home)
        self.plane = self.home.plane
        typed = planfile.read(desk.plan(**plan))
        self.resolved = pin_plan.resolve(self.home, typed, desk.folder, silent)
        self.plan = self.resolved.plan

    def moved(self, home):
        """The same desk and plan, on a copy of the home."""
        other = copy.copy(self)
        other.home = Home(home)
        other.plane = other.home.plane
        return other

    def resumption(self, terms, releases, sequence=0, key="evaluator"):
        said = Resumption(terms=terms, releases=releases, sequence=sequence)
        return statements.sign(self.home.key(key), said)

    def stage(self):
        artifacts.stage(self.home, self.resolved.sources, silent)

    def dataset(self, **fields):
        """A plan for a new dataset on these terms. Its ciphertext exists only as a digest."""
        terms = changed(self.resolved.terms, **{"ciphertext": secrets.token_hex(32)} | fields)
        envelope = statements.sign(self.home.key("evaluator"), terms)
        self.home.view.register(envelope, age.encrypt(self.home.broker.recipient, b"the data key"))
        digest = statements.verified(Terms, envelope, self.home.trust.keys_of("evaluator")).digest
        return changed(self.plan, terms=digest, ciphertext=terms.ciphertext)

    def fresh(self, plan=None):
        plan = plan or self.plan
        sequence = self.home.next_sequence(plan.terms)
        return changed(plan, nonce=secrets.token_hex(16), sequence=sequence)

    def admit(self, plan, key=None):
        return self.plane.admit(statements.sign(key or self.home.key("evaluator"), plan))

    def ending(self, number):
        """Outcome and reason, as an auditor finds them in a bundle that verifies."""
        path = self.desk.folder / f"run-{number}.zip"
        self.home.view.write_bundle(number, path)
        read = bundle.read(path)
        verdict = result.verify(read.content, read.digests, self.home.trust)
        assert [check for check in verdict.checks if check.status == "failed"] == []
        assert bool(verdict.metrics) == (verdict.outcome == "succeeded")
        return verdict.outcome, verdict.reason


class Asker:
    """An admitted run whose job has started. It holds the job's key, as a runner does."""

    def __init__(self, office, plan, prolog=None, job=None):
        self.plane, self.plan = office.plane, office.fresh(plan)
        self.number, self.key = office.admit(self.plan), PrivateKey.generate()
        first = self.plane.runs.get(1)
        self.real = self.plane.runs.documents(first)
        self.job = changed(first.events["started"].job, **job or {})
        config = {Member.SCHEDULER_CONFIG: self.real[Member.SCHEDULER_CONFIG]}
        self.plane.note(self.number, "started", config, job=self.job)
        node_key = PrivateKey.from_pem((office.home.path / "simulator/node.key").read_bytes())
        fields = {"nonce": self.plan.nonce, "job_key": self.key.public.text} | (prolog or {})
        body = changed(statements.unverified(Prolog, self.real[Member.PROLOG]), **fields)
        self.prolog = statements.sign(node_key, body)
        self.observed = statements.unverified(KeyRequest, self.real[Member.REQUEST]).observed

    def request(self, signer=None, **observed):
        self.identity = age.generate_identity()
        body = KeyRequest(
            version=self.plan.version,
            plan=self.plane.runs.get(self.number).documents[Member.PLAN],
            prolog=sha256(self.prolog),
            nonce=self.plan.nonce,
            recipient=age.recipient_of(self.identity),
            observed=changed(self.observed, **{"ciphertext": self.plan.ciphertext} | observed),
        )
        signed = statements.sign(signer or self.key, body)
        members = {name: self.real[name] for name in Member.FOR_KEY}
        return members | {Member.PROLOG: self.prolog, Member.REQUEST: signed}

    def ask(self, members=None):
        return self.plane.request_key(self.number, members or self.request())

    def ask_broker(self, members):
        """Past the control plane, which a broker at the evaluator's does not trust."""
        plan = self.plane.runs.documents(self.plane.runs.get(self.number))[Member.PLAN]
        broker, members = self.plane.broker, members | {Member.PLAN: plan}
        case = {"run": self.number, "terms": self.plan.terms, "job": self.job, "releases": 0}
        return broker.decide(KeyCase(broker=broker.id, members=members, **case))


def denial(answer):
    assert answer.wrapped_key is None
    return statements.unverified(Denial, answer.statement.encode()).reason
