"""A real run of an offered model, signed again with one defect, fails the check that it should."""

from dataclasses import replace

import pytest

from books import Books, failures
from forge import OTHER
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.formats.exchange import DATA_KEY, MODEL_KEY, exchange_of
from heldout.formats.record import Member
from heldout.verdict import ledger_proof
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import OFFER_CHECKS, Findings, examine
from offer_forge import DENIALS, HARNESS, MODEL, RELAY, SPARE, Reforged, offered_run

UNTRUSTED = "a key that is not trusted for this"
AFTER_THE_MODELS_ANSWER = (Member.REQUEST, Member.RELEASE, Member.RESULTS, Member.START_LOG)
FROM_THE_END = (Member.RUN, Member.RESULTS, Member.START_LOG)
DENIED = {
    "without": (Member.DENIAL, Member.MODEL_RELEASE, *AFTER_THE_MODELS_ANSWER),
    "run": dict.fromkeys(["request", "release", "model_release", "results", "start_log"])
    | {"reason": "key-refused", "metrics": {}},
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return offered_run(tmp_path_factory.mktemp("offer-evidence"))


def lacking(*members, **hooks):
    return {"without": (*DENIALS, *members), **hooks}


def dropped(*kinds):
    return {"events": lambda events: [events.pop(kind) for kind in kinds]}


def models_release_last(events):
    for kind in ("model-released", "recorded", "model-recorded"):
        events[kind] = events.pop(kind)


def plan(path, value):
    return {"plan": {path: value}}


def offered(name, value):
    return plan(f"{MODEL}.offered.{name}", value)


# By check: the words of its fault, and the one defect.
DEFECTS = {
    "offer": [
        ("offer.json is missing", lacking(Member.OFFER)),
        (UNTRUSTED, {"signers": {"offer": "evaluator"}}),
        ("it is another offer", plan("sealed.1.terms", OTHER)),
        ("it is another offer", plan("sealed.1.extent.files", 99)),
    ],
    "model-key-request": [
        (UNTRUSTED, {"signers": {"model_request": "operator"}}),
        ("it asks for another key", {"model_request": {"input": "data"}}),
        ("it names another prolog", {"model_request": {"prolog": OTHER}}),
        ("it names another plan", {"model_request": {"plan": OTHER}}),
        ("it names another plan", {"model_request": {"nonce": "0" * 32}}),
    ],
    "model-key-release": [
        (UNTRUSTED, {"signers": {"model_release": "other-broker"}}),
        (UNTRUSTED, {"offer": {"broker": SPARE["other-broker"].public.id}}),
        ("it rests on the key request", lacking(Member.MODEL_REQUEST)),
        ("it answers another request", {"model_release": {"request": OTHER}}),
        ("it answers another request", {"model_release": {"input": "data"}}),
        ("it names another plan", {"model_release": {"plan": OTHER}}),
        ("it names other terms", {"model_release": {"terms": OTHER}}),
    ],
    "model-key-denial": [
        ("both released and refused", {"without": (Member.DENIAL,)}),
        (UNTRUSTED, DENIED | {"signers": {"model_denial": "other-broker"}}),
        ("it refuses another key", DENIED | {"model_denial": {"input": "data"}}),
        ("it names another plan", DENIED | {"model_denial": {"plan": OTHER}}),
    ],
    "offer-terms": [
        ("the model's release is missing", lacking(Member.MODEL_RELEASE, *FROM_THE_END)),
        (
            "the model's release is missing",
            lacking(Member.MODEL_RELEASE, Member.RELEASE, *FROM_THE_END),
        ),
        ("changed the model", offered("recipient", age.recipient_of(age.generate_identity()))),
        ("changed the model", offered("results", "metrics") | {"run": {"items": None}}),
        ("changed the model", offered("log", True)),
        ("changed the model", plan(f"{MODEL}.routes", ["GET /weights"])),
        ("does not list this harness", plan(f"{HARNESS}.command", ["sh"])),
        ("not heldout's own", plan(f"{RELAY}.image.manifest", OTHER)),
        ("limits.reply_bytes", plan("limits.reply_bytes", None)),
        ("other evaluators", {"offer": {"signers": [SPARE["other-evaluator"].public.id]}}),
        ("the site gives simulated", {"offer": {"min_level": "centre"}}),
        ("max_runs is 1", {"offer": {"max_runs": 1}, "model_release": {"number": 2}}),
        ("the node saw job 7", {"model_request": {"observed.other_jobs": ["7"]}}),
        ("the relay was not observed", {"model_request": {"observed.processes": {}}}),
        ("swap", {"offer": {"allow": []}, "prolog": {"swap": True}}),
    ],
    "ledger": [
        ("the model's key went out second", {"events": models_release_last}),
        ("must show: model-admitted", dropped("model-admitted")),
        ("must show: model-admitted", dropped("model-released")),
        ("must show: model-admitted", dropped("model-recorded")),
        ("must show: model-adm", dropped("model-admitted", "model-released", "model-recorded")),
        ("model-released event is of another", {"events": {"model-released.terms": OTHER}}),
        *(
            (f"another {member}", {"events": {f"model-{kind}.documents": {member: b"other"}}})
            for kind, member in (
                ("admitted", Member.PLAN),
                ("released", Member.MODEL_RELEASE),
                ("recorded", Member.RECORD),
            )
        ),
    ],
    "dataset-tag": [("filed under other data", {"events": {"model-released.ciphertext": OTHER}})],
    "key-request": [("it asks for another key", {"request": {"input": "model"}})],
    "run-statement": [
        ("another request for the model's key", {"run": {"model_request": OTHER}}),
        ("it names another release", {"run": {"model_release": OTHER}}),
        ("success without the model's key", {"run": {"model_release": None}}),
    ],
}
CASES = {
    f"{check}-{number}": (check, words, hooks)
    for check, defects in DEFECTS.items()
    for number, (words, hooks) in enumerate(defects)
}


def test_each_check_of_an_offer_has_a_defect():
    assert DEFECTS.keys() >= OFFER_CHECKS


def test_the_run_verifies_when_it_is_only_signed_again(real):
    verdict = Reforged(real).verdict()
    assert (verdict.verified, verdict.outcome, verdict.offer.release) == (True, "succeeded", 1)
    assert {check.id for check in verdict.checks if check.status == "passed"} >= OFFER_CHECKS


def test_the_providers_refusal_is_a_true_record(real):
    verdict = Reforged(real, **DENIED).verdict()
    assert (verdict.verified, verdict.outcome, verdict.reason) == (True, "refused", "offer-spent")
    assert (verdict.offer.release, verdict.offer.could_read_weights) == (None, None)


@pytest.mark.parametrize(("check", "words", "hooks"), CASES.values(), ids=CASES)
def test_one_defect_fails_its_own_check(real, check, words, hooks):
    verdict = Reforged(real, **hooks).verdict()
    failed = {found.id: found.detail for found in verdict.checks if found.status == "failed"}
    assert list(failed) == [check] and words in failed[check], failed
    assert (verdict.verified, verdict.offer, verdict.metrics) == (False, None, {})


@pytest.mark.parametrize(
    ("missing", "words"),
    [((), "the data's key was not"), ((Member.MODEL_RELEASE,), "the model's key was not")],
)
def test_a_key_that_nobody_accounts_for_is_the_operators_word(real, missing, words):
    cut_short = lacking(Member.REQUEST, Member.RELEASE, *FROM_THE_END, *missing)
    verdict = Reforged(real, stop="cancelled", **cut_short).verdict()
    assert verdict.verified and any(words in said for said in verdict.operators_word)


def failed_in_audit(forged, audited):
    """The checks that fail when only one party's events are in sight."""
    members, trust = forged.members, forged.trust
    log = ledger_proof.proven(members[Member.CHECKPOINT], members[Member.PROOF], trust)
    log = replace(log, entries=[e for e in log.entries if exchange_of(e.event) is audited])
    digests = {name: sha256(data) for name, data in members.items()}
    checks = examine(Findings(trust, members, digests, log=log, audited=audited), Demands())
    return [check.id for check in checks if check.status == "failed"]


@pytest.mark.parametrize(
    ("guard", "release", "index", "own", "other"),
    [
        ("offer", "model_release", 2, MODEL_KEY, DATA_KEY),
        ("terms", "release", 3, DATA_KEY, MODEL_KEY),
    ],
    ids=["provider's", "evaluator's"],
)
def test_a_broker_may_be_revoked_after_its_release_and_not_before(
    real, guard, release, index, own, other
):
    def revoked_at(position):
        key = SPARE["other-broker"].public.id
        trust = {"revoked": [{"key": key, "kept": {real.home.settings.origin: position}}]}
        named = {guard: {"broker": key}}
        return Reforged(real, trust=trust, signers={release: "other-broker"}, **named)

    in_time, late = revoked_at(index + 1), revoked_at(index)
    assert in_time.verdict().verified
    assert failed_in_audit(in_time, own) == failed_in_audit(in_time, other) == []
    assert not late.verdict().verified and failed_in_audit(late, own) == ["revocation"]


@pytest.fixture(scope="module")
def twice(real):
    """The offer has had two runs."""
    assert real.offered.desk.run(real.offered.plan(seed=2)).status == 0
    return real


@pytest.fixture
def books(twice):
    """The ledger as its provider gets it: the dataset's events are only leaves."""
    books = Books(twice)
    books.listed = [twice.home.plane.runs.get(1).offer]
    for row in books.rows:
        row.hidden = row.event.terms not in books.listed
    return books


def test_an_offers_audit_shows_each_run(books):
    history = books.audit()
    assert failures(history) == {}
    [offer] = history.datasets
    assert [(run.run, run.release) for run in offer.runs] == [(1, 1), (2, 2)]


def test_an_offers_audit_fails_if_a_run_is_shown_only_as_leaves(books):
    for row in books.rows:
        row.hidden |= row.event.run == 2
    assert list(failures(books.audit())) == ["complete"]


def test_an_offers_audit_fails_if_a_run_is_kept_out_of_the_ledger(books):
    books.drop(1)
    assert "release 1 is not in the ledger" in failures(books.audit())["release-numbers"]


def test_an_offers_audit_fails_if_a_run_is_filed_under_its_dataset_alone(books):
    books.rows = [row for row in books.rows if row.hidden or row.event.run != 1]
    assert list(failures(books.audit())) == ["release-numbers"]


def test_an_offers_audit_fails_if_a_record_is_withheld(books):
    books.drop(2, "model-recorded")
    assert list(failures(books.audit())) == ["unrecorded-releases"]


def test_a_held_checkpoint_shows_that_the_last_run_was_taken_out(books):
    held = {"run 2": books.checkpoint()}
    books.drop(2)
    assert failures(books.audit()) == {}
    assert "held-checkpoints" in failures(books.audit(checkpoints=held))


def test_no_root_over_items_verifies_where_only_metrics_may_leave(real):
    checks = Reforged(real, **offered("results", "metrics")).verdict().checks
    assert "signs a root over items" in next(c.detail for c in checks if c.id == "metrics")
