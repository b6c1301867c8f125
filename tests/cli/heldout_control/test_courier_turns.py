"""What keeps a run from its job or its key: an absent broker, a full site, or a full disk."""

import errno
import secrets
import time

import pytest

from courier_rig import Trip, raising
from heldout import sealing, statements
from heldout.crypto import age
from heldout.crypto.keys import PrivateKey
from heldout.formats.trust import TrustedKey
from heldout_control.evaluator_view import EvaluatorView as LocalView
from heldout_control.keys.broker import Broker
from heldout_control.storage.file_store import upload
from heldout_node.runner.key_request import KEY_SECONDS
from office import Office, changed
from rig import Desk, until

FULL = raising(OSError(errno.ENOSPC, "no room for the results"))


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return Office(Desk(tmp_path_factory.mktemp("turns")))


@pytest.fixture
def trip(office):
    trip = Trip(office)
    yield trip
    trip.clear_up()


@pytest.fixture
def later(monkeypatch):
    """Moves the wall clock of this process, and so of the control plane, by some seconds."""

    def move(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + seconds)

    return move


class HeldTrip(Trip):
    """A run on a new evaluator's dataset, whose key is with their own broker."""

    def __init__(self, office, folder):
        self.signer, key = PrivateKey.generate(), PrivateKey.generate()
        home, name = office.home, secrets.token_hex(4)
        home.add_to_trust(
            TrustedKey(name=name, role="evaluator", key=self.signer.public.text),
            TrustedKey(name=name, role="broker", key=key.public.text),
        )
        self.desk = LocalView(office.plane, self.signer.public.id)
        self.broker = Broker(
            folder / "broker.sqlite", lambda: key, lambda: home.trust, age.generate_identity()
        )
        (folder / "items.txt").write_text("an item")
        with (folder / "sealed").open("wb") as file:
            sealed = sealing.seal(folder / "items.txt", file, lambda *_: None)
        upload(home.link.blobs, sealed.digest, lambda put: put((folder / "sealed").read_bytes()))
        data = {"ciphertext": sealed.digest, "data": sealed.extent}
        own = {"broker": key.public.id, "signers": [self.signer.public.id]}
        terms = changed(office.resolved.terms, key_holder="evaluator", **data, **own)
        envelope = statements.sign(self.signer, terms)
        self.broker.hold(envelope, age.encrypt(self.broker.recipient, sealed.key.encode()))
        plan = changed(office.plan, terms=self.desk.register(envelope, None).terms, **data)
        super().__init__(office, plan, self.signer)

    def wake_broker(self):
        """Returns the releases that it has counted."""
        for case in self.desk.key_cases():
            self.broker.deliver(self.desk, self.broker.decide(case))
        return self.broker.releases(self.plan.terms)

    def await_broker(self):
        self.wake_broker()
        self.says("waiting for the evaluator's key broker")


@pytest.fixture
def held(office, tmp_path):
    trip = HeldTrip(office, tmp_path)
    yield trip
    trip.clear_up()


def doing(trip):
    return trip.home.view.status(trip.number).report.doing


@pytest.mark.parametrize("seen_before", [False, True])
def test_a_run_is_submitted_only_once_its_broker_has_been_seen_lately(held, later, seen_before):
    if seen_before:
        held.wake_broker()
        later(151)
    held.home.view.key_cases()  # somebody else's broker
    held.watch(300)
    assert (list(held.run.events), held.submissions) == (["admitted"], 0)
    assert "key broker has not been seen lately" in doing(held)
    held.wake_broker()
    later(120)  # the longest pause of `heldout broker`
    held.step()
    assert held.submissions == 1


def test_a_run_without_its_broker_holds_up_no_other_and_ends_at_the_queue_deadline(held):
    second = held.office.admit(held.office.fresh(held.plan), held.signer)
    behind = Trip(held.office)
    behind.set_site(max_jobs=1)
    behind.poll_seconds = 15
    behind.courier(every_run=True)
    until(lambda: behind.step(1) and behind.submissions)
    assert ("submitting" in held.run, "submitting" in behind.run) == (False, True)
    behind.home.view.cancel(behind.number)
    behind.reach("recorded")
    behind.step()
    behind.step(10)
    assert "key broker has not been seen" in held.desk.status(second).report.doing
    held.step()
    held.ahead = held.plane.site.queue_seconds + 5
    assert held.finish() == ("failed", "queue-timeout", 0)
    assert "key broker has not been seen" in held.record.summary.detail


def test_a_service_that_notes_no_brokers_has_its_runs_submitted(held):
    held.plane.status_cache._db.rows("DROP TABLE IF EXISTS brokers")
    held.step()
    assert held.submissions == 1


@pytest.mark.parametrize("seconds", [30, -3600])
def test_a_broker_releases_nothing_while_the_courier_is_away(held, later, seconds):
    held.await_broker()
    later(seconds)
    assert held.wake_broker() == 0
    held.step()
    assert held.wake_broker() == 1
    held.reach("recorded")
    assert held.record.summary.outcome == "succeeded"


def test_a_broker_releases_nothing_to_a_job_that_is_being_wiped(held):
    held.await_broker()
    running = held.observe([held.plan.nonce])
    held.observe = lambda nonces: running
    held.cancel(held.plan.nonce)
    held.says("wiping")
    assert held.wake_broker() == 0


def test_a_broker_releases_nothing_to_a_job_that_is_about_to_give_up(held, later):
    held.await_broker()
    later(30)
    held.watch(KEY_SECONDS - 120)
    assert len(held.desk.key_cases()) == 1
    held.watch(75)
    assert held.wake_broker() == 0


def test_a_late_broker_releases_while_the_scheduler_is_down(held, later):
    held.await_broker()
    held.observe = raising(OSError("down"))
    later(60)
    assert "down" in held.step()
    assert held.wake_broker() == 1


def test_couriers_of_one_run_each_keep_to_max_jobs_together(trip):
    trips = [trip, Trip(trip.office), Trip(trip.office)]
    for each in trips:
        each.set_site(max_jobs=2)
        each.step()
    assert [each.submissions for each in trips] == [1, 1, 0]
    assert doing(trips[2]) == "waiting its turn: the site takes 2 jobs at once"
    assert trip.finish() == ("succeeded", None, 1)
    trips[2].step()
    assert trips[2].submissions == 1


def test_a_run_carries_those_that_keep_it_from_its_turn_only_if_nobody_else_does(trip, later):
    behind = Trip(trip.office)
    behind.set_site(max_jobs=1)
    trip.await_request()
    behind.watch(120)
    assert ("requested" in trip.run, behind.submissions) == (False, 0)
    later(30)
    assert [run.number for run in behind.plane.work(behind.number).runs] == [
        behind.number,
        trip.number,
    ]
    behind.reach("submitting")
    assert trip.office.ending(trip.number) == ("succeeded", None)
    behind.step()
    assert not trip.run_folder.exists()


def test_a_run_with_no_room_for_its_results_waits_says_why_and_can_be_cancelled(trip, monkeypatch):
    tries = []
    monkeypatch.setattr(trip.plane.recorder, "reserve_room", lambda n: tries.append(n) or FULL())
    trip.poll_seconds = 2
    for _ in range(60):
        trip.step(1)
    assert (len(tries), trip.submissions) == (5, 0)  # after 0, 2, 4, 8 and 16 s
    assert "no room for the results" in doing(trip)
    trip.home.view.cancel(trip.number)
    assert trip.finish() == ("failed", "cancelled", 0)


def test_a_job_that_gets_no_key_for_lack_of_room_can_be_cancelled(trip, monkeypatch):
    trip.await_request()
    monkeypatch.setattr(trip.plane.recorder, "reserve_room", FULL)
    monkeypatch.setattr(trip.plane.results, "append", FULL)
    trip.says("no room for the results")
    trip.home.view.cancel(trip.number)
    assert trip.finish() == ("failed", "cancelled", 0)
    assert trip.record.summary.wipe.clean


def test_a_cancelled_runs_results_get_ten_minutes_to_find_room(trip, monkeypatch):
    trip.reach("released")
    trip.await_end()
    monkeypatch.setattr(trip.plane.results, "append", FULL)
    trip.home.view.cancel(trip.number)
    trip.says("no room for the results")
    assert "recorded" not in trip.run
    trip.ahead += 601
    assert trip.finish() == ("failed", "cancelled", 1)
