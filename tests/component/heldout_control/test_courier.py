"""The courier, stopped at each step: a spool that lies, deadlines, takeovers and sbatch's line."""

import base64
import shutil
from pathlib import Path, PurePosixPath

import pytest

from courier_rig import Crash, Trip, raising
from heldout.formats.exchange import DATA_KEY
from heldout.formats.plan import Resources
from heldout.formats.record import Member, Stop
from heldout_control.courier import job_seconds
from heldout_control.scheduler.base import JobRequest, Rejected
from heldout_control.scheduler.slurm_cli import SlurmCommands
from heldout_control.site import Site, SlurmSettings
from heldout_control.transport.base import Local
from office import Office, changed
from rig import ECHO_MODEL, Desk, until


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    model = "print('loading', flush=True)\n" + ECHO_MODEL
    return Office(Desk(tmp_path_factory.mktemp("courier")), model_program=model)


@pytest.fixture
def trip(office):
    return Trip(office)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (Member.CERTIFICATE, flip),
        (Member.PROLOG, cut),
        (Member.POLICY, flip),
        (Member.REQUEST, flip),
        (Member.REQUEST, empty),
    ],
)
def test_a_message_damaged_before_the_key_gets_no_key(trip, name, damage):
    trip.await_request()
    damage(trip.run_folder / name)
    assert trip.finish() == ("refused", "bad-key-request", 0)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        (Member.RUN, flip, "evidence-damaged"),
        (Member.RUN, Path.unlink, "evidence-damaged"),
        (Member.RESULTS, cut, "evidence-damaged"),
        (Member.RESULTS, Path.unlink, "evidence-damaged"),
        (Member.START_LOG, flip, "evidence-damaged"),
        (Member.START_LOG, empty, "evidence-damaged"),
        (Member.RECEIPT, cut, "no-receipt"),
        (Member.RECEIPT, Path.unlink, "no-receipt"),
    ],
)
def test_a_message_damaged_after_the_key_gives_no_success(trip, name, damage, reason):
    trip.reach("released")
    trip.await_end()
    damage(trip.run_folder / name)
    assert trip.finish() == ("failed", reason, 1)


def test_a_plan_cut_in_the_spool_gets_no_key(trip):
    trip.before = lambda: cut(trip.run_folder / Member.PLAN)
    assert trip.finish() == ("failed", "spool-error", 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"wrapped_key": base64.b64encode(b"another key").decode()}, "spool-error"),
        ({"statement": "another release"}, "evidence-damaged"),
    ],
)
def test_a_changed_answer_gives_no_success(trip, change, reason):
    trip.await_request()
    members = {name: (trip.run_folder / name).read_bytes() for name in Member.FOR_KEY}
    answer = changed(trip.plane.request_key(trip.number, members), **change)
    (trip.run_folder / DATA_KEY.answer).write_bytes(answer.encode())
    trip.await_end()
    assert trip.finish() == ("failed", reason, 1)


def test_a_new_courier_at_every_step_submits_once_and_gets_one_key(trip):
    until(lambda: trip.courier().step() and "recorded" in trip.run)
    assert (trip.finish(), trip.submissions) == (("succeeded", None, 1), 1)
    assert not trip.run_folder.exists()


def test_a_courier_that_takes_over_finds_the_submitted_job(trip):
    trip.after = raising(Crash())
    with pytest.raises(Crash):
        trip.step()
    trip.courier()
    assert list(trip.run.events) == ["admitted", "submitting"]
    assert (trip.finish(), trip.submissions) == (("succeeded", None, 1), 1)


def test_a_courier_that_takes_over_never_submits_even_if_nobody_did(trip):
    trip.before = raising(Crash())
    with pytest.raises(Crash):
        trip.courier().step()
    trip.before = lambda: None
    assert trip.courier().step() == "looking for the job"
    trip.ahead = 200
    assert (trip.finish(), trip.submissions) == (("failed", "submit-failed", 0), 0)


def test_a_job_queued_despite_an_error_is_followed(trip):
    trip.after = raising(Rejected("socket timed out"))
    assert (trip.finish(), trip.submissions) == (("succeeded", None, 1), 1)


def test_a_run_cancelled_before_submission_submits_nothing(trip):
    trip.plane.note(trip.number, "stopping", stop=Stop(reason="cancelled"))
    assert (trip.finish(), trip.submissions) == (("failed", "cancelled", 0), 0)


def test_a_job_forgotten_after_its_end_is_judged_on_the_nodes_evidence(trip):
    trip.reach("released")
    trip.await_end()
    shutil.rmtree(trip.job)
    assert trip.finish() == ("succeeded", None, 1)
    job = trip.record.job
    assert (job.state, job.exit_code) == ("UNKNOWN", None)


def test_a_job_past_its_time_limit_is_ended_and_wiped(trip):
    trip.reach("started")
    until((trip.run_folder / Member.PROLOG).exists)
    trip.observe = raising(OSError("the controller is down"))
    trip.plane.request_key = lambda number, members: None
    assert "the controller is down" in trip.watch(job_seconds(trip.plan) + 700)
    del trip.observe
    assert trip.finish() == ("failed", "job-timeout", 0)
    assert trip.record.summary.wipe.clean


@pytest.mark.parametrize("claimed", [False, True])
def test_a_site_that_never_answers_gets_a_record_at_the_deadline(trip, claimed):
    if claimed:
        trip.before = raising(TimeoutError("no answer"))
        trip.step()
    trip.observe = raising(TimeoutError("no answer"))
    assert "no answer" in trip.outlast_grace()
    trip.ahead = trip.plane.site.queue_seconds - 60
    trip.step()
    assert (trip.run.stop, "submitting" in trip.run) == (None, claimed)
    trip.ahead += 120
    trip.step()
    trip.outlast_grace()
    assert trip.finish() == ("failed", "queue-timeout", 0)


def test_a_job_found_running_is_not_past_its_queue_deadline(trip):
    trip.set_site(queue_seconds=60)
    trip.reach("submitting")
    trip.ahead = 120
    assert trip.finish() == ("succeeded", None, 1)


def test_a_spool_that_fails_for_a_moment_costs_no_evidence(trip):
    trip.await_request()
    for event in ("released", "recorded"):
        trip.transport.read = raising(OSError("stale file handle"))
        assert "stale file handle" in trip.step()
        del trip.transport.read
        trip.reach(event)
        trip.await_end()
    assert trip.finish() == ("succeeded", None, 1)


def test_a_spool_that_fails_for_good_still_gives_a_record(trip):
    trip.reach("released")
    trip.await_end()
    trip.transport.read = raising(OSError("stale file handle"))
    trip.ahead = job_seconds(trip.plan) + 700
    trip.outlast_grace()
    trip.outlast_grace()
    assert trip.finish() == ("failed", "no-receipt", 1)


def sbatch(resources, **settings):
    request = JobRequest("ab" * 16, 61, resources, PurePosixPath("/spool/100%j/job.log"), True)
    return SlurmCommands(Local(), SlurmSettings(partition="heldout", **settings)).sbatch(request)


def test_sbatch_asks_for_one_whole_node_once_and_for_nothing_else():
    assert sbatch(Resources()) == [
        "sbatch",
        "--parsable",
        "--exclusive",
        "--nodes=1",
        "--no-requeue",
        "--export=NIL",
        "--chdir=/",
        "--partition=heldout",
        f"--job-name=heldout-{'ab' * 16}",
        f"--comment=heldout:{'ab' * 16}",
        "--time=2",
        "--output=/spool/100%%j/job.log",
        "--mem=0",
    ]
    assert "--mem=0" not in sbatch(Resources(), whole_memory=False)


def test_sbatch_gets_the_plans_resources_and_our_options_override_the_sites():
    line = sbatch(Resources(cpus=4, memory=2**30 + 1, gpus=2), options=["--account=a", "--requeue"])
    assert line[1:3] == ["--account=a", "--requeue"]
    assert line[3:] == [
        *sbatch(Resources())[1:-1],
        "--cpus-per-task=4",
        "--mem=1025M",
        "--gres=gpu:2",
    ]


@pytest.mark.parametrize(
    ("options", "resources", "cpus"),
    [
        (["--mem-per-cpu=1G"], {}, None),
        (["--mem-per-cpu=1G"], {"memory": 2**31 + 1}, 3),
        (["--mem-per-cpu=1G"], {"memory": 2**31, "cpus": 8}, 8),
        (["--mem-per-cpu", "512"], {"memory": 2**31}, 4),
        (["--mem-per-cpu=1", "--mem-per-cpu=1048576kb"], {"memory": 2**31}, 2),
        (["--mem-per-cpu=0"], {"memory": 2**31}, None),
    ],
)
def test_a_site_with_mem_per_cpu_gets_no_mem_and_cpus_enough(options, resources, cpus):
    plain = sbatch(Resources(cpus=cpus), whole_memory=False)
    assert sbatch(Resources(**resources), options=options) == ["sbatch", *options, *plain[1:]]


def test_the_first_release_is_not_shown_an_option_that_its_pyslurm_driver_refuses():
    for driver, shown in (("pyslurm", 1), ("commands", 2)):
        options = ["--qos=a", "--mem-per-cpu=1G"]
        slurm = SlurmSettings(partition="p", driver=driver, options=options)
        site = Site(version=1, name="s", kind="centre", spool="/s", policy="p", slurm=slurm)
        assert site.for_first_release()["slurm"]["options"] == options[:shown]


def test_results_that_cannot_be_stored_still_leave_a_signed_statement(trip):
    trip.before = (trip.run_folder / Member.RESULTS).mkdir
    assert trip.finish() == ("failed", "spool-error", 1)
