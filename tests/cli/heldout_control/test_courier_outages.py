"""What a courier waits out, and how it shares its time and the scheduler between runs."""

import errno
import hashlib
import os
import sqlite3
import threading

import pytest

from courier_rig import Crash, Trip, raising
from heldout import spool
from heldout.formats.exchange import DATA_KEY
from heldout.formats.record import Member, Stop
from heldout_control.courier import job_seconds, transfers
from heldout_control.storage.file_store import upload
from office import Office, changed
from rig import ECHO_MODEL, Desk, until

SUCCESS = ("succeeded", None, 1)


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    model = "print('loading', flush=True)\n" + ECHO_MODEL
    return Office(Desk(tmp_path_factory.mktemp("outages")), model_program=model)


@pytest.fixture
def trip(office):
    trip = Trip(office)
    yield trip
    trip.clear_up()


def calls(holder, name):
    """The arguments of each call from now on."""
    made, real = [], getattr(holder, name)
    setattr(holder, name, lambda *arguments: (made.append(arguments), real(*arguments))[1])
    return made


def report(trip, number=None):
    return trip.home.view.status(number or trip.number).report


def with_input(office, data):
    """A plan that also pins these bytes, which nobody has sent yet, and their digest."""
    digest, model = hashlib.sha256(data).hexdigest(), office.plan.model
    blob = changed(model.image, digest=digest, size=len(data))
    return changed(office.plan, model=changed(model, inputs={"weights": blob})), digest


def move_to_plane(trip, digest):
    path = spool.blob(trip.home.path / "spool", digest)
    data = path.read_bytes()
    upload(trip.plane.blobs, digest, lambda write: write(data))
    path.unlink()
    return path, data


def test_a_lost_reply_to_the_claim_costs_no_run(trip):
    def lost(number, token):
        del trip.plane.claim
        trip.plane.claim(number, token)
        raise ConnectionError("reset")

    trip.plane.claim = lost
    assert trip.step() == "waiting for the control plane: reset"
    assert ("submitting" in trip.run, trip.submissions) == (True, 0)
    assert (trip.finish(), trip.submissions) == (SUCCESS, 1)


def test_a_courier_that_loses_the_claim_does_not_submit(trip):
    trip.transport.put = lambda path, data: trip.plane.claim(trip.number, "another courier's")
    trip.step()
    assert (trip.step(), trip.submissions) == ("looking for the job", 0)
    trip.ahead = 200
    assert (trip.finish(), trip.submissions) == (("failed", "submit-failed", 0), 0)


def test_the_time_to_find_a_job_runs_only_while_the_scheduler_answers(trip):
    trip.before = raising(Crash())
    with pytest.raises(Crash):
        trip.step()
    trip.courier().step()
    trip.observe = raising(OSError("down"))
    trip.step()
    trip.ahead = 5000
    del trip.observe
    assert (trip.step(), trip.run.stop) == ("looking for the job", None)
    trip.ahead += trip.plane.site.submit_seconds
    assert trip.finish() == ("failed", "submit-failed", 0)


def test_no_run_is_claimed_while_the_scheduler_is_down_or_the_spool_read_only(trip):
    read_only = OSError(errno.EROFS, "Read-only file system")
    for holder, name, error in [
        (trip, "observe", OSError("down")),
        (trip.transport, "put", read_only),
    ]:
        setattr(holder, name, raising(error))
        trip.step()
        trip.ahead += 5000
        trip.step()
        assert report(trip).doing == f"waiting for the site: {error}"
        assert list(trip.run.events) == ["admitted"]
        delattr(holder, name)
    trip.ahead = 0
    assert trip.finish() == SUCCESS


def test_a_job_gets_its_key_and_its_record_while_the_scheduler_stays_down(trip):
    trip.reach("started")
    trip.observe = raising(OSError("down"))
    trip.reach("released")
    trip.await_end()
    trip.ahead = job_seconds(trip.plan) + 700
    trip.outlast_grace()
    assert (trip.finish(), trip.record.job.state) == (SUCCESS, "UNKNOWN")


def test_a_courier_that_comes_back_late_and_before_the_site_loses_nothing(trip):
    trip.reach("released")
    trip.await_end()
    trip.ahead, trip.observe = 10**6, raising(OSError("down"))
    trip.transport.sizes = raising(OSError("down"))
    assert "down" in trip.courier().step()
    del trip.observe, trip.transport.sizes
    assert trip.finish() == SUCCESS


def test_a_plane_that_is_away_or_full_for_days_loses_nothing(trip):
    trip.reach("released")
    trip.await_end()
    trip.plane.results = type(trip.plane.results)(trip.home.path / "results")
    faults = [
        (trip.plane, "work", ConnectionError("unreachable")),
        (trip.plane.results, "append", OSError(errno.ENOSPC, "full")),
        (trip.plane, "close", sqlite3.OperationalError("database or disk is full")),
    ]
    for holder, name, error in faults:
        real = getattr(holder, name)
        setattr(holder, name, raising(error))
        for _ in range(3):
            trip.says(f"waiting for the control plane: {error}")
            trip.ahead += 10**5
        setattr(holder, name, real)
    assert trip.finish() == SUCCESS


@pytest.mark.parametrize("late", ["cut", "absent"])
def test_messages_that_show_late_or_in_part_are_waited_for(trip, late):
    def withhold(names, event):
        for name in names:
            path = trip.run_folder / name
            whole = path.read_bytes()
            path.unlink()
            if late == "cut" or name == Member.REQUEST:
                path.write_bytes(whole[: len(whole) // 2])
            trip.says("the wipe receipt" if name == Member.RECEIPT else f"the whole of {name}")
            assert event not in trip.run
            path.write_bytes(whole)

    trip.set_site(receipt_seconds=90)
    trip.await_request()
    withhold(Member.FOR_KEY, "requested")
    trip.reach("released")
    trip.await_end()
    withhold([Member.RECEIPT, Member.RUN, Member.START_LOG, Member.RESULTS], "recorded")
    assert trip.finish() == SUCCESS


def test_a_request_waits_for_an_evaluators_broker(trip):
    trip.plane.request_key = lambda number, members: None
    trip.says("waiting for the evaluator's key broker")
    assert not (trip.run_folder / DATA_KEY.answer).exists()
    del trip.plane.request_key
    assert trip.finish() == SUCCESS


def test_a_blob_is_copied_once_from_where_it_was_cut_off(trip, monkeypatch):
    path, data = move_to_plane(trip, trip.plan.relay.image.digest)
    monkeypatch.setattr(transfers, "PIECE", 1000)
    trip.home.link.blobs.append(path.name, 0, data[:2500])
    reads = calls(trip.plane, "read_blob")
    other = trip.office.admit(trip.office.fresh())
    trip.courier(every_run=True)
    until(lambda: trip.step() is None)
    assert [offset for _, offset, size in reads if size > 2] == [*range(2500, len(data), 1000)]
    assert trip.office.ending(trip.number) == trip.office.ending(other) == ("succeeded", None)


@pytest.mark.parametrize("whole", [False, True])
def test_a_spoilt_copy_in_the_spool_is_replaced_before_submission(trip, whole):
    path, _ = move_to_plane(trip, trip.plan.ciphertext)
    trip.home.link.blobs.append(path.name, 0, b"spoilt")
    if whole:
        path.write_bytes(b"cut")
    assert trip.finish() == SUCCESS


def test_results_go_on_from_where_they_were_cut_off(trip):
    trip.reach("released")
    trip.await_end()
    data = (trip.run_folder / Member.RESULTS).read_bytes()
    trip.plane.results.append(hashlib.sha256(data).hexdigest(), 0, data[:100])
    reads = calls(trip.transport, "read")
    assert trip.finish() == SUCCESS
    assert [offset for path, offset, _ in reads if path.name == Member.RESULTS] == [100]


def test_a_missing_blob_holds_up_its_own_run_alone_until_the_queue_deadline(trip):
    trip.home.view.cancel(trip.number)
    plan, digest = with_input(trip.office, os.urandom(10))
    waiting = trip.office.admit(trip.office.fresh(plan))
    behind = Trip(trip.office)
    behind.set_site(max_jobs=1)
    behind.courier(every_run=True)
    assert behind.finish() == SUCCESS
    assert f"the model's input weights ({digest})" in report(trip, waiting).doing
    behind.ahead = behind.plane.site.queue_seconds + 5
    until(lambda: behind.step() is None)
    assert trip.office.ending(waiting) == ("failed", "queue-timeout")
    assert digest in trip.home.view.status(waiting).detail


def test_neither_a_long_transfer_nor_a_bug_in_another_run_holds_up_a_key(trip):
    trip.home.view.cancel(trip.number)
    office, data, go_on = trip.office, os.urandom(10), threading.Event()
    plan, digest = with_input(office, data)
    upload(office.plane.blobs, digest, lambda write: write(data))
    slow, broken = office.admit(office.fresh(plan)), office.admit(office.fresh())
    last = Trip(office)
    last.transport.append = lambda *arguments: go_on.wait(60) and raising(OSError())()
    last.plane.claim = lambda n, token: office.plane.claim(n, token) if n != broken else 1 / 0
    last.courier(every_run=True)
    try:
        assert last.finish() == SUCCESS
        assert report(trip, slow).doing == "copying the model's input weights to the spool"
        assert report(trip, broken).doing == "trying again: the courier met a bug"
    finally:
        go_on.set()


def test_a_long_queue_gets_one_question_a_round_and_few_jobs(trip):
    numbers = [trip.office.admit(trip.office.fresh()) for _ in range(25)]
    trip.set_site(max_jobs=3)
    trip.poll_seconds, trip.plane.request_key = 15, lambda number, members: None
    asked = calls(trip, "observe")
    trip.courier(every_run=True)
    trip.step(1)
    assert trip.submissions == 2
    for _ in range(59):
        trip.step(1)
    assert (len(asked), trip.submissions) == (4, 3)
    assert report(trip, numbers[-1]).doing == "waiting its turn: the site takes 3 jobs at once"


def test_the_pauses_grow_while_the_scheduler_or_the_plane_is_down(trip):
    trip.poll_seconds, trip.observe = 15, raising(OSError("down"))
    asked = calls(trip, "observe")
    for _ in range(450):
        trip.step(1)
    assert len(asked) == 4  # after 0, 30, 60 and 120 s
    trip.plane.work = raising(OSError("down"))
    asked = calls(trip.plane, "work")
    for _ in range(60):
        trip.step(1)
    assert len(asked) == 5  # after 0, 2, 4, 8 and 16 s


def test_a_report_goes_when_it_changes_and_at_each_heartbeat(trip):
    trip.observe = raising(OSError("down"))
    posted = calls(trip.plane, "report")
    for _ in range(31):
        trip.step(1)
    assert len(posted) == 16  # every other second
    trip.observe = raising(OSError("still down"))
    trip.step(1)
    assert report(trip).doing == "waiting for the site: still down"


def test_a_job_that_a_restored_ledger_does_not_know_is_cancelled(trip):
    trip.plane.claim = lambda number, token: True  # the claim lies in the part that was lost
    trip.step()
    until((trip.run_folder / Member.PROLOG).exists)
    trip.plane.note(trip.number, "stopping", stop=Stop(reason="ledger-restored"))
    trip.courier()
    assert trip.finish() == ("failed", "ledger-restored", 0)
    assert trip.record.job.state == "CANCELLED"
