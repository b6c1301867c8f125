"""The counts that leave a node during a run are coarse in value and in time."""

from types import SimpleNamespace

from heldout.encoding import read_json
from heldout.errors import ReasonError
from heldout_app.home.home import Home
from heldout_node.runner import traffic
from rig import CLIENT, until


def test_reports_are_powers_of_ten_at_doubling_times_and_may_be_lost(monkeypatch):
    clock, sent = SimpleNamespace(monotonic=lambda: now), {}

    def put(name, data):
        sent[now] = read_json(data)["sent"], read_json(data)["answered"]
        raise ReasonError("spool-error")

    now = 0
    monkeypatch.setattr(traffic, "time", clock)
    ticker = traffic.Ticker(
        SimpleNamespace(put=put), lambda: SimpleNamespace(sent=now * 37, answered=now - 1)
    )
    for now in range(60):  # noqa: B007
        ticker.tick()
    assert sent == {1: (10, 0), 2: (10, 1), 4: (100, 1), 8: (100, 1), 16: (100, 10), 32: (1000, 10)}


def test_the_courier_reports_them_while_the_run_goes_on(simulated):
    harness = CLIENT + "import time\nfor _ in range(37): call(b'x')\ntime.sleep(60)"
    seen = []

    def meanwhile(process):
        plane = Home(simulated.home).plane

        def counted():
            report = plane.status_cache.read(1)[0]
            return report and report.traffic and report.traffic.answered >= 10 and report.traffic

        seen.append(until(counted))
        Home(simulated.home).view.cancel(1)

    ran = simulated.run(simulated.plan(harness_program=harness), meanwhile)
    assert (seen[0].sent, seen[0].answered, ran.result["calls"]["answered"]) == (10, 10, 37)
