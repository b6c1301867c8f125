"""What users stored with a release still opens, whole. tests/frozen/freeze.py made the samples."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from checkout import CHECKOUT
from evaluator_rig import User
from heldout.config import config_files
from heldout.crypto import age
from heldout.errors import InputError
from heldout_app.evaluator.sweep import folder
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_app.reproduce.image_build import recipe, store
from heldout_node.setup import changes

SAMPLES = sorted((CHECKOUT / "tests/frozen").glob("*.tar.xz"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def user(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return User(tmp_path)


def elsewhere(user, home):
    other = User(user.folder)
    other.home = user.folder / home
    return other


def test_there_is_a_sample():
    assert [path.name for path in SAMPLES][:2] == ["v1.tar.xz", "v2.tar.xz"]


def test_bundles_verify_and_their_results_open(user):
    then = json.loads((user.folder / "verdict.json").read_text())
    now = user.json("verify", "succeeded.zip", "--trust", user.trust)
    assert then.keys() <= now.keys()
    assert then.pop("digests").items() <= now["digests"].items()
    for field in then.keys() - {"checks", "layers", "not_established", "operators_word"}:
        assert now[field] == then[field], field
    refused = user.json("verify", "refused.zip", "--trust", user.trust, status=3)
    assert (refused["verified"], refused["reason"]) == (True, "level-too-low")
    lab = user.json("verify", "lab.zip", "--trust", "lab-trust.toml")
    assert (lab["level"], lab["metrics"]) == ("centre", {"accuracy": 0.9861})
    user.says(0, "open", "sweep/1.zip", "-o", "opened")
    opened = {p.name: p.read_text() for p in (user.folder / "opened").rglob("*") if p.is_file()}
    assert json.loads(opened["metrics.json"]) == {"size": 6}
    assert [json.loads(opened[f"{n}.json"])["version"] for n in ("execution", "network")] == [1, 1]


def test_the_home_goes_on_where_it_left_off(user):
    user.says(0, "fetch", 1, "--bundle", "fetched.zip")
    assert user.json("replay", "succeeded.zip", "--bundle", "again.zip")["run"] == 4
    assert user.json("run", "plan.toml", "--bundle", "new.zip")["metrics"] == {"accuracy": 1}
    assert user.json("run", "plan.toml", "--bundle", "x.zip", status=3)["reason"] == (
        "max-runs-reached"
    )
    user.says(0, "compare", "succeeded.zip", "new.zip")
    assert "revoked" in user.says(0, "datasets")
    assert "joined" in user.says(0, "credentials")
    user.says(0, "ledger", "-o", "now.jsonl")
    for export, runs in (("ledger.jsonl", 3), ("now.jsonl", 6)):
        audit = user.json("audit", export, "--trust", user.trust)
        assert sum(len(dataset["runs"]) for dataset in audit["datasets"]) == runs


def test_a_backup_restores(user):
    restored = elsewhere(user, "restored")
    restored.says(0, "restore", "backup.age", "--storage-key", "home/keys/storage.key")
    assert restored.json("fetch", 1, "--bundle", "fetched.zip")["metrics"] == {"accuracy": 1}


def test_a_sweep_and_a_handover_open(user):
    swept, trusts = user.folder / "sweep", {"own": Home(user.home).trust}
    [run] = folder.runs(swept, folder.listing(swept), trusts)
    assert run.verdict.metrics == {"size": 6}
    assert "with seeds 1" in user.says(0, "sweep", "sweep.toml", "-o", "new", "--dry-run")
    user.says(0, "import", "handover.zip", "-o", "imported")
    [plan] = (user.folder / "imported").rglob("lone.toml")
    ran = user.json("run", plan, "--bundle", "again.zip")
    assert [claim["status"] for claim in ran["claims"]] == ["within"]
    user.says(0, "compare", "sweep/1.zip", "again.zip")


def test_joined_homes_open(user):
    joined, witness = (Home(user.folder / name) for name in ("joined", "witness"))
    sealed = user.folder / "joined.sealed"
    assert b"an item" in age.decrypt(elsewhere(user, "joined").key(sealed), sealed.read_bytes())
    credential = config_files.load(
        creation.Credential, joined.path / creation.CREDENTIAL, "credential"
    )
    assert (credential.role, credential.url) == ("evaluator", joined.settings.url)
    remembered = (witness.path / "witness/checkpoint").read_bytes()
    plane = Home(user.home).plane
    size = int(remembered.splitlines()[1])
    assert remembered.splitlines()[:3] == plane.ledger.checkpoint(size).splitlines()[:3]
    user.says(0, "fetch", 1, "--bundle", "fetched.zip")
    assert user.json("verify", "fetched.zip", "--trust", user.trust)["witnesses"] == ["witness"]


def test_recipes_and_the_store_of_images_open(user):
    assert recipe.read(user.folder / "recipe.toml").source == "source"
    [entry], [failure] = ((user.home / "images" / n).glob("*.json") for n in ("builds", "failures"))
    found = store.Entry.parse(json.loads(entry.read_text()))
    with pytest.raises(InputError, match=f"{found.image}.sif is gone"):
        store.Store(user.home).find(found.key)
    assert store.Failure.parse(json.loads(failure.read_text())).output == "it went wrong\n"


def test_a_centres_files_render_install_and_uninstall(user):
    user.says(0, "site", "render", "centre.toml", "-o", "again")
    assert "Nothing to change" in user.says(0, "site", "install", "rendered", "--root=node")
    user.says(0, "site", "uninstall", "--root=node")
    assert {path.name for path in (user.folder / "node").rglob("*")} == {"etc", "passwd", "group"}


@pytest.mark.parametrize("name", ["ledger", "broker", "board", "credentials", "sessions"])
def test_a_database_from_a_later_release_is_refused(user, name):
    with closing(sqlite3.connect(user.home / f"{name}.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.execute("PRAGMA user_version = 99")
    command = {"credentials": "credentials", "sessions": "console"}.get(name, "list")
    assert "Upgrade heldout" in user.says(2, command)


@pytest.mark.parametrize("name", ["rendered/node.json", "node/etc/heldout/installed.json"])
def test_a_nodes_file_from_a_later_release_is_refused(user, name):
    path = user.folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="Upgrade heldout"):
        changes.install(user.folder / "rendered", user.folder / "node")
