"""What the gate refuses, and that each refusal is a true record with no key behind it."""

import pytest

from heldout import statements
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout.formats.plan import Plan
from heldout.formats.trust import TrustedKey
from office import Office, changed, keys_given
from rig import ANY_HOST, Desk


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return Office(Desk(tmp_path_factory.mktemp("gate")))


def assert_refused(office, number, reason):
    run = office.plane.runs.get(number)
    assert list(run.events) == ["refused", "recorded"]
    assert office.ending(number) == ("refused", reason)
    assert office.home.courier(number).step() is None
    assert keys_given(office.home, run.terms) == (0, 0)


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ({"min_level": "operator"}, "level-too-low"),
        ({"min_level": "centre"}, "level-too-low"),
        ({"site_kinds": ["lab", "centre"]}, "site-not-allowed"),
        ({"signers": [PrivateKey.generate().public.id]}, "unknown-signer"),
    ],
)
def test_terms_that_the_site_or_signer_cannot_meet(office, terms, reason):
    assert_refused(office, office.admit(office.fresh(office.dataset(**terms))), reason)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda p: {"harness": changed(p.harness, network="node")}, "network-not-allowed"),
        (lambda p: {"relay": changed(p.relay, command=["cat", "/table"])}, "site-policy"),
        (lambda p: {"ambient": p.ambient | {"LD_PRELOAD": "/inputs/w/x.so"}}, "site-policy"),
        (lambda p: {"site": "elsewhere"}, "site-not-allowed"),
        (lambda p: {"ciphertext": "0" * 64}, "terms-mismatch"),
        (lambda p: {"data": changed(p.data, files=p.data.files + 1)}, "terms-mismatch"),
        (lambda p: {"limits": changed(p.limits, seconds=86400)}, "site-policy"),
        (lambda p: {"resources": changed(p.resources, gpus=1)}, "site-policy"),
    ],
)
def test_plans_outside_the_terms_or_the_policy(office, change, reason):
    plan = office.fresh()
    assert_refused(office, office.admit(changed(plan, **change(plan))), reason)


def test_a_stranger_is_refused_and_uses_up_no_nonce(office):
    plan = office.fresh()
    assert_refused(office, office.admit(plan, PrivateKey.generate()), "unknown-signer")
    assert "admitted" in office.plane.runs.get(office.admit(plan))


def test_a_signer_must_be_both_trusted_and_named_in_the_terms(office):
    named, trusted = PrivateKey.generate(), PrivateKey.generate()
    entry = TrustedKey(role="evaluator", name="another", key=trusted.public.text)
    office.home.add_to_trust(entry)
    plan = office.dataset(signers=[named.public.id])
    for key in (named, trusted):
        assert_refused(office, office.admit(office.fresh(plan), key), "unknown-signer")


@pytest.mark.parametrize("field", ["nonce", "sequence"])
def test_a_nonce_or_sequence_number_works_once(office, field):
    first = office.fresh()
    assert "admitted" in office.plane.runs.get(office.admit(first))
    again = changed(office.fresh(), **{field: getattr(first, field)})
    assert_refused(office, office.admit(again), "plan-reused")


def test_the_same_signed_plan_again_is_the_same_run(office):
    plan = office.fresh()
    number, size = office.admit(plan), office.plane.ledger.size()
    assert (office.admit(plan), office.plane.ledger.size()) == (number, size)
    logged = office.plane.runs.documents(office.plane.runs.get(number))["plan.json"]
    assert statements.unverified(Plan, logged) == plan


def test_an_unregistered_dataset_gets_no_run(office):
    size = office.plane.ledger.size()
    with pytest.raises(InputError, match="not registered"):
        office.admit(changed(office.fresh(), terms="0" * 64))
    assert office.plane.ledger.size() == size


def test_a_ciphertext_cannot_get_looser_terms(office):
    looser = changed(office.resolved.terms, allow=["node-network", *ANY_HOST[1::2]])
    before = office.home.view.dataset(looser.ciphertext)
    with pytest.raises(InputError, match="other terms"):
        key = age.encrypt(office.home.broker.recipient, b"the data key")
        office.home.view.register(statements.sign(office.home.key("evaluator"), looser), key)
    assert office.home.view.dataset(looser.ciphertext) == before
