"""A browser that signs in over TLS, and follows a run on real Slurm."""

from playwright.sync_api import expect

from browser import Tab, chromium
from heldout_app.home.home import Home
from rig import Desk, until
from service_rig import Served

HOLD = "until [ -e /run/lab/console-go ]; do sleep 0.05; done"


def test_from_pending_with_its_reason_to_wiped(lab, tmp_path):
    desk = Desk(tmp_path, lab)
    plan, first = desk.plan(), _runs(desk) + 1
    lab.sh(f"cd /; sbatch -N2 --exclusive -o /dev/null --wrap='{HOLD}'", user="other")
    try:
        until(lambda: "RUNNING" in lab.sh("squeue --noheader --format=%T"))
        running = desk.start("run", plan, "--bundle", "run.zip")
        until(lambda: _runs(desk) == first)
        with (
            Served(desk.home, tls=True) as served,
            chromium() as browser,
            Tab(browser, served.console_link(run=first), ignore_https_errors=True) as tab,
        ):
            [cookie] = tab.context.cookies()
            assert tab.page.url.startswith("https://") and cookie["secure"]

            def shows(name, text):
                expect(tab.page.locator(f"#{name}")).to_contain_text(text, timeout=120_000)

            shows("job", "pending")
            shows("next", "Its reason is Resources")
            lab.sh("touch /run/lab/console-go")
            shows("headline", "Succeeded, verified")
            shows("wipe", "node memory was wiped")
            shows("allocation", "for this job alone")
            shows("probes", "3 of 3")
            shows("check-list", "3/3 refused")
            assert tab.complaints == []
    finally:
        lab.sh("touch /run/lab/console-go")
    assert desk._ended(running).returncode == 0


def _runs(desk):
    return Home(desk.home).plane.ledger.db.one("SELECT count(*) FROM runs")
