"""Every page in Chromium: users' text stays text, and axe-core finds nothing serious."""

from urllib.parse import quote

import pytest

from browser import Tab, chromium
from console_rig import PRIVATE, address
from office import Office
from rig import ANY_HOST, CLIENT, Desk
from service_rig import Served

RUN = "\"'></title><script>alert('run')</script><b id=planted>{{7*7}}\u202e" + "W" * 100
DATASET = "\"'><img id=planted src=x onerror=alert('data')>"
METRIC = "\"'></text><svg id=planted onload=alert('metric')>"
PAGES = [route for route in PRIVATE if route.startswith("GET ")]
LOOKS = [("light", 1440), ("dark", 390)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Runs 1 and 2 succeeded, 3 was cancelled, and 4 waits for a courier."""
    desk = Desk(tmp_path_factory.mktemp("filled"))
    sealed, items = desk.folder / f"{DATASET}.sealed", desk.folder / "items.txt"
    items.write_text("an item")
    assert desk.heldout("seal", items, "-o", sealed, *ANY_HOST).returncode == 0
    scores = {"accuracy": 1, METRIC: 0.5}
    write = f"pathlib.Path('/out/metrics.json').write_text(json.dumps({scores!r}))"
    office = Office(
        desk,
        name=RUN,
        sealed=sealed,
        harness_program=f"{CLIENT}call(b'x')\n{write}",
        metrics={METRIC: {"min": 0, "max": 1, "decimals": 2}},
    )
    for number in (1, 2, 3):
        office.stage()
        office.admit(office.fresh())
        if number == 3:
            office.home.view.cancel(number)
        office.home.courier(number).follow(lambda words: None)
    assert office.ending(2) == ("succeeded", None)
    office.admit(office.fresh())
    with Served(desk.home) as served:
        paths = {address(r, n, office.plan.ciphertext) for r in PAGES for n in (1, 3, 4)}
        with served.console() as client:
            pages = [path for path in sorted(paths) if is_page(client.get(path))]
        yield served, [*pages, "/console/compare?run=1&run=2", f"/console/runs?name={quote(RUN)}"]


def is_page(reply):
    """Not a download, a part of a page, or a refusal."""
    return reply.status_code == 200 and reply.text.startswith("<!doctype html>")


def faults(tab):
    return tab.serious_findings() + ["scrolls sideways"] * tab.scrolls_sideways()


def test_names_with_html_and_script_show_as_text_on_every_page(browser, filled):
    served, pages = filled
    shown = {}
    with Tab(browser, served.console_link()) as tab:
        for path in pages:
            assert tab.go(path).ok
            assert tab.page.locator("#planted, script:not([src])").count() == 0, path
            shown[path] = tab.page.locator("main").text_content()
        assert tab.complaints == []
    (dataset,) = (path for path in pages if path.startswith("/console/datasets/"))
    for path in ("/console/runs", "/console/runs/1", "/console/compare?run=1&run=2", dataset):
        for name in (RUN, DATASET, METRIC):
            assert name[:45] in shown[path], path  # tables shorten a long name
    assert RUN.partition("\u202e")[0] in shown["/console/runs/1"]


def test_the_policy_stops_a_script_that_got_into_a_page(browser, filled):
    with Tab(browser, filled[0].console_link()) as tab:
        with tab.page.expect_console_message(lambda said: "Content Security Policy" in said.text):
            tab.page.evaluate(
                "document.body.append(Object.assign(document.createElement('script'),"
                " {textContent: 'document.title = `planted`'}))"
            )
        assert tab.page.title() != "planted" and tab.complaints


@pytest.mark.parametrize(("scheme", "width"), LOOKS)
def test_axe_finds_nothing_serious_on_filled_pages(browser, filled, scheme, width):
    served, pages = filled
    with Tab(browser, served.console_link(), width, scheme) as tab:
        found = {path: faults(tab) for path in pages if tab.go(path)}
    assert {path: found[path] for path in pages if found[path]} == {}


def test_axe_finds_nothing_serious_on_empty_pages_and_refusals(browser, simulated):
    pages = [route.split()[1] for route in PAGES if "{" not in route]
    pages += ["/console/runs/1", "/console/signed-out", "/console/sign-in?code=wrong"]
    with Served(simulated.home) as served:
        for scheme, width in LOOKS:
            with Tab(browser, served.console_link(), width, scheme) as tab:
                found = {path: faults(tab) for path in pages if tab.go(path)}
            assert {path: found[path] for path in pages if found[path]} == {}


def test_axe_does_find_a_serious_fault(browser, filled):
    with Tab(browser, filled[0].console_link()) as tab:
        tab.page.evaluate("document.querySelector('.account button').textContent = ''")
        assert any(found.startswith("button-name") for found in tab.serious_findings())


def test_signing_in_and_out_by_keyboard_without_script(browser, filled):
    with Tab(browser, filled[0].console_link(), java_script_enabled=False) as tab:
        assert tab.page.url == f"{filled[0].url}/console/runs"
        with tab.page.expect_navigation():
            tab.page.get_by_role("button", name="Sign out").press("Enter")
        assert tab.page.locator("h1").text_content() == "Signed out"
        assert tab.go("/").status == 401
