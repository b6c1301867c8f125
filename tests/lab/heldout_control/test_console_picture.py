"""What a run's diagram says in each state, and how it claims to know."""

from dataclasses import replace
from typing import get_args

import pytest

import scenes
from forge import real_run
from heldout.crypto.keys import PrivateKey
from heldout.encoding import sha256
from heldout.formats.observed import Interface
from heldout.formats.record import Member
from heldout.formats.trust import Revocation
from heldout_app.home.home import Home
from heldout_control.console.diagram import facts, known, picture, reading
from heldout_simulate.lab import layout
from office import changed
from scenes import Scene


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return scenes.office_with_a_run(tmp_path_factory.mktemp("picture"))


def drawn(office, which, silent=False, trust=None, **held):
    plane, number = office.plane, getattr(which, "number", which)
    run, report = plane.runs.get(number), plane.status_cache.read(number)[0]
    members = replace(reading.held(plane, run), **held)
    return picture.draw(known.examine(run, members, trust or plane.trust(), report, silent), "host")


def said(thing):
    return thing.value if isinstance(thing, facts.Fact) else thing.state, thing.basis.assurance


def parts(p):
    return [part.state for part in (p.harness, p.relay, p.model)]


def links(p):
    return [p.socket.state, p.loopback.state]


def control(p):
    return {it.name: it.state for it in p.control if isinstance(it, facts.Part)}


def by_label(found):
    return {fact.label: said(fact) for fact in found}


def test_the_legend_has_every_state():
    assert ", ".join(facts.PART_STATES) == (
        "moving, ready, starting, pending, failing, completed, torn down, not running"
    )
    assert ", ".join(facts.LINK_STATES) == (
        "traffic, connected, not yet connected, broken, closed, no run, blocked, open"
    )
    assert (*facts.PART_STATES, *facts.LINK_STATES) == (
        *get_args(facts.PartState),
        *get_args(facts.LinkState),
    )


def test_a_queued_run_shows_the_plan_as_planned_and_nothing_as_seen(office):
    p = drawn(office, scenes.queued(office))
    assert (p.headline, said(p.job)) == ("Queued", ("pending", "logged"))
    assert (parts(p), links(p)) == (["pending"] * 3, ["not yet connected"] * 2)
    assert by_label(p.model.facts) == {
        "Node": ("unknown", "unknown"),
        "User": ("unknown", "unknown"),
        "Image": (office.plan.model.image.digest, "planned"),
        "Namespace": ("private", "planned"),
    }
    assert {said(way) for way in p.ways_out} == {(None, "planned")}
    assert (said(p.isolation), said(p.probes)) == (("not yet seen", "planned"), ("unknown",) * 2)
    assert by_label(p.centre)["Exit code"] == ("unknown", "unknown")
    assert (p.data_path.value, p.simulated, p.stoppable) == ("closed", True, True)


def test_the_data_path_is_open_from_the_release_until_a_clean_receipt(office):
    scene = Scene(office)
    p = drawn(office, scene)
    assert (p.data_path.value, parts(p)) == ("closed", ["starting"] * 3)
    assert by_label(p.model.facts)["Node"][1] == "logged"

    office.plane.keys.log_request(scene.number, scene.members)
    p = drawn(office, scene)
    assert (p.headline, p.data_path.value, parts(p)) == (
        "Awaiting the key",
        "closed",
        ["ready"] * 3,
    )
    assert {fact.basis.assurance for fact in p.model.facts} == {"verified"}

    scene.ask(scene.members)
    p = drawn(office, scene)
    assert (said(p.data_path), links(p)) == (("open", "verified"), ["connected"] * 2)

    p = drawn(office, scene.reports(calls=137))
    assert (said(p.model), said(p.socket)) == (("moving", "reported"), ("traffic", "reported"))
    assert by_label(p.socket.facts) == {"requests sent": ("100+", "reported")}

    p = drawn(office, scene.reports(wiping=True))
    assert (p.headline, p.data_path.value) == ("Wiping", "open")
    assert (said(p.wipe), p.metrics) == (("moving", "reported"), [])

    p = drawn(office, scene.ends())
    assert (said(p.data_path), said(p.wipe)) == (("closed", "verified"), ("completed", "verified"))


def test_a_real_run(office):
    p = drawn(office, 1)
    assert (p.headline, p.faults, p.stoppable) == ("Succeeded, verified", [], False)
    assert (parts(p), links(p)) == (["completed", "torn down", "torn down"], ["closed"] * 2)
    assert said(p.isolation) == ("loopback only", "verified")
    assert said(p.probes) == ("3 of 3", "verified")
    assert [said(way) for way in p.ways_out] == [("blocked", "verified")] * 5
    assert by_label(p.loopback.facts) == {"replies of any status": ("1", "verified")}
    assert by_label(p.metrics) == {"accuracy": ("1", "verified")}
    assert by_label(p.centre)["Exit code"] == ("0:0", "logged")
    net = [by_label(part.facts)["Namespace"] for part in (p.harness, p.relay, p.model)]
    assert net[0] != net[1] == net[2]
    assert "whoever ran the simulator" in p.word


def test_a_refused_run(office):
    p = drawn(office, scenes.refused(office))
    assert (p.headline, p.why.partition(":")[0]) == ("Refused", "site-not-allowed")
    assert (parts(p), links(p)) == (["not running"] * 3, ["no run"] * 2)
    assert (control(p)["Gate"], control(p)["Key broker"]) == ("failing", "not running")
    assert (p.data_path.value, p.wipe.state, p.metrics) == ("closed", "not running", [])


@pytest.mark.parametrize(
    ("reason", "states", "wires"),
    [
        ("harness-crashed", ["failing", "torn down", "torn down"], ["broken", "closed"]),
        ("relay-failed", ["torn down", "failing", "torn down"], ["broken", "broken"]),
        ("model-crashed", ["torn down", "torn down", "failing"], ["closed", "broken"]),
        ("metrics-missing", ["failing", "torn down", "torn down"], ["closed", "closed"]),
    ],
)
def test_a_failed_run_points_at_the_part_that_failed(office, reason, states, wires):
    p = drawn(office, Scene(office).asks().ends(reason))
    assert (p.headline, parts(p), links(p), p.metrics) == ("Failed", states, wires, [])


@pytest.mark.parametrize(
    ("result", "state", "isolation"),
    [("open", "open", "not isolated"), ("inconclusive", None, "not shown")],
)
def test_a_probe_that_was_not_refused(office, result, state, isolation):
    scene = Scene(office).probed("resolver", result)
    assert drawn(office, scene).headline == "Stopping"
    p = drawn(office, scene.ends("key-refused"))
    assert {way.name: way.state for way in p.ways_out}["Public resolver"] == state
    assert (p.isolation.value, p.probes.value, p.probes.tone) == (isolation, "2 of 3", "bad")
    assert (p.headline, said(p.data_path)) == ("Refused", ("closed", "verified"))


def test_other_gaps_in_the_isolation(office):
    seen = Scene(office).observed
    eth = Interface(name="eth0", up=True, has_address=True, has_route=True)
    rooted = [changed(view, capabilities=1) for view in seen.processes["model"]]
    for observed, value in [
        *(
            ({"networks": seen.networks | {role: changed(net, interfaces=[eth])}}, "not isolated")
            for role, net in seen.networks.items()
        ),
        ({"control_answered_node": False}, "not shown"),
        ({"probes": seen.probes[1:]}, "not shown"),
        ({"processes": {}}, "not shown"),
        ({"processes": seen.processes | {"model": rooted}}, "not as planned"),
    ]:
        assert drawn(office, Scene(office).asks(**observed)).isolation.value == value


def test_what_was_seen_is_shown_where_it_differs_from_the_plan(office):
    scene, other = Scene(office), sha256(b"another image")
    copies = scene.observed.copies
    copies = copies | {"model": changed(copies["model"], image=other)}
    p = drawn(office, scene.asks(copies=copies, other_jobs=["99"]))
    assert [(f.value, f.tone) for f in p.model.facts if f.digest] == [(other, "bad")]
    assert by_label(p.centre)["Allocation"] == ("shared", "verified")


@pytest.mark.parametrize("fault", ["receipt", "processes_ended", "files_overwritten", "unmounted"])
def test_after_a_failed_or_missing_wipe_the_path_does_not_look_closed(office, fault):
    p = drawn(office, Scene(office).asks().ends(**{fault: False}))
    assert (p.data_path.value, p.data_path.tone, p.wipe.state) == ("open", "bad", "failing")
    assert (p.headline, p.metrics) == ("Failed", [])
    assert (parts(p) == ["failing"] * 3) == (fault == "processes_ended")
    keyless = Scene(office).probed("name", "open").ends("key-refused", **{fault: False})
    assert drawn(office, keyless).data_path.value == "never opened"


def test_a_record_that_does_not_verify_shows_no_score_and_nothing_as_verified(office):
    p = drawn(office, scenes.altered(office))
    assert (p.headline, p.metrics, p.data_path.value) == ("NOT VERIFIED", [], "open")
    assert "receipt.json was changed" in p.faults[0]
    assert "assurance='verified'" not in repr(p)
    assert parts(p) == [None] * 3


def test_another_runs_record_does_not_pass(office):
    first = reading.held(office.plane, office.plane.runs.get(1))
    p = drawn(office, Scene(office).asks().ends(), content=first.content, digests=first.digests)
    assert (p.headline, p.metrics) == ("NOT VERIFIED", [])


def test_lacking_witnesses_excuses_no_other_fault(office):
    trust = office.plane.trust().model_copy(update={"witnesses": 1})
    first = reading.held(office.plane, office.plane.runs.get(1))
    assert drawn(office, 1, trust=trust).headline == "Awaiting witnesses"
    assert drawn(office, scenes.altered(office), trust=trust).headline == "NOT VERIFIED"
    swapped = {"content": first.content, "digests": first.digests}
    p = drawn(office, Scene(office).asks().ends(), trust=trust, **swapped)
    assert p.headline == "NOT VERIFIED"


def test_a_release_that_lapsed_is_shown(office):
    scene, keys, broker = Scene(office), office.plane.keys, office.home.broker
    case = keys.case(keys.log_request(scene.number, scene.members))
    office.plane.close(scene.number, {}, scene.job)
    broker.deliver(keys, broker.decide(case))
    p = drawn(office, scene)
    for it in (p.data_path, next(it for it in p.control if it.name == "Key broker")):
        assert "after the end, and was not delivered" in it.note
        assert it.basis.evidence == "events/lapsed"


def test_sealed_results_that_are_changed_or_lost_are_noticed(office):
    path = office.home.view.bundle(1)[Member.RESULTS]
    whole = path.read_bytes()
    assert drawn(office, 1).faults == []
    try:
        path.write_bytes(whole + b"x")
        assert "results.age was changed" in drawn(office, 1).faults[0]
        path.unlink()
        assert "results.age is missing" in drawn(office, 1).faults[0]
    finally:
        path.write_bytes(whole)


def test_an_open_runs_evidence_counts_only_if_it_verifies_and_is_unrevoked(office):
    forged = Scene(office)
    office.plane.keys.log_request(forged.number, forged.request(signer=PrivateKey.generate()))
    p = drawn(office, forged)
    assert p.faults[0].startswith("request.json")
    assert (parts(p), p.probes.value) == ([None] * 3, "unknown")

    trust = office.plane.trust()
    trust = changed(trust, revoked=[Revocation(key=trust.sites[0].public.id)])
    p = drawn(office, Scene(office).asks(), trust=trust)
    assert "revoked" in p.faults[0]
    assert "assurance='verified'" not in repr(p)
    assert said(p.data_path) == ("open", "logged")


def test_with_a_silent_courier_nothing_moves(office):
    scene = Scene(office).asks().reports(calls=10)
    p = drawn(office, scene, silent=True)
    assert (parts(p), links(p), p.job.value) == ([None] * 3, [None] * 2, "unknown")
    assert (control(p)["Courier"], p.data_path.value) == ("failing", "open")
    assert "moving" not in control(p).values()
    run = office.plane.runs.get(scene.number)
    now, late = run.first.time, known.SILENT_SECONDS + 1
    cases = [(0, now + late), (late, now), (None, now), (None, now + late)]
    assert [known.is_silent(run, *case) for case in cases] == [False, True, False, True]


def test_a_cancelled_run_is_stopping(office):
    scene = Scene(office).asks().reports(calls=10)
    office.home.view.cancel(scene.number)
    p = drawn(office, scene)
    assert (p.headline, p.stoppable, p.data_path.value) == ("Stopping", False, "open")


def test_a_lab_run_names_its_site_and_hosts(tmp_path_factory, lab):
    number = real_run(tmp_path_factory, lab).says(Member.RECORD)["run"]
    p = drawn(Home(lab.home), number)
    assert (p.headline, p.simulated) == ("Succeeded, verified", False)
    assert "a throw-away lab, not a centre" in p.word
    hosts = by_label(p.hosts)
    assert hosts["Harness, relay, model"][0] in layout.NODES
    assert hosts["Slurm controller"][1] == "logged"
    assert len({by_label(part.facts)["User"] for part in (p.harness, p.relay, p.model)}) == 3
