"""Quotas, and the room that a run's results are sure of, on small real disks."""

import errno
import os
import shutil
from contextlib import contextmanager
from pathlib import PurePosixPath

import pytest

from courier_rig import Trip, raising
from heldout.crypto import age
from heldout.errors import InputError
from heldout.formats.plan import Limits
from heldout.formats.record import Member
from heldout_app.evaluator import artifacts
from heldout_app.home.home import Home
from heldout_app.progress import silent
from heldout_control.courier.retry import SiteUnavailable
from heldout_control.courier.run_driver import GRACE_SECONDS
from heldout_control.courier.transfers import Worker
from heldout_control.storage import file_store
from heldout_control.storage.disk_room import largest_results
from heldout_control.transport.base import Local, SpoolBlobs
from heldout_node.relay.tally import LINE_BYTES
from office import Asker, Office, changed, denial
from rig import CLIENT, until
from service_rig import Served
from storage_rig import MIB, Person, fill, send, small_disk

SUCCESS = ("succeeded", None, 1)
SMALL = Limits(out_bytes=MIB, out_files=10, calls=10)  # results of 64 MiB at most


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    office = Office(Person(tmp_path_factory.mktemp("room"), "init"))
    assert Trip(office).finish() == SUCCESS
    return office


@contextmanager
def stores_on_small_disk(office, folder, mebibytes):
    """The home's uploads and results move to one small disk."""
    stores = [office.home.path / name for name in ("blobs", "results")]
    with small_disk(folder / "disk", mebibytes) as disk:
        for store in stores:
            (disk / store.name).mkdir()
            store.rename(folder / store.name)
            store.symlink_to(disk / store.name)
        try:
            yield disk
        finally:
            for run in office.plane.runs.open():
                office.plane.close(run.number, {}, None)
            for store in stores:
                store.unlink()
                (folder / store.name).rename(store)


@pytest.fixture
def disk(office, tmp_path):
    with stores_on_small_disk(office, tmp_path, 300) as disk:
        yield disk


def test_an_upload_that_is_too_large_leaves_nothing_and_costs_no_run(office, disk):
    trip = Trip(office, changed(office.plan, limits=Limits(log_bytes=2 * MIB)))
    with pytest.raises(OSError, match="nearly full"):
        send(office.plane.blobs.for_sender("anybody"), 48 * MIB)
    assert list(disk.glob("blobs/*.partial")) == []
    assert trip.finish() == SUCCESS


def test_uploads_leave_each_started_run_its_room_and_results_may_use_it(office, disk):
    numbers = [office.admit(office.fresh(changed(office.plan, limits=SMALL))) for _ in range(5)]
    for number in numbers[:4]:
        assert office.plane.claim(number, "a courier's")
    with pytest.raises(OSError, match=rf"run {numbers[4]} needs 64 MiB for its results"):
        office.plane.claim(numbers[4], "a courier's")
    with pytest.raises(OSError, match="nearly full"):
        send(office.plane.blobs, 28 * MIB)  # it would leave the usual 256 MiB
    send(office.plane.results, 48 * MIB)
    for number in numbers[:2]:
        office.plane.close(number, {}, None)
    assert office.plane.claim(numbers[4], "a courier's")


def test_results_leave_room_for_the_ledger(office, disk):
    fill(disk, leaving=24 * MIB)
    with pytest.raises(OSError, match="nearly full"):
        send(office.plane.results, 8 * MIB)
    assert os.listdir(disk / "results") == []


def test_no_key_goes_out_without_room_and_what_is_left_serves_one_run_at_a_time(office, disk):
    first, second = (Asker(office, changed(office.plan, limits=SMALL)) for _ in range(2))
    for asker in (first, second):
        office.plane.claim(asker.number, "a courier's")
    denied = Asker(office, changed(office.plan, limits=SMALL))
    assert denial(denied.ask(denied.request(ciphertext="0" * 64)))  # and so it holds no room
    fill(disk, leaving=100 * MIB)
    assert first.ask().wrapped_key
    with pytest.raises(OSError, match="nearly full"):
        second.ask()
    assert "requested" not in office.plane.runs.get(second.number)
    office.plane.close(first.number, {}, None)
    assert second.ask().wrapped_key


def test_a_cancelled_run_gets_its_record_although_its_results_do_not_fit(office, disk):
    trip = Trip(office)
    trip.reach("released")
    trip.await_end()
    fill(disk)
    trip.says("nearly full")
    assert "nearly full" in trip.outlast_grace()
    office.home.view.cancel(trip.number)
    trip.watch(2 * GRACE_SECONDS)
    assert trip.finish() == ("failed", "cancelled", 1)
    assert trip.record.summary.wipe.clean


def test_an_upload_to_a_spool_on_the_homes_disk_leaves_the_reserved_room(office, disk, tmp_path):
    home = Home(office.home.path)
    home.site = changed(home.site, spool=str(disk))
    (tmp_path / "weights").write_bytes(bytes(8 * MIB))
    fill(disk, leaving=170 * MIB)
    with pytest.raises(OSError, match=r"too full for a file of 8 MiB"):
        artifacts.stage(home, [artifacts.file(tmp_path / "weights", "it", silent)], silent)


def test_the_reservation_covers_results_at_every_limit(office):
    harness = (
        CLIENT
        + """
score(1)
open("/out/large", "wb").truncate((8 << 20) - 100)
for number in range(98):
    open("/out/" + f"{number:02}" + "\\x01" * 250, "w")
"""
    )
    limits = {"out_bytes": 8 * MIB, "out_files": 100, "log_bytes": 16 * MIB, "calls": 1}
    full = Office(office.desk, harness_program=harness, limits=limits)
    trip = Trip(full)
    assert trip.finish() == SUCCESS
    size = full.home.view.bundle(trip.number)[Member.RESULTS].stat().st_size
    assert size <= largest_results(full.plan.limits) <= 2 * size
    assert largest_results(Limits()) == age.encrypted_size(512 * MIB)
    assert largest_results(Limits(calls=10**7)) > 10**7 * LINE_BYTES


def test_a_copy_that_fills_the_spool_leaves_nothing_there(tmp_path):
    with small_disk(tmp_path / "disk", 6) as disk:
        with pytest.raises(OSError, match="No space left"):
            send(SpoolBlobs(Local(), PurePosixPath(disk)), 8 * MIB)
        assert os.listdir(disk / "blobs") == []


def test_the_courier_begins_no_copy_that_the_spool_cannot_hold(office):
    digest = send(office.plane.blobs, 1000)
    weights = changed(office.plan.model.image, digest=digest, size=1000)
    model = changed(office.plan.model, inputs={"weights": weights})
    trip = Trip(office, changed(office.plan, model=model))
    trip.transport.free = lambda folder: 999
    trip.says("the spool is too full for a file of 1000 bytes")
    assert not list(office.home.path.glob(f"spool/blobs/{digest}*"))
    office.home.view.cancel(trip.number)
    assert trip.finish() == ("failed", "cancelled", 0)


@pytest.mark.parametrize(("code", "tries"), [(errno.ENOSPC, 1), (errno.ECONNRESET, 2)])
def test_a_transfer_that_filled_a_disk_is_not_begun_again_at_once(code, tries):
    now, begun = [0], []

    def transfer():
        begun.append(now[0])
        now[0] += 5
        raise SiteUnavailable from OSError(code, os.strerror(code))

    worker = Worker(lambda: now[0])
    for _ in range(2):
        assert until(lambda: worker.poll("file", transfer)).exception()
    assert len(begun) == tries
    now[0] += 50
    until(lambda: worker.poll("file", transfer) and len(begun) > tries)


# Quotas, and results that are gone, as an evaluator meets them.


@pytest.fixture(scope="module")
def served(office):
    with Served(office.home.path) as served:
        yield served


@pytest.fixture
def quotas(office):
    yield office.home.path / "quotas.toml"
    (office.home.path / "quotas.toml").unlink(missing_ok=True)


def test_an_evaluator_over_quota_is_told_at_once_and_nobody_else_is_held_up(
    office, served, quotas, tmp_path
):
    quotas.write_text("default_gib = 0.005\n[evaluator_gib]\nbob = 1\n")
    alice, bob = Person.joined(tmp_path / "alice", served), served.party("bob", "evaluator")
    (alice.folder / "weights").write_bytes(os.urandom(6 * MIB))
    plan = alice.plan(model={"inputs": {"weights": "weights"}})
    said = alice.says(2, "submit", plan)
    assert "past your quota of 5.1 MiB" in said and "heldout prune" in said
    assert not list(office.home.path.glob("blobs/*.partial"))
    send(bob.desk.blobs, 6 * MIB)
    quotas.write_text("[evaluator_gib]\nalice = 0.01\n")
    alice.says(0, "cancel", alice.json("submit", plan)["run"], "--no-wait")
    with pytest.raises(InputError, match=r"past your quota of 10\.2 MiB"):
        send(Home(alice.home).view.blobs, 5 * MIB)  # what she has sent counts


def test_unfinished_and_empty_uploads_count_too(served, quotas):
    quotas.write_text(f"default_gib = {3 * 4096 / 2**30}")
    carol = served.party("carol", "evaluator")
    with served.console() as client:
        statuses = [
            client.put(f"/v1/blobs/{n:064}?offset=0", headers=carol.headers).status_code
            for n in range(5)
        ]
    assert statuses == [204, 204, 204, 204, 413]


def test_a_mistake_in_the_quota_file_is_the_operators_to_see(office, served, quotas):
    quotas.write_text("default_gb = 5")
    with pytest.raises(OSError, match=r"the operator's quotas\.toml needs correcting"):
        send(served.party("dave", "evaluator").desk.blobs, 1)
    umask = os.umask(0o077)
    assert "did you mean 'default_gib'" in office.desk.says(2, "serve", "--port", 0)
    os.umask(umask)


def test_a_full_control_plane_is_known_as_such_across_the_network(office, served, disk):
    fill(disk)
    with pytest.raises(OSError, match="nearly full") as caught:
        send(served.party("login", "courier").courier.results, 1)
    assert file_store.is_full(caught.value)


def test_wait_and_fetch_say_that_results_are_gone(office, served, tmp_path, monkeypatch):
    erin = Person.joined(tmp_path / "erin", served)
    trip = Trip(office)
    number = erin.json("submit", erin.plan())["run"]
    office.home.link.courier(office.plane).follow(lambda words: None)
    monkeypatch.setattr(
        "heldout_app.evaluator.waiting.time.sleep", raising(AssertionError("it waits"))
    )
    for person, run in ((erin, number), (office.desk, trip.number)):
        results = office.home.view.bundle(run)[Member.RESULTS]
        shutil.move(results, tmp_path / "backup")
        for command in ("wait", "fetch"):
            said = person.says(2, command, run)
            assert f"the sealed results of run {run} are gone" in said
            assert f"put results/{results.name} back" in said
        assert not list(person.folder.glob(f"run-{run}.zip"))
        shutil.move(tmp_path / "backup", results)
        person.says(0, "fetch", run)
