"""Runs brought to any state on a real control plane, with a real run's evidence signed afresh."""

from heldout import statements
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.node import Receipt, RunStatement, Traffic
from heldout.formats.record import Member
from heldout_control.interface import Report
from office import Asker, Office, changed
from rig import Desk


def office_with_a_run(folder):
    office = Office(Desk(folder))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    return office


class Scene(Asker):
    """A job that has started. Each step returns the scene."""

    def __init__(self, office, **options):
        super().__init__(office, office.plan, **options)
        self._node_key = PrivateKey.from_pem((office.home.path / "simulator/node.key").read_bytes())
        self.members = self.request()

    def asks(self, **observed):
        self.members = self.request(**observed)
        self.ask(self.members)
        return self

    def probed(self, which, result):
        probes = self.observed.probes
        return self.asks(probes=[changed(p, result=result) if p.id == which else p for p in probes])

    def reports(self, calls=0, wiping=False):
        traffic = Traffic(sent=calls, answered=calls) if calls else None
        self.plane.report({self.number: Report(doing="at it", wiping=wiping, traffic=traffic)})
        return self

    def ends(self, reason=None, receipt=True, **wipe):
        named, real = self.plane.runs.get(self.number).documents, self.real
        run = changed(
            statements.unverified(RunStatement, real[Member.RUN]),
            prolog=sha256(self.prolog),
            plan=named[Member.PLAN],
            request=named[Member.REQUEST],
            release=named.get(Member.RELEASE),
            reason=reason,
        )
        run = run if run.release else changed(run, counts=None)
        self.members[Member.RUN] = statements.sign(self.key, run)
        if receipt:
            links = {"prolog": run.prolog, "run": sha256(self.members[Member.RUN])}
            body = changed(statements.unverified(Receipt, real[Member.RECEIPT]), **links, **wipe)
            self.members[Member.RECEIPT] = statements.sign(self._node_key, body)
        state, code = ("FAILED", "3:0") if reason else ("COMPLETED", "0:0")
        job = changed(self.job, state=state, exit_code=code)
        self.plane.close(self.number, self.members, job, results=run.results)
        return self


def refused(office):
    return office.admit(office.fresh(changed(office.plan, site="elsewhere")))


def queued(office):
    number = office.admit(office.fresh())
    assert office.plane.claim(number, "token")
    waiting = {"state": "PENDING", "node": None, "config": None, "exit_code": "0:0"}
    office.plane.note(number, "submitted", job=changed(office.plane.runs.get(1).job, **waiting))
    return number


def altered(office):
    """A run that succeeded, whose receipt was then changed in the ledger's database."""
    number = Scene(office).asks().ends().number
    digest = office.plane.runs.get(number).documents[Member.RECEIPT]
    other = office.plane.runs.documents(office.plane.runs.get(1))[Member.RECEIPT]
    office.plane.ledger.db.rows("UPDATE documents SET data = ? WHERE digest = ?", other, digest)
    return number


def courier_last_heard(office, number, seconds):
    office.plane.status_cache._db.rows(
        "UPDATE reports SET time = time - ? WHERE run = ?", seconds, number
    )
