"""Runs that end badly: each has its reason, a signed record that verifies, and a clean wipe."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout.errors import ReasonError
from heldout.formats.plan import Limits, Metric
from heldout_app.home.home import Home
from heldout_node.runner import outputs
from rig import CLIENT, SERVE, until

SLEEPER = "#!/bin/sh\nexec sleep 600\n"


def assert_recorded(desk, ran, reason, outcome="failed"):
    assert ran.ending == (3, outcome, reason), ran.stderr
    assert ran.result["metrics"] == {}
    assert reason in ran.stderr
    status, verdict = desk.verify(ran.bundle)
    assert (status, verdict["verified"], verdict["outcome"]) == (3, True, outcome)
    assert (verdict["level"], verdict["metrics"]) == (desk.level, {})
    assert ran.record["summary"]["wipe"]["clean"]
    if desk.lab:
        mounts = desk.lab.sh("cat /proc/self/mounts", node=ran.record["job"]["node"])
        assert "/run/heldout/runs/" not in mounts


def test_a_model_that_never_listens_gets_no_key(anywhere):
    ran = anywhere.run(anywhere.plan(SLEEPER, model={"startup_seconds": 1}))
    assert_recorded(anywhere, ran, "model-never-listened")
    assert "release.json" not in ran.members


def test_a_model_that_exits_is_quoted_and_gets_no_key(simulated):
    ran = simulated.run(simulated.plan("#!/bin/sh\necho no weights >&2\nexit 7\n"))
    assert_recorded(simulated, ran, "model-exited")
    assert "no weights" in ran.stderr
    assert "release.json" not in ran.members


def test_a_model_that_dies_in_a_call_is_blamed(simulated):
    ran = simulated.run(
        simulated.plan(
            "def reply(body): os._exit(9)\n" + SERVE, CLIENT + "assert call(b'x')[0] == 200"
        )
    )
    assert_recorded(simulated, ran, "model-crashed")


def test_a_crashed_harness_gives_no_score_and_its_log_stays_sealed(anywhere):
    harness = CLIENT + "score(1)\nraise SystemExit(open('/data/items.txt').read())"
    plan = anywhere.plan(harness_program=harness, sealed=anywhere.seal(text="a private item"))
    ran = anywhere.run(plan)
    assert_recorded(anywhere, ran, "harness-crashed")
    assert "a private item" not in ran.stderr + str(ran.result) + str(ran.record)
    assert "a private item" in (anywhere.open(ran.bundle) / "logs" / "harness.log").read_text()


def test_a_hung_harness_is_ended_even_if_it_ignores_signals(anywhere):
    harness = "#!/bin/sh\ntrap '' TERM INT HUP\necho '{\"accuracy\": 1}' >/out/metrics.json\n"
    ran = anywhere.run(anywhere.plan(harness_program=harness + "sleep 600", limits={"seconds": 1}))
    assert_recorded(anywhere, ran, "harness-timeout")


@pytest.mark.parametrize(
    ("harness", "reason"),
    [("#!/bin/sh\n", "metrics-missing"), (CLIENT + "score(1.00001)", "metrics-out-of-range")],
    ids=["none", "out-of-range"],
)
def test_exit_0_with_a_bad_metric_is_no_success(simulated, harness, reason):
    assert_recorded(simulated, simulated.run(simulated.plan(harness_program=harness)), reason)


def test_a_ciphertext_changed_at_the_site_gets_no_key_and_is_copied_again(simulated):
    sealed = simulated.seal()
    plan = simulated.plan(sealed=sealed)
    assert simulated.run(plan).status == 0
    data = sealed.read_bytes()
    spooled = (path for path in (simulated.home / "spool").rglob("*") if path.is_file())
    (copy,) = (path for path in spooled if path.read_bytes() == data)
    copy.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    ran = simulated.run(plan)
    assert_recorded(simulated, ran, "ciphertext-mismatch", "refused")
    assert "release.json" not in ran.members
    assert simulated.run(plan).status == 0


def interrupt(desk, plan):
    """Start run 1, and press Ctrl-C once it has the key."""
    ledger = Home(desk.home).plane.ledger
    # In a shell's background SIGINT is ignored, and children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = desk.start("run", plan)
    signal.signal(signal.SIGINT, before)
    until(lambda: any(entry.event.kind == "released" for entry in ledger.entries(1)))
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130, errors
    assert "heldout wait 1" in errors
    assert not list(desk.folder.glob("*.zip"))


def test_wait_picks_up_a_run_after_ctrl_c(simulated):
    harness = CLIENT + "import time\ntime.sleep(2)\nscore(0.5)"
    interrupt(simulated, simulated.plan(harness_program=harness))
    done = simulated.heldout("wait", 1, "--json")
    assert (done.returncode, json.loads(done.stdout)["metrics"]) == (0, {"accuracy": 0.5})
    # Cancelling comes too late to change a record.
    late = simulated.heldout("cancel", 1, "--bundle", "late.zip", "--json")
    assert json.loads(late.stdout)["outcome"] == "succeeded"
    assert simulated.verify("run-1.zip")[0] == 0


def test_cancel_wipes_and_records(simulated):
    interrupt(simulated, simulated.plan(harness_program=SLEEPER))
    done = simulated.heldout("cancel", 1, "--json")
    assert (done.returncode, json.loads(done.stdout)["reason"]) == (0, "cancelled")
    status, verdict = simulated.verify("run-1.zip")
    assert (status, verdict["verified"], verdict["outcome"]) == (3, True, "failed")
    assert (
        Home(simulated.home)
        .plane.runs.record(Home(simulated.home).plane.runs.get(1))
        .summary.wipe.clean
    )


def test_two_runs_at_once_keep_their_own_results(simulated):
    sealed = simulated.seal()
    plans = [
        simulated.plan(harness_program=CLIENT + f"score({score})", sealed=sealed)
        for score in (0.25, 0.75)
    ]

    def run(plan):
        done = simulated.heldout("run", plan, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, plans))
    assert {result["run"] for result in results} == {1, 2}
    scores = [simulated.verify(result["bundle"])[1]["metrics"]["accuracy"] for result in results]
    assert scores == [0.25, 0.75]


def metrics_of(folder, content):
    (folder / "metrics.json").write_bytes(content)
    declared = {"a": Metric(min=0, max=1, decimals=2)}
    return outputs.read_metrics(outputs.collect(folder, Limits()), declared)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(b"0", "0.0"), (b"1", "1.0"), (b"0.666", "0.67"), (b"-0.0", "0.0"), (b"5e-1", "0.5")],
)
def test_a_metric_within_its_inclusive_range_is_rounded(tmp_path, value, expected):
    assert repr(metrics_of(tmp_path, b'{"a": %s}\n' % value)["a"]) == expected


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"{}", "metrics-missing"),
        (b'{"a": 1, "b": 1}', "metrics-undeclared"),
        (b'{"a": "0.5"}', "metrics-invalid"),
        (b'{"a": null}', "metrics-invalid"),
        (b'{"a": [0.5]}', "metrics-invalid"),
        (b'{"a": true}', "metrics-invalid"),
        (b'{"a": NaN}', "metrics-invalid"),
        (b'{"a": -Infinity}', "metrics-invalid"),
        (b'{"a": 1e999}', "metrics-invalid"),
        (b'{"a": 0, "a": 1}', "metrics-invalid"),
        (b"[0.5]", "metrics-invalid"),
        (b'{"a": 0.', "metrics-invalid"),
        (b"", "metrics-invalid"),
        (b"\xff", "metrics-invalid"),
        pytest.param(b"[" * 60_000, "metrics-invalid", id="deep"),
        pytest.param(b'{"a": 1}' + b" " * 300_000, "metrics-invalid", id="large"),
        (b'{"a": 1.001}', "metrics-out-of-range"),
        (b'{"a": -0.001}', "metrics-out-of-range"),
        pytest.param(b'{"a": 1%s}' % (b"0" * 400), "metrics-out-of-range", id="past-any-float"),
    ],
)
def test_a_bad_metric_names_its_reason(tmp_path, content, reason):
    with pytest.raises(ReasonError) as caught:
        metrics_of(tmp_path, content)
    assert caught.value.code == reason
