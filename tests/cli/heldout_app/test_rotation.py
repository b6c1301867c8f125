"""Keys are rotated and revoked between real runs in the simulator."""

import json
import shutil
from pathlib import Path

import pytest

from evaluator_rig import HELD, User, World
from heldout import bundle, files, statements
from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError, ReasonError
from heldout.formats.record import Member
from heldout_app.home import joining
from heldout_app.home.home import Home
from heldout_app.trust import rotation
from heldout_control.client.remote import Denied
from office import Asker, Office, changed, denial, keys_given


def failed(user, path, trust=None):
    done = user.heldout("verify", path, "--trust", trust or user.trust, "--json")
    checks = json.loads(done.stdout)["checks"]
    return [check["id"] for check in checks if check["status"] == "failed"]


def run(user, plan, status=0):
    return user.folder / user.json("run", plan, status=status)["bundle"]


def audited(user):
    user.says(0, "ledger", "-o", "ledger.jsonl")
    return user.json("audit", "ledger.jsonl", "--trust", user.trust)["verified"]


def new_node(user, site_key):
    key, folder = PrivateKey.generate(), user.home / "simulator"
    named = {"site": "simulator", "node": "simulated-node", "key": key.public}
    files.write(folder / "node.key", key.pem(), 0o600)
    files.write(folder / "node-cert.json", statements.certify_node(site_key, **named))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("first"))
    user.says(0, "init")
    office = Office(user)
    office.stage()
    office.home.courier(office.admit(office.fresh())).follow(lambda words: None)
    assert office.ending(1) == ("succeeded", None)
    return office


@pytest.fixture
def user(first, tmp_path):
    """A copy of a home that has made one run."""
    user = User(tmp_path)
    shutil.copytree(first.desk.home, user.home)
    user.old, user.same_plan = (
        first.desk.folder / "run-1.zip",
        next(first.desk.folder.glob("plan*")),
    )
    return user


@pytest.fixture
def office(first, user):
    return first.moved(user.home)


@pytest.mark.parametrize("role", ["operator", "broker"])
def test_old_bundles_and_datasets_outlast_two_rotations(user, tmp_path, role):
    auditors, thief = tmp_path / "auditor.toml", User(tmp_path / "thief")
    shutil.copy(user.trust, auditors)
    shutil.copytree(user.home, thief.home)
    printed = "".join(user.heldout("trust", "rotate", role).stdout for _ in range(2))
    new = run(user, user.same_plan)
    assert failed(user, new, auditors)
    auditors.write_text(auditors.read_text() + printed)
    assert auditors.read_text() == user.trust.read_text()
    assert failed(user, user.old) == failed(user, new) == []
    assert (user.home / f"keys/{role}.pub").read_bytes() == Home(user.home).key(role).public.pem()
    assert audited(user)
    assert failed(user, run(thief, user.same_plan)) == ["revocation"]


@pytest.mark.parametrize("whose", ["node", "site"])
def test_a_revoked_node_or_site_gets_no_key_and_its_successor_does(user, tmp_path, whose):
    site_key, careless = Home(user.home).key("simulator"), User(tmp_path / "careless")
    shutil.copytree(user.home, careless.home)
    if whose == "site":
        named, site_key = [site_key.public.id], PrivateKey.generate()
        user.says(0, "trust", "add", "site", "simulator", site_key.public.text)
    else:
        named = ["--node-of", user.old]
    assert "counts only in the first" in user.says(0, "trust", "revoke", *named)
    refused = run(user, user.same_plan, status=3)
    assert {Member.RELEASE, Member.PROLOG}.isdisjoint(bundle.read(refused).digests)
    assert "had been revoked" in user.says(3, "fetch", 2)
    assert user.json("datasets")["datasets"][0]["releases"] == 1
    new_node(user, site_key)
    assert failed(user, user.old) == failed(user, run(user, user.same_plan)) == []
    assert audited(user)
    assert failed(user, run(careless, user.same_plan)) == ["revocation"]


def test_keep_until_must_verify_and_all_keeps_nothing(user, office):
    def revoke(status, *more):
        return user.says(status, "trust", "revoke", "operator", *more, "--trust", user.trust)

    original, signed = user.trust.read_text(), bundle.read(user.old).content[Member.CHECKPOINT]
    for name, data in (("good", signed), ("bad", signed.replace(b"\n", b"\n1", 1))):
        (user.folder / name).write_bytes(data)
    later = office.admit(office.fresh(), PrivateKey.generate())
    for number in (1, later):  # both now lie under one checkpoint
        office.home.view.write_bundle(number, user.folder / f"{number}.zip")
    members = bundle.read(user.old).content
    bundle.write(user.folder / "bad.zip", members | {Member.PLAN: b"{}"})
    for bad in ("bad", "bad.zip"):
        assert "nothing was revoked" in revoke(4, "--keep-until", bad)
    assert "Nothing in a bundle" in user.says(2, "trust", "add", "operator", "x", user.old)
    for until in ("good", "1.zip"):
        user.trust.write_text(original)
        revoke(0, "--keep-until", until)
        assert (failed(user, "1.zip"), failed(user, f"{later}.zip")) == ([], ["revocation"])
    revoke(0, "--all")
    assert failed(user, "1.zip") == ["revocation"]
    assert "--all" in user.says(2, "trust", "revoke", office.home.settings.origin)


@pytest.mark.parametrize("role", ["operator", "broker"])
@pytest.mark.parametrize("cut", ["{}.next.key", "trust.toml", "{}.pub", "{}.key"])
def test_a_rotation_that_is_cut_off_loses_nothing(user, office, monkeypatch, role, cut):
    real = Path.replace

    def replace(path, target):
        if target.name == cut.format(role):
            raise OSError("the power failed")
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        user.says(2, "trust", "rotate", role)
    for _ in range(2):  # `office` is a process that was running all along
        asker = Asker(office, office.plan)
        assert asker.ask().wrapped_key
        office.plane.close(asker.number, {}, asker.job)
        assert office.ending(asker.number) == ("failed", "no-receipt")
        user.says(0, "trust", "rotate", role)
    assert len(office.home.trust.keys_of(role)) == 3
    assert office.home.trust.live().keys_of(role) == [office.home.key(role).public]


def test_a_release_under_way_survives_the_brokers_rotation(office):
    asker = Asker(office, office.plan)
    members = asker.request()
    office.plane.keys.log_request(asker.number, members)
    release = asker.ask_broker(members)
    rotation.rotate(office.home, "broker")
    office.plane.broker.deliver(office.plane.keys, release)
    assert asker.ask(members).wrapped_key
    office.plane.close(asker.number, {}, asker.job)
    assert office.ending(asker.number) == ("failed", "no-receipt")


def test_the_broker_is_not_rotated_under_an_unrecorded_denial(user, office):
    asker = Asker(office, office.plan)
    assert denial(asker.ask(asker.request(PrivateKey.generate())))
    assert f"run {asker.number} was denied" in user.says(2, "trust", "rotate", "broker")
    office.plane.close(asker.number, {}, asker.job)
    user.says(0, "trust", "rotate", "broker")
    assert office.ending(asker.number)[1] == "bad-key-request"


def test_a_revoked_key_signs_nothing_until_it_is_rotated(user, office):
    asker = Asker(office, office.plan)
    for role in ("operator", "broker"):
        user.says(0, "trust", "revoke", role)
    with pytest.raises(ReasonError, match="own key was revoked"):
        asker.ask()
    assert keys_given(office.home, office.plan.terms) == (1, 1)
    for step in (
        lambda: office.admit(office.fresh()),
        lambda: office.plane.close(asker.number, {}, asker.job),
    ):
        with pytest.raises(InputError, match="trust rotate operator"):
            step()
    user.says(0, "trust", "rotate", "operator")
    office.plane.close(asker.number, {}, asker.job)
    assert office.ending(asker.number)[0] == "failed"


def test_joined_homes_and_a_running_service_follow_rotations(tmp_path):
    world = World(tmp_path)
    operator, second = world.operator, PrivateKey.generate()
    with world.served, world.carrying():
        eve = world.evaluator(tmp_path / "eve")
        plan = eve.plan()
        old = run(eve, plan)
        printed = [operator.heldout("trust", "rotate", r).stdout for r in ("operator", "broker")]
        operator.says(0, "trust", "add", "site", "simulator", second.public.text)
        operator.says(0, "trust", "revoke", world.site_key)
        new_node(operator, second)
        assert "rotated" in eve.says(4, "seal", __file__, "-o", "x.sealed")
        assert second.public.text in eve.says(4, *world.joining("eve"))
        eve.trust.write_text(eve.trust.read_text() + "".join(printed))
        eve.says(0, "trust", "revoke", world.site_key)
        assert "revokes it" in eve.says(2, "seal", __file__, "-o", "x.sealed", *HELD)
        eve.says(0, "trust", "add", "site", "simulator", second.public.text)
        eve.says(0, *world.joining("eve"))
        eve.seal()
        eve.seal(*HELD)
        new = run(eve, plan)
        assert "new home" in eve.says(2, "trust", "rotate", "broker")

        late = User(tmp_path / "late")
        late.says(0, *world.joining("late"), "--site-key", second.public.id)
        late.seal(*HELD)
        late.says(0, "trust", "add", "evaluator", "eve", eve.home / "keys/evaluator.pub")
        assert failed(late, old) == failed(late, new) == []
        assert len(Home(late.home).trust.revoked) == 3

        operator.says(0, "trust", "revoke", eve.home / "keys/evaluator.pub")
        with pytest.raises(Denied, match="was revoked"):
            Home(eve.home).view.runs()
        assert len(Home(late.home).view.site_view().trust.revoked) == 3


def test_join_takes_no_claim_to_replace_another_partys_broker(office):
    rotation.rotate(office.home, "broker")
    view, mine = office.home.view.site_view(), PrivateKey.generate().public.id
    *others, broker = view.trust.keys
    greedy = changed(broker, replaces=[*broker.replaces, mine])
    keys, _ = joining._offered(changed(view, trust=changed(view.trust, keys=[*others, greedy])))
    assert keys[-1] == broker and broker.replaces
