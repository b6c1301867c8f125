"""A site states which versions of a plan its nodes read, and evaluators write one of those."""

import pytest

from heldout import statements
from heldout.errors import EvidenceError
from heldout.formats.node import Release
from office import Asker, Office, changed
from rig import predicate


def state(desk, versions):
    site = desk.home / "site.toml"
    lines = [line for line in site.read_text().splitlines() if "plan_versions" not in line]
    site.write_text("\n".join([f"plan_versions = {versions}", *lines, ""]))


def test_a_model_is_named_by_its_label_or_its_files(simulated):
    weights = simulated.folder / "small-weights"
    weights.write_text("weights")
    inputs = {"inputs": {"w": weights.name}}
    plain = simulated.plan(model=inputs)
    first = simulated.verify(simulated.run(plain).bundle)[1]
    plain.write_text(plain.read_text().replace("[model]\n", '[model]\nlabel = "vendor-small"\n'))
    bundle = simulated.run(plain).bundle
    second = simulated.verify(bundle)[1]
    assert first["programs"]["model"]["label"].endswith(" + small-weights")
    assert second["programs"]["model"] == first["programs"]["model"] | {"label": "vendor-small"}
    pins = ["--model", first["programs"]["model"]["digest"], "--relay", "builtin"]
    done = simulated.heldout("verify", bundle, "--trust", simulated.trust, *pins)
    assert done.returncode == 0 and "model label: vendor-small" in done.stdout
    done = simulated.heldout("verify", bundle, "--trust", simulated.trust, "--harness", "builtin")
    assert done.returncode == 4 and "the harness is not heldout's own" in done.stdout

    state(simulated, [1])
    for command in (["check", plain], ["submit", plain]):
        done = simulated.heldout(*command)
        assert done.returncode == 2 and "model.label needs a plan of version 2" in done.stderr
        assert "read version 1" in done.stderr
    done = simulated.heldout("replay", bundle)
    assert done.returncode == 2
    assert "of version 2, and the nodes of simulator read version 1" in done.stderr
    old = simulated.run(simulated.plan())
    assert (old.result["run"], simulated.verify(old.bundle)[1]["version"]) == (3, 1)
    assert "label" not in predicate(old.bundle, "plan.json")["model"]


def test_a_site_of_a_later_release_is_named_with_both_versions(simulated):
    plan = simulated.plan()
    state(simulated, [3, 4])
    done = simulated.heldout("submit", plan)
    assert done.returncode == 2
    assert "of version 2, and the nodes of simulator read version 3 and 4" in done.stderr
    assert "Upgrade heldout" in done.stderr


@pytest.mark.parametrize(("written", "read"), [(2, 1), (1, 2)])
def test_the_gate_refuses_a_version_that_the_nodes_do_not_read(simulated, written, read):
    state(simulated, [written])
    office = Office(simulated)
    state(simulated, [read])
    office = office.moved(simulated.home)
    number = office.admit(office.fresh())
    assert office.ending(number) == ("refused", "site-policy")
    detail = office.home.view.status(number).detail
    assert f"of version {written}, and the nodes of simulator read version {read}" in detail


def test_the_node_checks_a_folders_manifest_before_it_asks_for_the_key(simulated):
    office = Office(simulated)
    office.stage()
    model = office.plan.model
    claimed = changed(model, image=changed(model.image, manifest="0" * 64))
    number = office.admit(office.fresh(changed(office.plan, model=claimed)))
    assert simulated.heldout("wait", number).returncode == 3
    assert office.ending(number) == ("refused", "image-mismatch")
    assert "requested" not in office.plane.runs.get(number)


def test_the_ledger_takes_no_answer_of_another_version(simulated):
    simulated.run(simulated.plan())
    office = Office(simulated)
    asker = Asker(office, office.dataset())
    members = asker.request()
    office.plane.keys.log_request(asker.number, members)
    release = statements.unverified(Release, asker.ask_broker(members))
    assert release.version == 2
    older = statements.sign(office.home.key("broker"), changed(release, version=1))
    with pytest.raises(EvidenceError, match="not of the plan's version"):
        office.plane.keys.log_answer(older, 0)
