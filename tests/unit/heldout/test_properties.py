"""Cleared memory, plans of version 1, and revoked nodes. test_tpm_evidence.py has the TPM."""

import time

import pytest

from forge import KEYS, Forged, frozen_run, lacking
from heldout.errors import InputError, ReasonError
from heldout.formats.base import PROPERTIES
from heldout.formats.plan import Terms
from heldout.formats.record import Member
from heldout.statements import unverified
from heldout.verdict import properties
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import first_failed
from heldout_node.root.attest import clears_freed_memory
from tpm_rig import KEY, MAKER, OnChip

CLEARED = {"require": ["cleared-memory"]}
CLEARING = {"clears_freed_memory": True}


@pytest.mark.parametrize(
    ("line", "release", "clears"),
    [
        (b"ro init_on_free=1\n", "6.1.0-9-amd64", True),
        (b'init-on-free="on" \xff', "5.14.0-427.el9", True),
        (b"init_on_free=1 page_poison=0", "10.0", True),
        (b"ro quiet", "6.1.0", False),
        (b"init_on_free=1 init_on_free=0", "6.1.0", False),
        (b"init_on_free", "6.1.0", False),
        (b"no_init_on_free=1", "6.1.0", False),
        (b"-- init_on_free=1", "6.1.0", False),
        (b'note="a init_on_free=1 b"', "6.1.0", False),
        (b"init_on_free=1 page_poison=1", "6.1.0", False),
        (b"init_on_free=1 debug_pagealloc=on", "6.1.0", False),
        (b"init_on_free=1", "4.18.0", False),
    ],
)
def test_the_kernels_arguments_are_read_as_it_reads_them(line, release, clears):
    assert clears_freed_memory(line, release) is clears


def test_cleared_memory_needs_the_kernels_setting_and_a_wipe():
    run = OnChip(None, terms=CLEARED, attestation=CLEARING)
    verdict = run.verdict(Demands(properties=["cleared-memory"]))
    assert (run.key, verdict.to_json()["properties"]) == (KEY, ["cleared-memory"])
    assert "freed RAM" not in str(verdict.not_established)

    plain = OnChip(None, terms=CLEARED)
    assert plain.refusal.startswith("property-missing: cleared-memory: ")
    assert first_failed(plain.verdict().checks).id == "properties"
    for hooks in ({"receipt": {"processes_ended": False}}, lacking(Member.RECEIPT)):
        failed = OnChip(None, terms=CLEARED, attestation=CLEARING, **hooks).verdict()
        assert (failed.verified, failed.outcome, failed.properties) == (True, "failed", [])


@pytest.mark.parametrize("name", PROPERTIES)
def test_a_plan_of_version_1_has_no_property(name):
    required = Forged(frozen_run(1), versions={"terms": 2}, terms={"require": [name]})
    failed = first_failed(required.verdict().checks)
    assert (failed.id, "need a plan of that version" in failed.detail) == ("within-terms", True)
    failed = first_failed(Forged(frozen_run(1)).verdict(Demands(properties=[name])).checks)
    assert (failed.id, "version 1" in failed.detail) == (f"required-{name}", True)


@pytest.mark.parametrize("given", ["tpm", ["tmp"]])
def test_an_unknown_demand_is_bad_input(given):
    with pytest.raises(InputError, match="list of any of tpm"):
        Demands(properties=given)


def test_what_no_node_could_show_is_known_beforehand():
    run = Forged(frozen_run(2))
    terms, rooted = unverified(Terms, run.members[Member.TERMS]), {"tpm_roots": [MAKER.root]}

    def check(name, kind, more):
        required = terms.model_copy(update={"require": [name]})
        properties.check_possible(required, "lab", kind, run.trust.model_copy(update=more))

    check("cleared-memory", "simulator", {})
    check("tpm", "lab", rooted)
    for *case, words in (
        ("tpm", "account", rooted, "uses no TPM"),
        ("tpm", "lab", {}, "no TPM root"),
        ("measured-boot", "lab", rooted, "no reference values"),
    ):
        with pytest.raises(ReasonError, match=words):
            check(*case)


def revoking(since, site="lab"):
    entry = {"site": site, "node": "n1", "key": KEYS["node"].public.id, "since": since}
    return {"revoked_nodes": [entry]}


def test_a_revoked_node_gets_no_key_whatever_the_brokers_clock_says():
    run = OnChip(None, terms={"require": []}, trust=revoking(int(time.time()) + 9999))
    assert (run.key, "the site has revoked node" in run.refusal) == (None, True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_revoked_nodes_runs_count_only_from_before(version):
    def verdict(trust):
        return Forged(frozen_run(version), trust=trust, release={"time": 1000}).verdict()

    assert "the site has revoked node" in first_failed(verdict(revoking(1000)).checks).detail
    assert verdict(revoking(1001)).verified
    assert verdict(revoking(0, site="elsewhere")).verified
