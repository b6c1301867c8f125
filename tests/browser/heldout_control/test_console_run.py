"""The page of one run, in Chromium and over HTTP."""

import io
import re
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import scenes
from browser import Tab, chromium
from heldout import bundle
from heldout.verdict import result
from heldout_control.evaluator_view import EvaluatorView
from heldout_control.interface import SILENT_SECONDS, Report
from office import Office, changed
from rig import CLIENT, ECHO_MODEL, until
from sandbox_rig import SERVICE_CLIENT, sandbox, service
from scenes import Scene
from service_rig import Served

expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)></bdi><script>alert(2)</script>\u202e" + "w" * 120


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return scenes.office_with_a_run(tmp_path_factory.mktemp("run-page"))


@pytest.fixture(scope="module")
def served(office):
    with Served(office.home.path) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, served):
    tabs = []

    def visit(which, **options):
        link = served.console_link(run=getattr(which, "number", which))
        tabs.append(Tab(browser, link, **options))
        return tabs[-1]

    yield visit
    for tab in tabs:
        tab.context.close()


def shows(tab, **texts):
    for id, text in texts.items():
        element = tab.page.locator("#" + id.replace("_", "-"))
        expect(element).to_be_visible()
        expect(element).to_contain_text(text, use_inner_text=True)


def moves(tab):
    return tab.page.evaluate("document.getAnimations().length > 0")


def is_live(tab):
    expect(tab.page.locator("#freshness")).to_have_text("Live", use_inner_text=True)


def running(office):
    return Scene(office).asks().reports(calls=10)


@contextmanager
def heard(office, number):
    """As if a courier went on reporting."""
    stop = threading.Event()

    def beat():
        while not stop.wait(0.5):
            query = "UPDATE reports SET time = ? WHERE run = ?"
            office.plane.status_cache._db.rows(query, int(time.time()), number)

    (thread := threading.Thread(target=beat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def live(office):
    with heard(office, (scene := running(office)).number):
        yield scene


def test_a_real_run_from_queued_to_verified_without_a_reload(office, visit):
    harness = CLIENT + "import time\nfor _ in range(37): call(b'x')\ntime.sleep(5)\nscore(0.75)"
    slow = Office(office.desk, harness_program=harness)
    slow.stage()
    number, plane = slow.admit(slow.fresh()), slow.plane
    courier, tab = slow.home.courier(number), visit(number)
    tab.page.evaluate("window.neverReloaded = true")

    def carry_until(reached):
        def step():
            courier.step()
            return reached(slow.home.view.status(number))

        until(step)

    shows(tab, headline="Admitted", simulated="SIMULATED", model="planned")
    tab.page.locator("#cancel-open").press("Enter")
    note = plane.note

    def look_while_queued(*event, **parts):  # the simulator's queue is too short to catch
        noted = note(*event, **parts)
        if event[1] == "submitted":
            shows(tab, headline="Queued", data_path="closed", model_state="pending")
            seen.append("queued")
        return noted

    seen, plane.note = [], look_while_queued
    carry_until(lambda run: run.report and run.report.traffic and run.report.traffic.answered >= 10)
    shows(tab, headline="Running", data_path="open", socket="10+", model_state="moving")
    shows(
        tab,
        probes="3 of 3",
        allocation="exclusive",
        isolation="loopback only",
        socket_state="traffic",
    )
    with heard(office, number):
        is_live(tab)
        assert seen == ["queued"] and moves(tab)
    expect(tab.page.locator("#announcer")).to_have_text("Running. Data path open.")
    expect(tab.page.locator("#cancel-open")).to_be_focused()
    expect(tab.page.locator("#cancel-confirm")).to_be_visible()
    assert tab.serious_findings() == []

    carry_until(lambda run: run.outcome)
    shows(tab, headline="Succeeded, verified", data_path="closed", socket="37", score="0.75")
    shows(tab, wipe="node memory was wiped", checks=" 0 failed")
    assert tab.page.evaluate("window.neverReloaded") and not moves(tab)
    assert tab.page.locator("#data-plane").evaluate("e => e.getBoundingClientRect().bottom") < 900
    assert tab.complaints == tab.serious_findings() == []
    with pytest.raises(Exception, match="Timeout"), tab.page.expect_request("**", timeout=2500):
        pass  # it has stopped asking
    with tab.page.expect_response("**/live?*") as again:
        tab.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    assert again.value.status == 200


def test_runs_that_went_wrong(office, visit):
    tab = visit(scenes.refused(office), width=390, scheme="dark")

    def next_shows(scene, **texts):
        assert not tab.scrolls_sideways() and tab.page.locator("#score").count() == 0
        tab.go(f"/console/runs/{getattr(scene, 'number', scene)}")
        shows(tab, **texts)

    shows(tab, headline="Refused", why="site-not-allowed", model_state="not running")
    failed = Scene(office).asks().ends("model-crashed")
    next_shows(failed, headline="Failed", model_state="failing", loopback_state="broken")
    leaky = Scene(office).probed("resolver", "open").ends("key-refused")
    next_shows(leaky, isolation="not isolated", probes="2 of 3", data_path="no key was released")
    expect(tab.page.locator("#ways [data-state=open]")).to_contain_text("Public resolver")
    assert tab.serious_findings() == []
    unwiped = Scene(office).asks().ends(files_overwritten=False)
    next_shows(unwiped, data_path_value="open", data_path="FAILED", wipe="NOT wiped")
    next_shows(scenes.altered(office), headline="NOT VERIFIED", faults="receipt.json")
    shows(tab, metrics="None", check_list="was changed")
    assert tab.complaints == tab.serious_findings() == []
    tab.page.locator("#member-receipt\\.json").click()
    shows(tab, main="NOT VERIFIED")
    assert tab.serious_findings() == [] and not tab.scrolls_sideways()


def test_a_lost_connection_is_shown_and_mended(live, served, visit):
    tab = visit(scene := live)
    is_live(tab)
    assert moves(tab)
    tab.page.route("**/live?*", lambda route: route.fulfill(status=503))
    shows(tab, trouble="The service answers, but cannot show the run now (status 503)")
    tab.page.unroute("**/live?*")
    is_live(tab)
    served.stop()
    try:
        shows(tab, trouble="connection is lost", freshness="Not live", model_state="was moving")
        assert not moves(tab)
        scene.reports(wiping=True)
    finally:
        served.start()
    shows(tab, headline="Wiping")
    is_live(tab)
    expect(tab.page.locator("#trouble")).to_be_hidden()


def test_a_sleep_and_an_ended_session_are_shown(live, visit):
    tab = visit(live)
    is_live(tab)
    waiting = []
    tab.page.route("**/live?*", lambda route: waiting.append(route))
    tab.page.clock.set_system_time(datetime.now(UTC) + timedelta(hours=1))
    shows(tab, trouble="Not up to date", freshness="Not live")
    assert not moves(tab)
    tab.page.unroute("**/live?*")
    is_live(tab)
    tab.context.clear_cookies()
    shows(tab, trouble="session has ended", freshness="Not live")
    assert not moves(tab)


def test_a_courier_that_has_stopped_does_not_look_live(office, visit):
    tab = visit(scene := running(office))
    with heard(office, scene.number):
        is_live(tab)
        shows(tab, courier_age=re.compile(r"^The courier reported \d s ago$"))
    scenes.courier_last_heard(office, scene.number, 10)
    shows(tab, freshness="Not live", courier_age=re.compile(r"reported \d\d s ago"))
    assert not moves(tab)
    scenes.courier_last_heard(office, scene.number, SILENT_SECONDS + 1)
    shows(tab, silent="may have gone on", freshness="Not live", model_state="unknown")
    office.plane.report({(waiting := office.admit(office.fresh())): Report(doing="staging")})
    scenes.courier_last_heard(office, waiting, SILENT_SECONDS + 1)
    tab.go(f"/console/runs/{waiting}")
    shows(tab, silent="No job has been submitted")


def test_a_cancelled_run_says_by_whom_and_its_timeline_runs_forwards(office, visit, monkeypatch):
    scene, now = running(office), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 119 - now % 60)  # late in the next minute
    EvaluatorView(office.plane, office.home.key("evaluator").public.id).cancel(scene.number)
    scene.ends("cancelled")
    monkeypatch.undo()
    tab = visit(scene)
    shows(tab, headline="Cancelled", why="cancelled by the evaluator", model_state="torn down")
    times = tab.page.locator("#timeline time").all_inner_texts()
    assert times == sorted(times) and times[-1] == times[-2] > times[0]


def test_reduced_motion_and_no_script(live, visit):
    scene = live
    calm = visit(scene, reduced_motion="reduce")
    is_live(calm)
    assert not moves(calm)
    plain = visit(scene, java_script_enabled=False)
    shows(plain, freshness=re.compile(r"^Not live\. Drawn \d{4}-.* UTC$"))
    plain.page.locator("#cancel-open").click()
    plain.page.locator("#cancel-confirm").click()
    shows(plain, headline="Stopping", why="cancelled")


def test_a_name_of_markup_stays_text(office, visit):
    tab = visit(office.admit(office.fresh(changed(office.plan, name=MARKUP))), width=390)
    expect(tab.page.locator("h1")).to_contain_text("<script>alert(2)</script>")
    assert not tab.scrolls_sideways()
    tab.page.locator("#model-3").click()
    expect(tab.page.locator("pre")).to_contain_text("<script>alert(2)</script>\\u202e")
    assert tab.complaints == [] and not tab.scrolls_sideways()


def test_every_link_leads_to_its_evidence(office, served):
    with served.console() as http:
        for number in (1, running(office).number, scenes.refused(office)):
            base = f"/console/runs/{number}"
            found = set(re.findall(f'href="({base}/[^"]+)"', http.get(base).text))
            assert {http.get(link).status_code for link in found} == {200}
        assert "files_overwritten" in http.get("/console/runs/1/members/receipt.json").text
        assert "release.json" in http.get("/console/runs/1/events/released").text
        for missing in ("1/members/denial.json", "1/events/denied", "0", "999999", "9" * 30):
            assert http.get(f"/console/runs/{missing}").status_code == 404
        read = bundle.read_from(io.BytesIO(http.get("/console/runs/1/bundle").content))
        assert result.verify(read.content, read.digests, office.home.trust).verified


def test_an_unchanged_run_is_not_drawn_again(office, served):
    scene = running(office)
    with served.console() as http:
        path = f"/console/runs/{scene.number}/live"
        seen = {"seen": re.search('data-tag="(.*?)"', http.get(path).text)[1]}
        scene.reports(calls=10)
        assert http.get(path, params=seen).status_code == 204
        scene.reports(calls=100)
        assert "100+" in http.get(path, params=seen).text


def test_only_the_owner_and_the_operator_cancel_and_no_other_evaluator_sees(office, served):
    number = running(office).number
    base = f"/console/runs/{number}"

    def cancel(http, csrf=None):
        csrf = csrf or re.search('name="csrf" value="(.*?)"', http.get("/console/runs").text)[1]
        origin = {"Origin": served.url}
        return http.post(f"{base}/cancel", data={"csrf": csrf}, headers=origin).status_code

    with served.console(served.party("other", "evaluator")) as http:
        for rest in ("", "/live", "/report", "/bundle", "/members/plan.json", "/events/admitted"):
            assert http.get(base + rest).status_code == 404
        assert cancel(http) == 404
    with served.console(served.party("visitor", "auditor")) as http:
        assert "Cancel run" not in http.get(base).text and cancel(http) == 403
    with served.console() as http:
        assert cancel(http, "forged") == 403
    assert not office.plane.runs.get(number).stop
    keys = office.home.key("evaluator"), None
    with served.console(served.party("evaluator", "evaluator", *keys)) as http:
        assert "Cancel run" in http.get(base).text and cancel(http) == 303
    assert office.plane.runs.get(number).stop.reason == "cancelled"


def test_it_draws_whatever_containers_the_plan_has(office, visit):
    desk = office.desk
    further = {"services": {"judge": service(desk, ECHO_MODEL)}, "sandbox": sandbox(desk)}
    harness = CLIENT + SERVICE_CLIENT + "score(float(ask('JUDGE', b'x')[0] == 200))"
    number = desk.run(desk.plan(harness_program=harness, **further)).result["run"]
    for width in (1440, 390):
        tab = visit(number, width=width)
        shows(tab, branch_1_part_2="Service judge", branch_2_part_1="Sandbox")
        shows(tab, branch_1_socket_1="1", branch_1_part_1="uid ")
        assert not tab.scrolls_sideways()
    assert tab.complaints == tab.serious_findings() == []
