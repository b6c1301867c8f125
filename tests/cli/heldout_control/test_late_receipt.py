"""How long the courier waits for the wipe receipt of a run whose key was released."""

import errno

import pytest

from courier_rig import Trip, raising
from heldout.formats.record import Member
from office import Office, changed
from rig import until
from storage_rig import Person

SUCCESS, NO_RECEIPT = ("succeeded", None, 1), ("failed", "no-receipt", 1)
FULL = raising(OSError(errno.ENOSPC, "No space left on device"))


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return Office(Person(tmp_path_factory.mktemp("late"), "init"))


@pytest.fixture
def trip(office):
    """Its job has ended, and the node still has the receipt."""
    trip = Trip(office)
    trip.reach("released")
    trip.await_end()
    kept = (trip.run_folder / Member.RECEIPT).rename(trip.job / "kept")
    trip.deliver = lambda: kept.rename(trip.run_folder / Member.RECEIPT)
    return trip


def still_waits(trip, seconds):
    return "the wipe receipt" in (trip.watch(seconds) or "") and "recorded" not in trip.run


def ends_within(trip, seconds):
    trip.watch(seconds)
    until(lambda: "recorded" in trip.run or not trip.step(0), 10)
    return trip.finish()


def test_a_receipt_is_waited_for_while_the_spool_is_full_and_for_a_while_after(trip):
    trip.transport.put = FULL
    assert still_waits(trip, 3600)
    assert "the spool takes no files: No space left on device" in trip.step()
    del trip.transport.put
    assert still_waits(trip, 500)
    trip.deliver()
    assert trip.finish() == SUCCESS


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_spool_that_stays_full_still_gives_a_record(trip, cancelled, monkeypatch):
    trip.transport.put = FULL
    if cancelled:
        trip.home.view.cancel(trip.number)
    else:
        monkeypatch.setattr("heldout_control.courier.collect.UNWRITABLE_SECONDS", 600)
    assert still_waits(trip, 500)
    assert ends_within(trip, 200) == NO_RECEIPT


def test_a_skipped_epilog_is_recorded_within_five_minutes(trip):
    trip.set_site(receipt_seconds=90)
    assert still_waits(trip, 200)
    assert ends_within(trip, 100) == NO_RECEIPT


def test_a_spool_that_could_not_be_read_lengthens_the_wait(trip):
    trip.transport.sizes = raising(OSError("stale file handle"))
    trip.says("stale file handle")
    del trip.transport.sizes
    assert still_waits(trip, 500)
    assert ends_within(trip, 200) == NO_RECEIPT


def end_as(trip, state):
    describe = trip.describe
    trip.describe = lambda *job: changed(describe(*job), state=state)


def test_a_runner_that_could_not_write_shows_an_outage_that_the_courier_missed(trip):
    end_as(trip, "FAILED")
    statement = (trip.run_folder / Member.RUN).rename(trip.job / "statement")
    assert still_waits(trip, 500)
    statement.rename(trip.run_folder / Member.RUN)
    trip.deliver()
    assert trip.finish() == ("failed", "job-failed", 1)
    assert trip.record.summary.wipe.clean


def test_a_node_that_died_is_not_waited_for_any_longer(trip):
    end_as(trip, "NODE_FAIL")
    trip.set_site(receipt_seconds=90)
    assert ends_within(trip, 91) == NO_RECEIPT
