"""A machine that sleeps, or a clock that steps, ends no run and spends no release."""

import pytest

from courier_rig import Crash, Trip, raising
from heldout.formats.record import Member
from heldout_control.courier import job_seconds
from heldout_control.courier.run_driver import GRACE_SECONDS
from heldout_control.scheduler.base import Status
from office import Office, changed
from rig import Desk, until

SUCCESS = ("succeeded", None, 1)
NIGHT = 10 * 3600
DOWN = raising(OSError("down"))


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return Office(Desk(tmp_path_factory.mktemp("clocks")))


@pytest.fixture
def trip(office):
    trip = Trip(office)
    trip.poll_seconds = 15
    yield trip
    trip.clear_up()


def withhold_key(trip):
    """The job runs on until `del trip.plane.request_key`."""
    trip.plane.request_key = lambda number, members: None
    trip.await_request()
    trip.step()


def test_a_job_that_ends_while_the_couriers_machine_sleeps_succeeds(trip):
    trip.reach("released")
    trip.await_end()
    trip.sleep(NIGHT)
    assert trip.finish() == SUCCESS


@pytest.mark.parametrize("new_courier", [False, True])
def test_a_running_job_outlives_a_step_of_the_clock_and_gets_its_key(trip, new_courier):
    withhold_key(trip)
    if new_courier:
        trip.courier()
    trip.sleep(NIGHT)
    trip.outlast_grace()
    del trip.plane.request_key
    assert trip.finish() == SUCCESS


def test_a_job_that_the_scheduler_lets_run_is_ended_once_it_was_watched_for_its_limit(trip):
    withhold_key(trip)
    trip.watch(job_seconds(trip.plan))
    assert trip.run.stop is None
    trip.outlast_grace()
    assert trip.finish() == ("failed", "job-timeout", 0)


@pytest.mark.parametrize("seen_to_end", [False, True])
def test_a_courier_that_wakes_without_its_network_waits_for_it(trip, seen_to_end):
    trip.reach("released")
    trip.await_end()
    trip.transport.sizes = DOWN
    if seen_to_end:
        trip.step()
    trip.observe = DOWN
    trip.sleep(NIGHT)
    trip.watch(job_seconds(trip.plan) + 3 * GRACE_SECONDS)
    del trip.observe, trip.transport.sizes
    assert trip.finish() == SUCCESS


def test_a_run_at_a_site_that_is_gone_can_be_cancelled_and_sleep_does_not_hasten_that(trip):
    trip.reach("released")
    trip.await_end()
    trip.observe = trip.transport.sizes = DOWN
    trip.home.view.cancel(trip.number)
    trip.watch(GRACE_SECONDS + 300)
    trip.ahead += NIGHT
    trip.step(NIGHT)  # a process that was stopped finds both clocks moved
    assert "recorded" not in trip.run
    trip.watch(2 * GRACE_SECONDS)
    assert (trip.record.stop.reason, trip.record.summary.reason) == ("cancelled", "no-receipt")


def test_a_cancelled_job_that_ends_during_a_sleep_is_recorded_as_it_ended(trip):
    withhold_key(trip)
    trip.home.view.cancel(trip.number)
    trip.step()
    trip.await_end()
    trip.sleep(NIGHT)
    assert trip.finish() == ("failed", "cancelled", 0)
    assert trip.record.job.state == "CANCELLED"


def keep_pending(trip):
    """Shows the job as queued until `del trip.describe`."""
    describe = trip.describe
    trip.set_site(queue_seconds=3600)
    trip.describe = lambda job, nonce: changed(describe(job, nonce), state="PENDING", node=None)
    trip.reach("submitted")


def test_a_job_that_starts_during_a_sleep_is_not_past_its_queue_deadline(trip):
    keep_pending(trip)
    del trip.describe
    trip.sleep(NIGHT)
    assert trip.finish() == SUCCESS


def test_a_job_that_is_still_queued_at_its_deadline_ends_only_on_a_fresh_answer(trip):
    keep_pending(trip)
    trip.ahead = trip.run.first.time + 3595 - trip.plane.work().now
    trip.step()
    trip.ahead += 8
    trip.step(1)
    assert trip.run.stop is None
    trip.step()
    assert trip.run.stop.reason == "queue-timeout"


def test_a_job_that_the_spool_shows_as_started_is_not_past_its_queue_deadline(trip):
    keep_pending(trip)
    until((trip.run_folder / Member.PROLOG).exists)
    trip.observe = DOWN
    trip.outlast_grace()
    trip.sleep(NIGHT)
    trip.step()
    del trip.observe, trip.describe
    assert trip.finish() == SUCCESS


def test_a_deadline_is_kept_when_the_spools_pauses_miss_the_schedulers_rounds(trip):
    trip.poll_seconds = 30
    withhold_key(trip)
    trip.step(15)
    trip.cancel = lambda nonce: None
    trip.transport.sizes = DOWN
    trip.home.view.cancel(trip.number)
    for _ in range(3 * GRACE_SECONDS // 15):
        trip.ahead += 15
        trip.step(15)
    del trip.cancel
    trip.cancel(trip.plan.nonce)
    assert "recorded" in trip.run


def test_a_step_of_the_clock_does_not_end_the_search_for_a_job(trip):
    trip.after = raising(Crash())
    with pytest.raises(Crash):
        trip.step()
    trip.observe = lambda nonces: {}  # a busy controller has not queued it yet
    trip.courier().step()
    trip.ahead += NIGHT
    assert (trip.step(15), trip.run.stop) == ("looking for the job", None)
    del trip.observe
    assert trip.finish() == SUCCESS


def test_sleep_does_not_use_up_the_patience_for_a_late_receipt(trip):
    trip.set_site(receipt_seconds=90)
    trip.reach("released")
    trip.await_end()
    receipt = trip.run_folder / Member.RECEIPT
    hidden = receipt.rename(receipt.with_suffix(".late"))
    trip.says("the wipe receipt")
    trip.sleep(NIGHT)
    assert "recorded" not in trip.run
    hidden.rename(receipt)
    assert trip.finish() == SUCCESS


def test_a_courier_that_wakes_asks_no_key_for_a_job_whose_node_died(trip):
    withhold_key(trip)
    del trip.plane.request_key
    describe = trip.describe
    trip.observe = lambda nonces: {n: Status(trip.run.job.id, "NODE_FAIL", "") for n in nonces}
    trip.describe = lambda job, nonce: changed(describe(job, nonce), state="NODE_FAIL")
    trip.sleep(300)
    trip.cancel(trip.plan.nonce)
    trip.await_end()
    assert trip.finish() == ("failed", "node-failed", 0)
