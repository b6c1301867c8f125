"""`heldout prune` frees room, and takes nothing that a run, a replay or a bundle needs."""

import os
import shutil
import time
from pathlib import Path

import pytest

from heldout import statements
from heldout.crypto import age
from heldout.encoding import sha256
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout_app.evaluator import artifacts
from heldout_app.home.home import Home
from heldout_app.operator import prune
from heldout_app.progress import silent
from heldout_control.transport.base import Local
from office import Office, changed
from service_rig import Served
from storage_rig import Person, send

DAY = 86400


class Site:
    def __init__(self, folder):
        self.operator = Person(folder / "operator", "init")
        self.home = Home(self.operator.home)
        self.blobs, self.spool = self.home.path / "blobs", self.home.path / "spool"

    def carry(self):
        self.home.link.courier(self.home.plane).follow(lambda words: None)

    def age(self, days=2):
        then = time.time() - days * DAY
        for folder in (self.blobs, self.spool, self.home.path / "results"):
            for path in folder.rglob("*"):
                os.utime(path, (then, then), follow_symlinks=False)

    def files(self):
        return {path for path in self.home.path.rglob("*") if "sqlite" not in path.name}

    def prune(self, *options):
        """Why each thing was removed, by its path in the home."""
        removed = self.operator.json("prune", *options)["removed"]
        return {str(Path(i["path"]).relative_to(self.home.path)): i["why"] for i in removed}

    def put(self, name, data=b"data"):
        (self.home.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home.path / name).write_bytes(data)
        return self.home.path / name

    def plan(self, number):
        return self.home.plane.plan(number)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("prune"))
    with Served(site.home.path) as site.served:
        yield site


def digest_of(path):
    return sha256(path.read_bytes())


def test_a_replay_still_works_and_revoking_frees_the_datasets_files_and_quota(service, tmp_path):
    alice = Person.joined(tmp_path / "alice", service.served)
    sealed = alice.seal()
    number = alice.json("submit", alice.plan(sealed=sealed))["run"]
    service.carry()
    alice.says(0, "fetch", number, "--bundle", "first.zip")
    assert service.prune() == {}
    service.age()
    lost = (service.blobs / digest_of(sealed)).rename(tmp_path / "lost")
    assert f"spool/blobs/{digest_of(sealed)}" not in service.prune("--dry-run")
    lost.rename(service.blobs / digest_of(sealed))
    removed = service.prune()
    assert list(removed.values()) == [prune.SECOND_COPY] * 4
    assert os.listdir(service.spool / "blobs") == []
    with service.operator.start("courier") as courier:
        try:
            alice.says(0, "replay", "first.zip")
        finally:
            courier.terminate()
    [before] = [q["used"] for q in service.operator.json("prune")["quotas"] if q["name"] == "alice"]
    assert before > 10_000

    alice.says(0, "revoke", sealed, "--yes")
    copies = [f"{folder}/{digest_of(sealed)}" for folder in ("spool/blobs", "blobs")]
    assert service.prune() == dict.fromkeys(copies, prune.REVOKED)
    service.age()
    service.put("quotas.toml", b"evaluator_gib.alicia = 1")
    said = service.operator.says(0, "prune")
    assert "alice uses 0 bytes of a quota of 200 GiB" in said
    assert "names 'alicia', who has not joined" in said
    assert os.listdir(service.blobs) == os.listdir(service.spool / "blobs") == []
    alice.says(0, "fetch", number)


def test_an_old_upload_is_safe_from_the_moment_that_its_sender_asks_for_it(service):
    receiver = service.served.party("bob", "evaluator").desk.blobs
    asked, forgotten = send(receiver, 10), send(receiver, 10)
    service.age()
    assert receiver.held(asked).whole
    assert service.prune() == {f"blobs/{forgotten}": prune.UNUSED}
    service.age()
    assert service.prune("--keep-hours", 49) == {}
    assert service.prune() == {f"blobs/{asked}": prune.UNUSED}


def test_a_courier_prunes_the_spool_and_an_evaluator_is_sent_to_the_operator(service, tmp_path):
    carol = Person.joined(tmp_path / "carol", service.served)
    assert "Ask the operator" in carol.says(2, "prune")
    courier = Person.joined(tmp_path / "login", service.served, "courier")
    settings = (service.home.path / "site.toml").read_text()
    (courier.home / "site.toml").write_text(settings.replace('"spool"', f'"{service.spool}"'))
    sealed = carol.seal()
    number = carol.json("submit", carol.plan(sealed=sealed))["run"]
    spare = send(Home(carol.home).view.blobs, 10)
    for digest in (spare, digest_of(sealed)):
        service.put(f"spool/blobs/{digest}", (service.blobs / digest).read_bytes())
    only = service.put(f"spool/blobs/{'1' * 64}")
    service.age()
    [removed] = courier.json("prune")["removed"]
    assert removed == {"path": str(only.with_name(spare)), "bytes": 10, "why": prune.SECOND_COPY}
    carol.says(0, "cancel", number, "--no-wait")
    service.carry()
    only.unlink()
    service.prune()


def test_a_run_that_is_admitted_while_prune_works_keeps_its_files(site, monkeypatch):
    office = Office(site.operator)
    office.stage()
    site.age()
    assert set(site.prune("--dry-run").values()) == {prune.UNUSED}
    entries = Local.entries

    def admitting(transport, folder):
        if folder == site.spool / "blobs":
            office.admit(office.fresh())
        return entries(transport, folder)

    monkeypatch.setattr(Local, "entries", admitting)
    assert site.prune() == {}
    monkeypatch.undo()
    site.put(f"spool/runs/{statements.unverified(Plan, site.plan(1)).nonce}/job.log")
    site.age()
    assert site.prune() == {}
    site.carry()
    assert office.ending(1) == ("succeeded", None)


def test_an_embedded_home_keeps_what_a_replay_needs_until_the_releases_are_spent(site):
    operator, sealed = site.operator, site.operator.seal("--max-runs", 2)
    operator.says(0, "run", operator.plan(sealed=sealed))
    site.age()
    assert site.prune() == {}
    operator.says(0, "replay", "run-1.zip")
    site.age()
    assert list(site.prune().values()) == [prune.UNUSED] * 3
    assert os.listdir(site.spool / "blobs") == [digest_of(sealed)]
    operator.says(0, "fetch", 1, "--bundle", "again.zip")


def test_a_revoked_dataset_that_claims_the_digest_of_an_image_does_not_take_it_along(site):
    office = Office(site.operator)
    office.stage()
    office.home.view.cancel(office.admit(office.fresh()))
    site.carry()
    terms = changed(office.resolved.terms, ciphertext=office.plan.model.image.digest)
    envelope = statements.sign(site.home.key("evaluator"), terms)
    site.home.view.register(envelope, age.encrypt(site.home.broker.recipient, b"a key"))
    site.home.view.revoke(terms.ciphertext)
    assert site.prune() == {}


def test_a_revoked_dataset_that_claims_a_sent_image_does_not_take_it_along(site):
    sent = site.put(f"spool/blobs/{sha256(b'an image')}", b"an image")
    office = Office(site.operator)
    site.home.view.revoke(office.dataset(ciphertext=sent.name).ciphertext)
    site.age()
    site.prune()
    assert sent.exists()


def test_an_upload_that_was_given_up_does_not_cost_the_copy_that_was_sent_instead(site):
    sent = site.put(f"spool/blobs/{sha256(b'an image')}", b"an image")
    uploads = site.home.plane.blobs.for_sender("somebody")
    uploads.append(sent.name, 0, b"an")
    uploads.append(sent.name, 2, b" im")
    site.age()
    assert list(site.prune().values()) == [prune.UNFINISHED]
    assert sent.exists()


def test_a_recorded_runs_folder_goes_unless_it_holds_what_the_home_lacks(site, monkeypatch):
    with monkeypatch.context() as patch:  # as if the courier had died before it could tidy up
        patch.setattr("heldout_control.courier.run_driver.RunDriver.tidy", lambda driver: None)
        site.operator.says(0, "run", site.operator.plan())
    [folder] = (site.spool / "runs").iterdir()
    assert site.prune() == {}
    site.age()
    results = site.home.view.bundle(1)[Member.RESULTS]
    results.unlink()
    assert site.prune() == {}
    shutil.copy(folder / Member.RESULTS, results)
    assert site.prune() == {f"spool/runs/{folder.name}": prune.ORPHANED}
    assert not folder.exists()


def test_a_queued_job_keeps_its_folder_and_files_whichever_control_plane_sent_it(site, tmp_path):
    (tmp_path / "other").mkdir()
    other = Site(tmp_path / "other")
    number = other.operator.json("submit", other.operator.plan())["run"]
    other.age()
    assert other.prune() == {}
    [folder] = (other.spool / "runs").iterdir()
    site.put(f"spool/runs/{folder.name}/plan.json", other.plan(number))
    for path in (other.spool / "blobs").iterdir():
        artifacts.stage(site.home, [artifacts.file(path, "it", silent)], silent)
    other.carry()
    site.age()
    assert site.prune() == {}
    site.age(16)
    assert sorted(site.prune().values()) == [prune.ORPHANED, *[prune.UNUSED] * 4]


def test_leftovers_go_and_only_copies_stay_and_a_dry_run_says_the_same(site):
    partial = f"{'a' * 64}.{'b' * 16}.partial"
    going = {
        f"blobs/{partial}": prune.UNFINISHED,
        f"results/{partial}": prune.UNFINISHED,
        f"spool/blobs/{partial}": prune.UNFINISHED,
    }
    staying = [
        f"results/{'c' * 64}",
        f"spool/blobs/{'d' * 64}",  # from `heldout send`
        f"spool/runs/{'e' * 32}/receipt.json",  # of a run that a restored ledger has lost
        "spool/blobs/notes.txt",
        "spool/runs/notes/job.log",
    ]
    for name in (*going, *staying, f"spool/runs/{'f' * 32}/job.log"):
        site.put(name)
    going[f"spool/runs/{'f' * 32}"] = prune.ORPHANED
    assert site.prune() == {}
    site.age()
    before = site.files()
    assert site.prune("--dry-run") == going
    assert "Would remove 4 items (16 bytes) in all." in site.operator.says(0, "prune", "--dry-run")
    assert site.files() == before
    assert site.prune() == going
    assert not any((site.home.path / name).exists() for name in going)
    assert all((site.home.path / name).exists() for name in staying)


@pytest.mark.parametrize("linked", ["blobs", "runs", f"runs/{'f' * 32}", f"runs/{'f' * 32}/inner"])
def test_no_link_in_the_spool_is_followed(site, linked):
    victims = [site.put(f"victim/{'f' * 32}/job.log")]
    victims.append(site.put(f"victim/{'a' * 64}.{'b' * 16}.partial"))
    for path in (*victims, victims[0].parent, victims[1].parent):
        os.utime(path, (0, 0))
    (site.spool / linked).parent.mkdir(parents=True, exist_ok=True)
    (site.spool / linked).symlink_to(site.home.path / "victim")
    leftover = site.put(f"blobs/{'a' * 64}.{'b' * 16}.partial")
    site.age()
    said = site.operator.says(0 if "/" in linked else 2, "prune")
    assert ("is a link" in said) == ("/" not in linked)
    assert all(path.exists() for path in victims)
    assert not leftover.exists()


def test_a_file_that_is_pruned_during_a_long_upload_is_sent_again(site, tmp_path):
    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        path.write_text(path.name)
    sources = [artifacts.file(path, "it", silent) for path in paths]

    def prune_meanwhile(doing, fraction):
        if doing == "copying second":
            site.age()
            assert list(site.prune().values()) == [prune.UNUSED]

    artifacts.stage(site.home, sources, prune_meanwhile)
    assert set(os.listdir(site.spool / "blobs")) == set(map(digest_of, paths))
