"""What the runner and the relay keep from an evaluator, once an offered model's key is out.

Each control takes the guard out, and finds what it had kept back.
"""

import io
import json
import tarfile
from contextlib import closing

import pytest

from heldout import statements
from heldout.config import planfile
from heldout.crypto import age
from heldout.formats.offer import Offer
from heldout.formats.record import Member
from heldout.verdict import conditions
from heldout_app.evaluator import artifacts, pin_plan
from heldout_app.home.home import Home
from heldout_app.progress import silent
from heldout_control.keys import broker
from offer_rig import Offered
from office import changed, keys_given
from relay_rig import STATUS, Model, Relay
from rig import CLIENT, Desk

SEALED_ARGUMENT = "--a-sealed-argument"
HARNESS = f"""{CLIENT}
import shutil
call(b"x")
if os.path.exists("/lent/weights/w.txt"):
    shutil.copy("/lent/weights/w.txt", "/out/taken")
score(1)
"""
# Changes to the simulated node's own code.
LENDS_THE_WEIGHTS = """
from dataclasses import replace
from heldout_simulate.runtime import Namespaces
def start(runtime, sandbox, *more, start=Namespaces.start, **named):
    if sandbox.name == "harness":
        lent = (sandbox.folder.with_name("model") / "inputs", "/lent", False)
        sandbox = replace(sandbox, binds=[*sandbox.binds, lent])
    return start(runtime, sandbox, *more, **named)
Namespaces.start = start
"""
CHECKS_NO_CONFINEMENT = """
from heldout_node.runner import offered
offered.check_confinement = lambda *_: None
"""
SHARES_EVERY_LOG = """
from heldout_node.runner import offered
offered.shared_out = lambda terms, start_log, logs, **_: (start_log, logs)
"""
RECORDS_EVERY_PROCESS = """
from heldout_node.runner.containers import Parts
Parts.in_the_open = Parts.running
"""
FAILS_AT_A_TICK = """
from heldout_node.runner.traffic import Ticker
Ticker.tick = None
"""


class Bench:
    """An offer that lists one harness, and runs of it that are driven in-process."""

    def __init__(self, desk, **terms):
        image, self.home = str(desk.image(HARNESS)), Home(desk.home)
        model = {"command": ["/app/run", SEALED_ARGUMENT]}
        self.offered = Offered(desk, model=model, harnesses=[image], **terms)
        self.weights = self.offered.weights_canary.encode()
        metrics = {"accuracy": {"min": 0, "max": 1}}
        typed = planfile.read(self.offered.plan(harness={"image": image}, metrics=metrics))
        resolved = pin_plan.resolve(self.home, typed, desk.folder, silent)
        artifacts.stage(self.home, resolved.sources, silent)
        self.plan = resolved.plan

    def run(self):
        """Returns the record's summary, and all that the evaluator can read, by name."""
        home, sequence = self.home, self.home.next_sequence(self.plan.terms)
        plan = changed(
            self.plan, sealed=self.plan.sealed, nonce=f"{sequence:032}", sequence=sequence
        )
        number = home.plane.admit(statements.sign(home.key("evaluator"), plan))
        home.courier(number).follow(lambda words: None)
        members = home.view.bundle(number)
        packed = age.decrypt(home.results_identity, members.pop(Member.RESULTS).read_bytes())
        with tarfile.open(fileobj=io.BytesIO(packed)) as results:
            members |= {m.name: results.extractfile(m).read() for m in results if m.isfile()}
        return home.plane.runs.record(home.plane.runs.get(number)).summary, members


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(Desk(tmp_path_factory.mktemp("offer-on-the-node")))


@pytest.fixture(scope="module")
def readable(bench):
    summary, readable = bench.run()
    assert summary.outcome == "succeeded", summary
    return readable


def holding(secret, readable):
    return {name for name, data in readable.items() if secret in data}


def test_the_models_log_stays_from_the_evaluator(bench, readable, change_node):
    assert holding(bench.weights, readable) == set()
    change_node(SHARES_EVERY_LOG)
    assert holding(bench.weights, bench.run()[1]) == {Member.START_LOG, "logs/model.log"}


def test_the_execution_record_leaves_out_the_models_processes(bench, readable, change_node):
    assert holding(SEALED_ARGUMENT.encode(), readable) == set()
    assert json.loads(readable["execution.json"])["checks"]
    change_node(RECORDS_EVERY_PROCESS)
    assert holding(SEALED_ARGUMENT.encode(), bench.run()[1]) == {"execution.json"}


def test_the_runner_stops_a_badly_confined_harness_whatever_the_datas_broker_says(
    bench, change_node, monkeypatch
):
    def only_for_the_provider(case):
        if isinstance(case.terms, Offer):
            conditions.check_all(case)

    monkeypatch.setattr(broker, "check_all", only_for_the_provider)
    spent = keys_given(bench.home, bench.plan.terms)
    change_node(LENDS_THE_WEIGHTS)
    summary, readable = bench.run()
    assert summary.reason == "sandbox-mismatch" and summary.wipe.clean
    assert "the harness has a mount that the plan lacks" in summary.detail
    assert holding(bench.weights, readable) == set()
    assert keys_given(bench.home, bench.plan.terms) == spent
    change_node(LENDS_THE_WEIGHTS, CHECKS_NO_CONFINEMENT)
    assert holding(bench.weights, bench.run()[1]) == {"out/taken"}


def test_with_only_metrics_the_harness_has_no_live_counts_to_move(bench, change_node, simulated):
    change_node(FAILS_AT_A_TICK)
    assert Bench(simulated, results="metrics").run()[0].outcome == "succeeded"
    assert bench.run()[0].reason == "runner-error"


def pieces_read(**limits):
    """How many of ten pieces a harness gets from a server that hands out its weights."""
    piece = b"w" * 1000
    with (
        closing(Model(STATUS + b"Content-Length: 1000\r\n\r\n" + piece)) as model,
        closing(Relay(model.port, **limits)) as relay,
    ):
        assert relay.event() == {"event": "ready"}
        return [relay.client().call() for _ in range(10)].count((200, piece))


@pytest.mark.parametrize("limit", [{"calls": 3}, {"reply_bytes": 4000}], ids=["calls", "bytes"])
def test_the_relay_passes_nothing_past_a_limit(limit):
    assert (pieces_read(**limit), pieces_read()) == (3, 10)
