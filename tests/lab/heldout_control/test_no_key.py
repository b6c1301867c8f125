"""Whole runs that must get no key or no success, most of them on real Slurm and Apptainer."""

import functools
import json
import sys

import pytest

from heldout import spool
from heldout_app.home.home import Home
from heldout_simulate.lab import layout
from no_key_rig import HELD, Bench, assert_ended
from office import Office, keys_given
from rig import CLIENT, SERVE, Lab, predicate, until

OTHER_JOB = "SLURM_JOB_ID=999 /usr/local/lib/heldout/bin/prolog"


@pytest.fixture
def bench(tmp_path, lab):
    return Bench(tmp_path, lab)


@pytest.fixture
def own(tmp_path):
    with Lab(tmp_path / "home") as lab:
        yield Bench(tmp_path, lab)


def test_a_run_past_max_runs_is_refused_at_the_gate(simulated):
    plan = simulated.plan(sealed=simulated.seal("--max-runs", "1"))
    assert simulated.run(plan).ending == (0, "succeeded", None)
    ran = simulated.run(plan)
    assert_ended(simulated, ran, "refused", "max-runs-reached", keys=1)
    assert (ran.record["admitted"], ran.record["job"]) == (False, None)


def test_a_run_admitted_before_the_last_release_is_refused_by_the_broker(simulated):
    office = Office(simulated, sealed=simulated.seal("--max-runs", "1"))
    office.stage()
    numbers = [office.admit(office.fresh()) for _ in range(2)]
    for number in numbers:
        office.home.courier(number).follow(lambda words: None)
    endings = [office.ending(number) for number in numbers]
    assert endings == [("succeeded", None), ("refused", "max-runs-reached")]
    assert "denied" in office.plane.runs.get(2)
    assert office.plane.runs.record(office.plane.runs.get(2)).summary.wipe.clean
    assert keys_given(office.home, office.plan.terms) == (1, 1)


@pytest.mark.parametrize("reason", ["image-mismatch", "ciphertext-mismatch"])
def test_a_blob_swapped_in_the_spool_gets_no_key_and_is_staged_anew(simulated, reason):
    office = Office(simulated)
    office.stage()
    plan, blob = office.plan, functools.partial(spool.blob, office.home.path / "spool")
    if reason == "image-mismatch":
        swapped, other = blob(plan.model.image.digest), blob(plan.harness.image.digest)
    else:
        swapped, other = blob(plan.ciphertext), simulated.seal(text="another")
    swapped.write_bytes(other.read_bytes())
    for ending, keys in [(("refused", reason), 0), (("succeeded", None), 1)]:
        number = office.admit(office.fresh())
        office.home.courier(number).follow(lambda words: None)
        assert office.ending(number) == ending
        assert keys_given(office.home, plan.terms) == (keys, keys)
        office.stage()


def test_harness_network_node_against_the_terms_gets_no_job(bench):
    ran = bench.run(bench.echo(harness={"network": "node"}))
    assert_ended(bench, ran, "refused", "network-not-allowed")
    assert ran.record["job"] is None


def test_where_the_terms_allow_it_the_harness_has_the_network_and_the_model_has_none(bench):
    reach = f"""
import errno, socket
def reach():
    with socket.socket() as link:
        link.settimeout(5)
        error = link.connect_ex(("{layout.LOGIN_ADDRESS}", {layout.PROBE_TCP_PORT}))
    return errno.errorcode.get(error, "connected")
"""
    model = reach + "def reply(body): return reach().encode()\n" + SERVE
    harness = reach + CLIENT + "seen = [reach(), call(b'x')[1].decode()]\n"
    harness += "pathlib.Path('/out/seen').write_text(json.dumps(seen))\nscore(1)"
    sealed = bench.seal("--allow", "node-network")
    ran = bench.run(bench.plan(model, harness, sealed, harness={"network": "node"}))
    status, verdict = bench.verify(ran.bundle)
    assert (status, verdict["verified"], verdict["level"]) == (0, True, "centre"), ran.stderr
    seen = json.loads((bench.open(ran.bundle) / "out/seen").read_text())
    assert seen == ["connected", "ENETUNREACH"]


def test_a_job_that_slurm_calls_shared_gets_no_key(own):
    own.edit_site(lambda site: site["slurm"].update(partition="forced"))
    for node in (None, *layout.NODES):
        own.lab.sh("""sed -i 's/"heldout",/"forced",/' /etc/heldout/policy.toml""", node)
    ran = own.run(own.echo())
    assert_ended(own, ran, "refused", "node-shared")
    assert (ran.record["job"]["partition"], ran.record["job"]["exclusive"]) == ("forced", False)
    assert "the scheduler says" in ran.stderr


def test_a_job_already_on_the_node_means_no_key_whatever_slurm_says(own):
    for node in layout.NODES:
        own.lab.sh(OTHER_JOB, node)
    ran = own.run(own.echo())
    assert_ended(own, ran, "refused", "node-shared")
    assert ran.record["job"]["exclusive"]
    assert predicate(ran.bundle, "prolog.json")["other_jobs"] == ["999"]


@pytest.mark.parametrize(
    ("role", "outcome", "keys"), [("model", "refused", 0), ("harness", "failed", 1)]
)
def test_a_job_that_comes_and_goes_beside_ours_is_seen(bench, role, outcome, keys):
    ran = bench.run_held(role, f"{OTHER_JOB}; {OTHER_JOB.replace('prolog', 'epilog')}")
    assert_ended(bench, ran, outcome, "node-shared", keys)
    assert "the node saw job 999" in ran.stderr
    assert ran.record["job"]["exclusive"]
    assert predicate(ran.bundle, "prolog.json")["other_jobs"] == []


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("rm /etc/heldout/node.key", "no-receipt"),
        ("setsid sleep 600 >/dev/null 2>&1 &", "wipe-failed"),  # its working folder holds the mount
    ],
)
def test_a_failed_epilog_gives_no_success_and_drains_the_node(own, script, reason):
    ran = own.run_held("harness", script)
    assert_ended(own, ran, "failed", reason, keys=1)
    job = ran.record["job"]
    assert (job["state"], job["exit_code"]) == ("COMPLETED", "0:0")
    assert predicate(ran.bundle, "run.json")["metrics"] == {"accuracy": 1}
    until(lambda: own.lab.sh(f"sinfo --noheader --nodes={own.node} --format=%T") == "drained")
    if reason == "wipe-failed":
        receipt = predicate(ran.bundle, "receipt.json")
        assert (receipt["files_overwritten"], receipt["unmounted"]) == (True, False)


def test_a_job_that_sbatch_rejects_is_recorded_in_slurms_words(bench):
    ran = bench.run(bench.echo(resources={"gpus": 1}))
    assert_ended(bench, ran, "failed", "submit-failed")
    assert "Invalid generic resource" in ran.stderr


def test_cancelling_a_running_job_wipes_the_node(bench):
    def cancel(process):
        bench.node, _ = bench.held("harness")
        number = Home(bench.home).plane.ledger.db.one("SELECT max(run) FROM runs")
        assert bench.heldout("cancel", number).returncode == 0

    ran = bench.run(bench.echo(harness=HELD), cancel)
    assert_ended(bench, ran, "failed", "cancelled", keys=1)
    assert ran.record["job"]["state"] == "CANCELLED"
    assert ran.record["summary"]["wipe"]["clean"]
    assert bench.lab.sh("ls /run/heldout/runs", bench.node) == ""


def cancel(own):
    assert own.heldout("cancel", 1).returncode == 0


def pass_the_deadline(own):
    script = (
        "import sys, time; from pathlib import Path; from heldout_app.home.home import Home; "
        "h = Home(Path(sys.argv[1])); late = time.time() + h.site.queue_seconds + 1; "
        "time.time = lambda: late; h.courier(1).step()"
    )
    own.lab.sh(f"{sys.executable} -c '{script}' {own.home}")


def forget(own):
    pid = own.lab.sh("cat /run/lab/pids/slurmctld.pid")
    own.lab.sh(f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done; slurmctld -c")


@pytest.mark.parametrize(
    ("event", "reason", "state"),
    [
        (cancel, "cancelled", "CANCELLED"),
        (pass_the_deadline, "queue-timeout", "CANCELLED"),
        (forget, "job-lost", "UNKNOWN"),
    ],
)
def test_a_job_that_never_starts_gets_a_record_and_leaves_the_queue(own, event, reason, state):
    own.lab.sh("scontrol update PartitionName=heldout State=DOWN")

    def meanwhile(process):
        own.await_queued()
        event(own)

    ran = own.run(own.echo(), meanwhile)
    assert_ended(own, ran, "failed", reason)
    assert (ran.record["job"]["state"], ran.result["level"]) == (state, None)
    assert own.lab.sh("squeue --noheader") == ""
