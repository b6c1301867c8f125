"""Backups, and that a restored ledger cannot hand back spent releases unnoticed."""

import shutil

import pytest

from heldout import archive
from heldout.crypto import age
from heldout.errors import EvidenceError, InputError, ReasonError
from heldout_app.home import backup
from heldout_app.home.home import Home
from office import Asker, Office, denial, keys_given
from rig import Desk


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    office = Office(Desk(tmp_path_factory.mktemp("backup")))
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    return office


@pytest.fixture
def office(first, tmp_path):
    shutil.copytree(first.home.path, tmp_path / "home")
    return first.moved(tmp_path / "home")


def restored(office, tmp_path):
    key, new = office.home.path / "keys/storage.key", tmp_path / "new"
    return office.moved(backup.restore(tmp_path / "backup", key, new).path)


def test_the_commands_bring_back_a_home_that_runs_once_resumed(simulated, tmp_path):
    sealed = simulated.seal("--max-runs", "3")
    plan, key = simulated.plan(sealed=sealed), tmp_path / "old/keys/storage.key"
    simulated.run(plan)
    assert simulated.heldout("backup", "-o", "backup").returncode == 0
    assert simulated.run(plan).status == 0
    for refused in (("backup", "-o", "backup"), ("restore", "backup", "--storage-key", key)):
        assert simulated.heldout(*refused).returncode == 2
    simulated.home.rename(tmp_path / "old")
    assert "suspended" in simulated.heldout("restore", "backup", "--storage-key", key).stdout
    assert simulated.heldout("fetch", 1, "--bundle", "1.zip").returncode == 0
    assert (simulated.open("1.zip") / "out/metrics.json").exists()
    assert simulated.run(plan).ending == (3, "refused", "dataset-frozen")
    assert simulated.heldout("resume", sealed, "--releases", 0).returncode == 2
    assert simulated.heldout("resume", sealed, "--releases", 2).returncode == 0
    assert [simulated.run(plan).result["reason"] for _ in range(2)] == [None, "max-runs-reached"]


def test_a_restore_stops_open_runs_and_is_logged_for_each_dataset(office, tmp_path):
    asker = Asker(office, office.dataset())
    backup.write(office.home, tmp_path / "backup")
    new = restored(office, tmp_path)
    asker.plane = new.plane
    with pytest.raises(ReasonError, match="ledger-restored"):
        asker.ask()
    logged = new.plane.ledger.db.rows("SELECT terms FROM events WHERE kind = 'restored'")
    assert sorted(logged) == sorted([(office.plan.terms,), (asker.plan.terms,)])
    assert not [path for path in new.home.path.rglob("*.key") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("older", ["ledger.sqlite", "broker.sqlite"])
def test_an_older_file_copied_back_gives_no_spent_release(office, tmp_path, older):
    plan = office.dataset(max_runs=1)
    winner, late = Asker(office, plan), Asker(office, plan)
    shutil.copy(office.home.path / older, tmp_path / "older")
    assert winner.ask().wrapped_key
    (tmp_path / "older").replace(office.home.path / older)
    late.plane = Home(office.home.path).plane
    if older == "broker.sqlite":
        assert denial(late.ask()) == "max-runs-reached"
        return
    with pytest.raises(ReasonError, match="ledger-restored"):
        late.ask()
    with pytest.raises(InputError, match="1 releases are known"):
        late.plane.datasets.resume(plan.terms, office.resumption(plan.terms, 0))


def test_a_release_signed_after_the_record_is_counted_and_never_handed_over(office):
    asker = Asker(office, office.dataset())
    case = office.plane.keys.case(office.plane.keys.log_request(asker.number, asker.request()))
    office.plane.close(asker.number, {}, asker.job)
    office.home.broker.deliver(office.plane.keys, office.home.broker.decide(case))
    assert list(office.plane.runs.get(asker.number).events)[-2:] == ["recorded", "lapsed"]
    assert office.plane.keys.answer(asker.number) is None
    assert keys_given(office.home, asker.plan.terms) == (1, 1)
    assert office.ending(asker.number)[0] == "failed"


def test_data_keys_are_encrypted_at_rest_and_a_backup_holds_no_key_in_the_clear(office, tmp_path):
    backup.write(office.home, tmp_path / "backup")
    key = office.home.broker.data_key(office.plan.terms).encode()
    assert not [p for p in office.home.path.rglob("*") if p.is_file() and key in p.read_bytes()]
    assert b"PRIVATE KEY" not in (tmp_path / "backup").read_bytes()
    assert restored(office, tmp_path).home.broker.data_key(office.plan.terms) == key.decode()


def forge(path, home):
    """As an evaluator could, who knows the storage key's public half."""
    with path.open("wb") as file:
        sealed = age.Encryptor(home.broker.recipient, file.write)
        archive.pack([archive.Entry("backup-version", data=b"1\n")], sealed.write)
        sealed.close()


def cut(path, home):
    path.write_bytes(path.read_bytes()[:-1])


def another_key(path, home):
    (home.path / "keys/storage.key").write_text(age.generate_identity())


@pytest.mark.parametrize("damage", [forge, cut, another_key])
def test_a_bad_backup_leaves_no_home(office, tmp_path, damage):
    backup.write(office.home, tmp_path / "backup")
    damage(tmp_path / "backup", office.home)
    with pytest.raises(InputError, match="cannot open"):
        restored(office, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup", "home"]


def test_only_its_owners_statement_resumes_a_dataset(office):
    resume, terms = office.plane.datasets.resume, office.plan.terms
    with pytest.raises(EvidenceError, match="not trusted"):
        resume(terms, office.resumption(terms, 5, key="operator"))
    with pytest.raises(InputError, match="another dataset"):
        resume(terms, office.resumption("0" * 64, 5))
