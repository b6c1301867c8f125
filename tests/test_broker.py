"""The key broker, asked with one real run's evidence, signed again with one thing changed."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout import age, statements
from heldout.encoding import sha256
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.node import Denial, KeyRequest, Prolog, Release
from heldout.formats.record import Member, Stop
from heldout.keys import PrivateKey
from heldout_cli.home import Home
from heldout_control.ledger import Ledger
from rig import Desk
from test_gate import Office, changed, keys_given


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("broker")))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    return office


class Asker:
    """An admitted run whose job has started. It holds the job's key, as a runner does."""

    def __init__(self, office, plan, prolog=None, job=None):
        self.plane, self.plan = office.plane, office.fresh(plan)
        self.number, self.key = office.admit(self.plan), PrivateKey.generate()
        first = self.plane.run(1)
        self.real = self.plane.documents(first)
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
            plan=self.plane.run(self.number).documents[Member.PLAN],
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
        plan = self.plane.documents(self.plane.run(self.number))[Member.PLAN]
        return self.plane.broker.decide(self.plan.terms, members | {Member.PLAN: plan}, self.job)


def denial(answer):
    assert answer.wrapped_key is None
    return statements.unverified(Denial, answer.statement.encode()).reason


def test_the_key_opens_for_the_asker_alone(office):
    asker = Asker(office, office.dataset())
    wrapped = base64.b64decode(asker.ask().wrapped_key)
    assert age.decrypt(asker.identity, wrapped) == b"the data key"
    with pytest.raises(EvidenceError):
        age.decrypt(age.generate_identity(), wrapped)
    assert b"the data key" not in (office.home.path / "ledger.sqlite").read_bytes()
    assert keys_given(office.home, asker.plan.terms) == (1, 1)


def test_the_same_request_gets_the_same_bytes_even_after_a_restart(office):
    asker = Asker(office, office.dataset(max_runs=1))
    request = asker.request()
    first = asker.ask(request)
    again = Home(office.home.path).plane.request_key(asker.number, request)
    assert first.wrapped_key
    assert again.encode() == first.encode()
    assert keys_given(office.home, asker.plan.terms) == (1, 1)


@pytest.mark.parametrize("way", [Asker.ask, Asker.ask_broker])
def test_a_request_replayed_under_a_new_key_gets_nothing(office, way):
    asker = Asker(office, office.dataset())
    asker.ask()
    with pytest.raises(ReasonError, match="key-already-requested"):
        way(asker, asker.request())
    assert keys_given(office.home, asker.plan.terms) == (1, 1)


def test_a_request_replayed_in_another_run_gets_nothing(office):
    plan = office.dataset()
    first, second = Asker(office, plan), Asker(office, plan)
    assert denial(second.ask(first.request())) == "bad-key-request"
    assert keys_given(office.home, plan.terms) == (0, 0)


def test_a_request_that_the_job_did_not_sign_gets_nothing_and_a_denial_is_final(office):
    asker = Asker(office, office.dataset())
    assert denial(asker.ask(asker.request(PrivateKey.generate()))) == "bad-key-request"
    with pytest.raises(ReasonError, match="key-already-requested"):
        asker.ask_broker(asker.request())
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


@pytest.mark.parametrize("missing", Member.FOR_KEY)
def test_a_request_with_a_part_missing_is_denied(office, missing):
    asker = Asker(office, office.dataset())
    members = {name: data for name, data in asker.request().items() if name != missing}
    assert denial(asker.ask(members)) == "bad-key-request"
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


def test_of_runs_admitted_before_the_last_release_only_one_gets_it(office):
    plan = office.dataset(max_runs=2)
    assert Asker(office, plan).ask().wrapped_key
    askers = [Asker(office, plan) for _ in range(4)]
    for asker in askers:  # a connection each, as couriers in several processes have
        asker.plane = Home(office.home.path).plane
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(Asker.ask, askers))
    assert [denial(a) for a in answers if not a.wrapped_key] == ["max-runs-reached"] * 3
    assert keys_given(office.home, plan.terms) == (2, 2)


@pytest.mark.parametrize(
    ("defect", "reason"),
    [
        ({"job": {"exclusive": False}}, "node-shared"),
        ({"prolog": {"other_jobs": ["9"]}}, "node-shared"),
        ({"job": {"id": "9"}}, "bad-key-request"),
        ({"job": {"node": "another"}}, "bad-key-request"),
        ({"job": {"partition": "another"}}, "site-policy"),
        ({"prolog": {"swap": True, "core_dumps": False}}, "node-swap"),
        ({"prolog": {"swap": False, "core_dumps": True}}, "node-core-dumps"),
    ],
)
def test_a_node_in_the_wrong_state_gets_no_key(office, defect, reason):
    asker = Asker(office, office.dataset(allow=[]), **defect)
    assert denial(asker.ask()) == reason
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


def test_the_broker_compares_the_copies_itself(office):
    plan = office.dataset()
    asker = Asker(office, plan)
    assert denial(asker.ask(asker.request(ciphertext="0" * 64))) == "ciphertext-mismatch"
    asker = Asker(office, plan)
    copies = asker.observed.copies | {"model": asker.observed.copies["harness"]}
    assert denial(asker.ask(asker.request(copies=copies))) == "image-mismatch"
    assert keys_given(office.home, plan.terms) == (0, 0)


@pytest.mark.parametrize(
    ("terms", "network", "reason"),
    [
        ({"min_level": "centre"}, "none", "level-too-low"),
        ({"site_kinds": ["centre"]}, "none", "site-not-allowed"),
        ({}, "node", "network-not-allowed"),
    ],
)
def test_the_broker_keeps_the_terms_without_the_gate(office, terms, network, reason):
    plan = office.dataset(**terms)
    plan = changed(plan, harness=changed(plan.harness, network=network))
    asker = Asker(office, plan, prolog={"level": "centre"})  # a claim that the site's kind caps
    name, statement = asker.ask_broker(asker.request())
    assert (name, statements.unverified(Denial, statement).reason) == (Member.DENIAL, reason)
    assert keys_given(office.home, plan.terms) == (0, 0)


def test_the_broker_knows_the_signers_without_the_gate(office):
    asker = Asker(office, office.dataset(signers=[PrivateKey.generate().public.id]))
    with pytest.raises(ReasonError, match="unknown-signer"):
        asker.ask_broker(asker.request())
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


def test_no_key_is_handed_over_before_the_ledger_holds_the_release(office, tmp_path):
    asker, ledger, broker = (
        Asker(office, office.dataset()),
        office.plane.ledger,
        office.plane.broker,
    )
    name, release = asker.ask_broker(asker.request())
    assert statements.unverified(Release, release).number == 1
    for number in (asker.number, 1):  # no release at all, then another run's
        with pytest.raises(EvidenceError, match="does not hold this release"):
            broker.hand_over(release, *ledger.prove(number, ("admitted", "released")))

    fake = Ledger(tmp_path / "fake.sqlite", office.home.settings.origin, PrivateKey.generate())
    fake.append("released", asker.plan.terms, asker.number, {name: release})
    checkpoint, proof = fake.prove(asker.number, ("released",))
    with pytest.raises(EvidenceError, match="sign"):
        broker.hand_over(release, checkpoint, proof)
    with pytest.raises(EvidenceError, match="not under the checkpoint"):
        broker.hand_over(release, ledger.prove(1, ())[0], proof)

    office.plane.note(asker.number, "released", {name: release})
    wrapped = broker.hand_over(release, *ledger.prove(asker.number, ("released",)))
    assert age.decrypt(asker.identity, base64.b64decode(wrapped)) == b"the data key"


def test_a_release_counted_just_before_a_crash_reaches_the_record(office):
    asker = Asker(office, office.dataset())
    request = asker.request()
    office.plane.note(asker.number, "requested", request)
    asker.ask_broker(request)
    assert keys_given(office.home, asker.plan.terms) == (0, 1)
    office.plane.close(asker.number, {}, asker.job)
    assert keys_given(office.home, asker.plan.terms) == (1, 1)
    assert office.ending(asker.number) == ("failed", "no-receipt")


def test_a_cancelled_run_gets_no_key(office):
    asker = Asker(office, office.dataset())
    office.plane.note(asker.number, "stopping", stop=Stop(reason="cancelled"))
    with pytest.raises(ReasonError, match="cancelled"):
        asker.ask()
    office.plane.close(asker.number, {}, asker.job)
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


def test_the_broker_holds_no_key_on_terms_that_name_another(office):
    with pytest.raises(InputError, match="another key broker"):
        office.dataset(broker=PrivateKey.generate().public.id)
