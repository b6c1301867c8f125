"""The key broker, asked with one real run's evidence, signed again with one thing changed."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout import bundle, statements
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout.formats.node import Denial, Release
from heldout.formats.record import Member, Stop
from heldout_app.home.home import Home
from heldout_control.interface import Logged
from heldout_control.keys import release_log
from heldout_control.ledger.log import Ledger
from office import Asker, Office, changed, denial, keys_given
from rig import Desk


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("broker")))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    return office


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
    assert statements.unverified(Denial, asker.ask_broker(asker.request())).reason == reason
    assert keys_given(office.home, plan.terms) == (0, 0)


def test_the_broker_knows_the_signers_without_the_gate(office):
    asker = Asker(office, office.dataset(signers=[PrivateKey.generate().public.id]))
    with pytest.raises(ReasonError, match="unknown-signer"):
        asker.ask_broker(asker.request())
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


class Liar:
    """A control plane that shows the broker a proof of its own choosing."""

    def __init__(self, ledger, proof):
        self.ledger, self.proof, self.keys = ledger, proof, []

    def log_answer(self, statement, since):
        checkpoint, path = self.ledger.consistency(since)
        return Logged(checkpoint=checkpoint, path=path, proof=self.proof)

    def give_key(self, release, wrapped_key):
        self.keys.append(wrapped_key)


def test_no_key_is_handed_over_before_the_ledger_holds_the_release(office, tmp_path):
    asker, ledger, home = Asker(office, office.dataset()), office.plane.ledger, office.home
    request = asker.request()
    office.plane.keys.log_request(asker.number, request)
    release = asker.ask_broker(request)
    assert statements.unverified(Release, release).number == 1

    documents = {Member.RELEASE: release}

    def refused(ledger, proof, fault):
        liar = Liar(ledger, proof)
        with pytest.raises(EvidenceError, match=fault):
            home.broker.deliver(liar, release)
        assert not liar.keys

    for number in (asker.number, 1):  # no release at all, then another run's
        refused(ledger, ledger.prove(number, ("admitted", "released"))[1], "does not hold this")
    for key, fault in ((PrivateKey.generate(), "sign"), (home.key("ledger"), "does not extend")):
        fork = Ledger(tmp_path / key.public.raw.hex(), home.settings.origin, key)
        fork.append(
            "released", asker.plan.terms, asker.number, documents, ciphertext=asker.plan.ciphertext
        )
        proof = fork.prove(asker.number, ("released",))[1]
        refused(fork, proof, fault)
    refused(ledger, proof, "not under the checkpoint")
    ledger.append("released", asker.plan.terms, 999, documents, ciphertext="0" * 64)
    refused(
        ledger, ledger.prove(999, ("released",))[1], "does not hold this"
    )  # no audit would see it

    home.broker.deliver(office.plane.keys, release)
    wrapped = office.plane.keys.answer(asker.number).wrapped_key
    assert age.decrypt(asker.identity, base64.b64decode(wrapped)) == b"the data key"


def test_a_release_counted_just_before_a_crash_reaches_the_record(office):
    asker = Asker(office, office.dataset())
    request = asker.request()
    office.plane.keys.log_request(asker.number, request)
    asker.ask_broker(request)
    assert keys_given(office.home, asker.plan.terms) == (0, 1)
    office.plane.close(asker.number, {}, asker.job)
    assert keys_given(office.home, asker.plan.terms) == (1, 1)
    assert office.ending(asker.number) == ("failed", "no-receipt")


def signed_but_undelivered(office):
    asker = Asker(office, office.dataset())
    request = asker.request()
    office.plane.keys.log_request(asker.number, request)
    return asker, asker.ask_broker(request)


def test_a_revocation_first_logs_the_release_that_a_crash_held_back(office):
    asker, _ = signed_but_undelivered(office)
    assert office.home.view.revoke(asker.plan.ciphertext).releases == 1
    query = "SELECT kind FROM events WHERE terms = ? ORDER BY position"
    kinds = [kind for (kind,) in office.plane.ledger.db.rows(query, asker.plan.terms)]
    assert kinds[-3:] == ["released", "revoked", "stopping"]
    assert office.plane.keys.answer(asker.number) is None
    assert keys_given(office.home, asker.plan.terms) == (1, 1)


@pytest.mark.parametrize("given", ["before", "after"])
def test_a_key_that_is_on_its_way_goes_no_further_after_a_revocation(office, given):
    (asker, release), keys = signed_but_undelivered(office), office.plane.keys
    assert keys.log_answer(release, 0)
    if given == "before":
        keys.give_key(release, "AAAA")
    office.home.view.revoke(asker.plan.ciphertext)
    assert keys.log_answer(release, 0) is None
    if given == "after":
        keys.give_key(release, "AAAA")
    assert keys.answer(asker.number) is None


def test_a_broker_gets_large_cases_a_few_at_a_time(office, monkeypatch):
    for _ in range(2):
        signed_but_undelivered(office)
    waiting = office.plane.keys.key_cases()
    monkeypatch.setattr(release_log, "_MOST_CASE_BYTES", 1)
    assert (len(waiting) >= 2, len(office.plane.keys.key_cases())) == (True, 1)


def test_the_ledger_takes_no_document_that_a_bundle_could_not_hold(office):
    number, job = office.admit(office.fresh()), office.plane.runs.get(1).job
    config = bytes(bundle.MAX_MEMBER_BYTES)
    with pytest.raises(InputError, match="Nothing was logged"):
        office.plane.note(number, "started", {Member.SCHEDULER_CONFIG: config + b"x"}, job=job)
    assert office.plane.note(number, "started", {Member.SCHEDULER_CONFIG: config}, job=job)


def test_a_cancelled_run_gets_no_key(office):
    asker = Asker(office, office.dataset())
    office.plane.note(asker.number, "stopping", stop=Stop(reason="cancelled"))
    with pytest.raises(ReasonError, match="cancelled"):
        asker.ask()
    office.plane.close(asker.number, {}, asker.job)
    assert keys_given(office.home, asker.plan.terms) == (0, 0)


def test_the_broker_holds_no_key_on_terms_that_name_another(office):
    with pytest.raises(InputError, match="do not match"):
        office.dataset(broker=PrivateKey.generate().public.id)
