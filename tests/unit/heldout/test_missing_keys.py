"""A key that the trust file lacks is named, and the record is not blamed for it."""

import pytest

from books import audit_both_ways, failures
from forge import KEYS, ORIGIN, Forged, frozen_run
from heldout.audit.auditor import Asked
from heldout.formats.record import Member
from heldout.verdict.requirements import Demands
from heldout_cli.output import verdict_text

FIRST_NEEDED_BY = {
    "operator": "record",
    "ledger": "ledger",
    "evaluator": "terms",
    "site": "node-certificate",
    "broker": "key-release",
}


def without(role):
    """An honest run, and its auditor's trust file less one key."""
    bundle, gone = Forged(frozen_run()), KEYS[role].public.text
    keys = [key for key in bundle.trust.keys if key.key != gone]
    sites = [site for site in bundle.trust.sites if site.key != gone]
    bundle.trust = bundle.trust.model_copy(update={"keys": keys, "sites": sites})
    return bundle


def name_of(role):
    return {"ledger": ORIGIN, "site": "site lab"}.get(role, KEYS[role].public.id)


@pytest.mark.parametrize("role", FIRST_NEEDED_BY)
def test_verify_names_the_key_and_blames_nothing_else(role):
    verdict = without(role).verdict(Demands(level="centre", max_releases=1))
    [failed] = [check for check in verdict.checks if check.status == "failed"]
    assert (failed.id, verdict_text.status(verdict)) == (FIRST_NEEDED_BY[role], 4)
    assert name_of(role) in failed.detail
    assert f"`heldout trust add {role} " in failed.detail
    said = verdict_text.whole(verdict)
    assert "the trust file lacks a key" in said.splitlines()[0]
    assert "misstates" not in said
    assert "the run ended before" not in said


@pytest.mark.parametrize("role", FIRST_NEEDED_BY)
def test_an_audit_names_the_key_in_each_failure(role):
    bundle = without(role)
    found = failures(audit_both_ways(bundle.export(), bundle.trust, Asked()))
    assert found
    for detail in found.values():
        assert name_of(role) in detail
        assert f"`heldout trust add {role} " in detail


@pytest.mark.parametrize(
    "defect",
    [
        {"signers": {"plan": "stranger"}},  # the terms do not name them
        {"signers": {"terms": "operator"}},  # a key has one role
        {"signers": {"prolog": "stranger"}},  # a trust file lists no node
        {
            "signers": {"terms": "stranger"},
            "trust": {"revoked": [{"key": KEYS["stranger"].public.id}]},
        },
    ],
)
def test_nobody_is_told_to_add_a_key_that_could_not_help(defect):
    said = verdict_text.whole(Forged(frozen_run(), **defect).verdict())
    assert "do not rely on anything" in said
    assert "trust add" not in said


def test_a_missing_key_excuses_no_other_fault():
    bundle = without("evaluator")
    bundle.members[Member.RESULTS] = b"changed"
    verdict = bundle.verdict()
    assert [check.id for check in verdict.checks if check.status == "failed"] == [
        "members",
        "terms",
    ]
    assert "do not rely on anything" in verdict_text.whole(verdict)
