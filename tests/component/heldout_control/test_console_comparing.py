"""The console and the commands share one comparison, and check each signature once."""

from collections import Counter

import pytest

import scenes
from console_rig import signed_in
from heldout import comparison
from heldout.crypto import signed_note
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.formats.observed import Cpu
from heldout.formats.plan import Claim, Plan, Validation
from heldout.formats.record import Member
from heldout.formats.shard import Shard
from heldout.formats.trust import TrustedKey
from heldout.verdict.chain import Evidence
from heldout_app.auditor import comparison as bundles
from heldout_app.auditor import site_diff
from heldout_control.console import comparing, listing
from heldout_control.console.diagram import known, reading
from office import changed
from scenes import Scene

# These identify a run, its dataset, its reader or its format. The site is read from the evidence.
NOT_COMPARED = {"name", "nonce", "sequence", "site", "sealed", "recipient", "version"}


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return scenes.office_with_a_run(tmp_path_factory.mktemp("comparing"))


@pytest.fixture
def checked(monkeypatch):
    """How often each signature has been checked."""
    counts, verifies = Counter(), PublicKey.verifies

    def counted(key, signature, data):
        counts[signature] += 1
        return verifies(key, signature, data)

    monkeypatch.setattr(PublicKey, "verifies", counted)
    return counts


def bundle(office, number):
    path = office.desk.folder / f"compared-{number}.zip"
    office.home.view.write_bundle(number, path)
    return path


def compared(office, first, second):
    runs = map(listing.Listing(office.plane, None, office.plane.trust()).run, (first, second))
    return comparing.compare(office.plane, office.plane.trust(), *runs)


def differing(lines):
    return {line.what: (line.first, line.second) for line in lines if line.differs}


def examined(office, number, trust):
    run = office.plane.runs.get(number)
    return known.examine(run, reading.held(office.plane, run), trust)


def test_every_field_of_a_plan_is_compared(office):
    plan, nothing = office.plan, Evidence(office.home.trust, {}, {})
    others = {
        "model": changed(plan.model, port=plan.model.port + 1),
        "harness": changed(plan.harness, allow=["example.org:443"]),
        "metrics": {},
        "limits": changed(plan.limits, calls=1),
        "resources": changed(plan.resources, gpus=1),
        "ambient": {"TZ": "Asia/Tokyo"},
        "address_randomisation": not plan.address_randomisation,
        "validation": Validation(relations=["accuracy > 0"]),
        "claims": {"paper": Claim(metric="accuracy", value=1.0, tolerance=0.0)},
        "shard": Shard(set="0" * 32, number=1, total=2, attempt=1),
    }
    varied = others.keys() - {"model", "harness"} | {"containers"}
    assert varied == Plan.model_fields.keys() - NOT_COMPARED
    first = comparison.flatten(plan, nothing)
    for name, value in others.items():
        second = comparison.flatten(changed(plan, **{name: value}), nothing)
        assert any(comparison.differing_by_layer([first], [second]).values()), name


def test_the_console_finds_what_the_command_finds(office):
    plan = changed(
        office.plan,
        claims={"paper": Claim(metric="accuracy", value=0.5, tolerance=0.1)},
        validation=Validation(relations=["accuracy > 0"]),
        address_randomisation=False,
    )
    number = office.admit(office.fresh(plan))
    office.home.courier(number).follow(lambda words: None)
    found = bundles.compare(bundle(office, 1), bundle(office, number), {"t": office.home.trust})
    assert found.differences == {
        "environment": [],
        "input": [],
        "control": ["address randomisation"],
        "evaluation": ["validation", "claims"],
    }
    page = compared(office, 1, number)
    assert {
        name: list(differing(page.sections[f"The {name} layer"])) for name in found.differences
    } == {
        "environment": [],
        "input": [],
        "control": ["Address randomisation"],
        "evaluation": ["Validation", "Claim paper"],
    }
    assert differing(page.sections["How it ended"])["Score against claim paper"] == (
        None,
        "outside",
    )
    assert page.agree is found.agree is True
    assert (
        "The scores agree"
        in signed_in(office.home).get(f"/console/compare?run=1&run={number}").text
    )


def test_the_console_finds_another_kernel_and_cpu(office):
    scene = Scene(office, prolog={"kernel": "0.1"})
    number = scene.asks(cpu=Cpu(model="other", features="0" * 64)).ends().number
    found = bundles.compare(bundle(office, 1), bundle(office, number), {"t": office.home.trust})
    assert found.differences["environment"] == ["kernel", "CPU"]
    lines = differing(compared(office, 1, number).sections["The environment layer"])
    assert (list(lines), lines["Kernel"][1]) == (["Kernel", "CPU"], "0.1")


def test_the_console_says_when_a_compared_run_does_not_verify(office):
    page = compared(office, 1, scenes.altered(office))
    assert "DOES NOT VERIFY" in differing(page.sections["How it ended"])["Evidence"][1]
    assert differing(page.sections["The environment layer"])["Kernel"][1] is None


@pytest.mark.parametrize("witnesses", [0, 1])
@pytest.mark.parametrize("scene", [lambda _: 1, scenes.queued, scenes.refused, scenes.altered])
def test_a_runs_page_checks_each_signature_once(office, checked, scene, witnesses):
    number, trust = scene(office), changed(office.plane.trust(), witnesses=witnesses)
    checked.clear()
    k = examined(office, number, trust)
    assert set(checked.values()) == {1}
    assert bool(k.e.plan) == (scene is not scenes.altered)
    if witnesses and k.verdict:
        [check] = [check for check in k.verdict.checks if check.id == "witnesses"]
        assert check.status == ("not-checked" if k.discredited else "failed")
        assert (k.verdict.verified, k.verdict.metrics) == (False, {})


def test_a_witnessed_run_is_verified_with_each_signature_checked_once(office, checked):
    plane, key = office.plane, PrivateKey.generate()
    office.home.add_to_trust(TrustedKey(role="witness", name="w", key=key.public.text))
    size = plane.ledger.size()
    plane.cosignatures.add(
        size, signed_note.cosignature(plane.ledger.checkpoint(size), "w", key, 1)
    )
    checked.clear()
    assert examined(office, 1, changed(plane.trust(), witnesses=1)).verdict.verified
    assert set(checked.values()) == {1}
    assert examined(office, 1, changed(plane.trust(), witnesses=2)).unwitnessed


def test_a_refused_plan_with_a_strangers_signature_is_not_drawn(office):
    k = examined(office, office.admit(office.fresh(), PrivateKey.generate()), office.plane.trust())
    assert (k.verdict.verified, k.e.plan, list(k.member_faults)) == (True, None, [Member.PLAN])


def test_the_commands_check_each_signature_once_for_each_bundle(office, checked):
    path, trust = bundle(office, 1), office.home.trust
    checked.clear()
    assert bundles.compare(path, path, {"t": trust}).one_run
    assert set(checked.values()) == {2}
    checked.clear()
    assert site_diff.differences(path, path, trust) == {}
    assert set(checked.values()) == {2}
