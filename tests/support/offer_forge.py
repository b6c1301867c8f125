"""Signs a real run of an offered model afresh, with a hook at every step, as `forge` does.

The keys are those of the run's own home. Hooks see each statement as version 2 lays it out.
"""

import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

from forge import changed
from heldout import statements
from heldout.crypto import age, dsse
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.attestation import Attestation
from heldout.formats.exchange import DATA_KEY, MODEL_KEY
from heldout.formats.node import Denial, KeyRequest, Prolog, Receipt, Release, RunStatement
from heldout.formats.offer import Offer
from heldout.formats.plan import Plan, Terms
from heldout.formats.record import Member, Record, Stop
from heldout.formats.trust import Trust
from heldout.verdict import chain, result
from heldout.verdict.summary import summarise
from heldout_app.home.home import Home
from heldout_control.ledger.log import Ledger
from offer_rig import Offered
from rig import Desk, Ran

MODEL, RELAY, HARNESS = (f"containers.{index}" for index in range(3))  # in a plan
DENIALS = (Member.DENIAL, Member.MODEL_DENIAL)
# By hook: the member, its format and its rightful signer.
_STATEMENTS = {
    "terms": (Member.TERMS, Terms, "evaluator"),
    "offer": (Member.OFFER, Offer, "provider"),
    "plan": (Member.PLAN, Plan, "evaluator"),
    "prolog": (Member.PROLOG, Prolog, "node"),
    "model_request": (Member.MODEL_REQUEST, KeyRequest, "job"),
    "model_release": (Member.MODEL_RELEASE, Release, "broker"),
    "model_denial": (Member.MODEL_DENIAL, Denial, "broker"),
    "request": (Member.REQUEST, KeyRequest, "job"),
    "release": (Member.RELEASE, Release, "broker"),
    "run": (Member.RUN, RunStatement, "job"),
    "receipt": (Member.RECEIPT, Receipt, "node"),
    "record": (Member.RECORD, Record, "operator"),
}
# Trusted in their roles, but named by neither the terms nor the offer.
SPARE = {f"other-{role}": PrivateKey.generate() for role in ("evaluator", "provider", "broker")}


@dataclass(frozen=True)
class OfferedRun:
    offered: Offered
    ran: Ran
    home: Home
    members: dict[str, bytes]

    @property
    def plane(self):
        return self.home.plane


def offered_run(folder):
    """A simulated run that succeeded, of an offer that lists the built-in harness."""
    offered = Offered(Desk(folder))
    ran = offered.desk.run(offered.plan())
    assert ran.ending == (0, "succeeded", None), ran.stderr
    home = Home(offered.desk.home)
    found = home.view.bundle(1).items()
    members = {n: data.read_bytes() if isinstance(data, Path) else data for n, data in found}
    return OfferedRun(offered, ran, home, members)


class Asked:
    """The run up to both key requests, from a node that has copied what the plan pins.

    Hooks: `trust`, `job`, `attestation`, and each statement's name. `signers` maps a hook to
    another key's name.
    """

    def __init__(self, real, *, signers=(), **hooks):
        self.real, self._signers, self._hooks = real, dict(signers), hooks
        self.members, self.said, self.digests = dict(real.members), {}, {}
        node = PrivateKey.from_pem((real.home.path / "simulator/node.key").read_bytes())
        self._keys = SPARE | {"node": node, "job": PrivateKey.generate()}
        self.identity = age.generate_identity()  # which opens a key that is released to the job
        trust = real.home.trust.model_dump()
        for name, key in SPARE.items():
            role = name.removeprefix("other-")
            trust["keys"].append({"role": role, "name": name, "key": key.public.text})
        self.trust = Trust.parse(self._hooked("trust", trust))
        job = statements.unverified(Record, real.members[Member.RECORD]).job
        self.job = job.parse(self._hooked("job", job.model_dump()))
        self._sign_requests()
        self._go_on()
        assert not self._hooks, "no such hook"

    def evidence(self):
        digests = {name: sha256(data) for name, data in self.members.items()}
        chain.follow_all(found := chain.Evidence(self.trust, self.members, digests))
        return found

    def _go_on(self):
        """Nothing follows the requests."""

    def _hooked(self, name, value):
        return changed(value, self._hooks.pop(name, {}))

    def _key(self, name):
        return self._keys.get(name) or self.real.home.key(name)

    def _real(self, name):
        member, kind, _ = _STATEMENTS[name]
        if member not in self.real.members:
            return {"version": 2}
        said = statements.unverified(kind, self.real.members[member])
        return said.model_dump() | {"version": said.version}

    def _sign(self, name, **fields):
        member, kind, signer = _STATEMENTS[name]
        body = self.said[name] = self._hooked(name, self._real(name) | fields)
        key = self._key(self._signers.get(name, signer))
        if kind is Plan and body["version"] > 1:  # by hand, so that no validator has a say
            subjects = {sealed["name"]: sealed["ciphertext"] for sealed in body["sealed"]}
            written = {field: value for field, value in body.items() if field != "version"}
            self.members[member] = dsse.sign(key, dsse.statement(kind.KIND, subjects, written, 2))
        else:
            self.members[member] = statements.sign(key, kind.parse(body))
        self.digests[name] = sha256(self.members[member])
        return self.digests[name]

    def _sign_requests(self):
        sealed, nonce = self._real("plan")["sealed"], secrets.token_hex(16)
        sealed[0]["terms"], sealed[1]["terms"] = self._sign("terms"), self._sign("offer")
        plan = self._sign("plan", sealed=sealed, nonce=nonce)
        nonce = self.said["plan"]["nonce"]
        prolog = self._sign("prolog", nonce=nonce, job_key=self._key("job").public.text)
        links = {"plan": plan, "prolog": prolog, "nonce": nonce}
        said = self._hooked("attestation", {"prolog": prolog, "clears_freed_memory": False})
        signed = statements.sign(self._key("node"), Attestation(version=2, **said))
        links["attestation"] = signed.decode()
        for name in ("model_request", "request"):
            observed = self._real(name)["observed"] | _copied(self.said["plan"])
            self._sign(name, observed=observed, recipient=age.recipient_of(self.identity), **links)


def _copied(plan):
    copies = {}
    for part in plan["containers"]:
        blobs = {f"inputs/{name}": blob for name, blob in part["inputs"].items()}
        blobs["image"] = part["image"]
        copies[part["name"]] = {
            "image": part["image"]["digest"],
            "inputs": {name: blob["digest"] for name, blob in part["inputs"].items()},
            "manifests": {path: b["manifest"] for path, b in blobs.items() if b["manifest"]},
        }
    return {"copies": copies, "ciphertexts": {s["name"]: s["ciphertext"] for s in plan["sealed"]}}


class Reforged(Asked):
    """A whole bundle. The members in `without` are signed and linked to, but left out.

    Further hooks: `before` (the members about to be recorded) and `events` (the ledger's).
    """

    def __init__(self, real, *, without=DENIALS, stop=None, **hooks):
        self._without, self._stop = without, stop and Stop(reason=stop)
        super().__init__(real, **hooks)

    def verdict(self):
        digests = {name: sha256(data) for name, data in self.members.items()}
        return result.verify(self.members, digests, self.trust)

    def _go_on(self):
        made = self.digests
        asked = {"plan": made["plan"], "request": made["model_request"]}
        self._sign("model_release", terms=made["offer"], **asked)
        self._sign("model_denial", input="model", reason="offer-spent", detail="", **asked)
        self._sign("release", terms=made["terms"], plan=made["plan"], request=made["request"])
        links = ("prolog", "plan", "request", "release", "model_request", "model_release")
        run = self._sign("run", **{name: made[name] for name in links})
        self._sign("receipt", prolog=made["prolog"], run=run)
        for name in (*self._without, *Member.UNLISTED):
            self.members.pop(name, None)
        self.members = self._hooked("before", self.members)
        found = self.evidence()
        summary = summarise(found, self.job, self._stop).model_dump()
        stop, job = self._stop and self._stop.model_dump(), self.job.model_dump()
        self._sign("record", stop=stop, job=job, summary=summary, members=found.digests)
        self._log()

    def _events(self):
        """By kind, and in the order of an honest ledger."""
        events = {}
        for kind, exchange, member in (
            ("admitted", DATA_KEY, Member.PLAN),
            ("admitted", MODEL_KEY, Member.PLAN),
            ("released", MODEL_KEY, Member.MODEL_RELEASE),
            ("released", DATA_KEY, Member.RELEASE),
            ("recorded", DATA_KEY, Member.RECORD),
            ("recorded", MODEL_KEY, Member.RECORD),
        ):
            guard = "offer" if exchange is MODEL_KEY else "terms"
            if member in self.members and exchange.terms in self.members:
                events[exchange.event(kind)] = {
                    "terms": self.digests[guard],
                    "ciphertext": self.said[guard]["ciphertext"],
                    "run": 1,
                    "documents": {member: self.members[member]},
                }
        return self._hooked("events", events)

    def _log(self):
        home, events = self.real.home, self._events()
        with tempfile.TemporaryDirectory() as folder:
            ledger = Ledger(Path(folder, "ledger"), home.settings.origin, home.key("ledger"))
            with ledger.db.transaction():
                for kind, fields in events.items():
                    ledger.append(kind, **fields)
            self.members[Member.CHECKPOINT], self.members[Member.PROOF] = ledger.prove(
                1, tuple(events)
            )
