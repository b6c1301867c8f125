"""`heldout demo --console`: a real run that waits to be seen, and a clean end."""

import json
import signal
from contextlib import contextmanager

import httpx

from heldout_app.home.home import Home
from rig import until


@contextmanager
def demo(desk):
    with desk.start("demo", "--console", "--json") as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, json.loads(line)
        finally:
            process.terminate()


def ends_cleanly(process, number):
    process.send_signal(number)
    assert (process.communicate(timeout=90), process.returncode) == (("", ""), 0)


def test_the_link_leads_to_the_run_before_it_starts_and_it_then_succeeds(simulated):
    desk = Home(simulated.home).view
    with demo(simulated) as (process, said), httpx.Client(trust_env=False, timeout=60) as client:
        page = client.get(said["link"], follow_redirects=True)
        assert (page.status_code, page.url.path) == (200, f"/console/runs/{said['run']}")
        assert desk.status(said["run"]).state != "recorded"
        assert until(lambda: desk.status(said["run"]).outcome) == "succeeded"
        assert "accuracy" in client.get(page.url).text
        ends_cleanly(process, signal.SIGINT)


def test_an_early_end_leaves_no_run_open(simulated):
    with demo(simulated) as (process, said):
        ends_cleanly(process, signal.SIGTERM)
    status = Home(simulated.home).view.status(said["run"])
    assert (status.state, status.reason) == ("recorded", "cancelled")


def test_it_takes_no_bundle(simulated):
    done = simulated.heldout("demo", "--console", "--bundle", "x.zip")
    assert (done.returncode, "Leave out --bundle" in done.stderr) == (2, True)
