"""Witnesses against a real service, whose ledger grows, goes back and forks."""

import base64
import hashlib
import shlex
import shutil

import pytest

from evaluator_rig import User, World, running
from heldout import bundle
from heldout.crypto import signed_note
from heldout.crypto.keys import PrivateKey
from heldout.errors import EvidenceError, InputError
from heldout.formats.record import Member
from heldout.verdict import ledger_proof
from heldout_app.auditor import witness as witnessing
from heldout_app.home.home import Home
from heldout_control.client.remote import RemoteWitness
from office import changed


class Watched(World):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder, self.plane = folder, Home(self.operator.home).plane

    def witness(self, name, listed=True):
        user = User(self.folder / name)
        user.says(0, *self.joining(name, "auditor"))
        user.adding = shlex.split(user.says(0, "witness", "--entry").splitlines()[0])[2:]
        if listed:
            self.operator.says(0, *user.adding)
        return user

    def grow(self, events=1):
        for _ in range(events):
            self.plane.ledger.append("restored", "0" * 64, None, ciphertext="0" * 64)
        return self.plane.ledger.size()

    def cut(self, size):
        db = self.plane.ledger.db
        db.rows("DELETE FROM events WHERE position >= ?", size)
        db.rows("DELETE FROM tree WHERE (position + 1) << level > ?", size)
        db.rows("DELETE FROM cosignatures WHERE size > ?", size)

    def names(self, covering):
        return ledger_proof.witnesses(self.plane.cosignatures.best(covering)[1], self.plane.trust())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    made = Watched(tmp_path_factory.mktemp("watched"))
    with made.served:
        yield made


def test_a_cosignature_is_as_the_specification_lays_it_out():
    key, text = PrivateKey.generate(), b"log\n3\n" + base64.b64encode(bytes(32)) + b"\n"
    signed = signed_note.sign_checkpoint(
        signed_note.Checkpoint("log", 3, bytes(32)), PrivateKey.generate()
    )
    raw = hashlib.sha256(b"w\n\x04" + key.public.raw).digest()[:4] + bytes(6) + b"\x01\x02"
    raw += key.sign(b"cosignature/v1\ntime 258\n" + text)
    assert (
        signed_note.cosignature(signed, "w", key, 258)
        == "— w ".encode() + base64.b64encode(raw) + b"\n"
    )


def test_witnesses_converge_while_the_ledger_grows(world):
    users = [world.witness(name) for name in "abc"]
    assert "at 0 events" in users[0].says(0, "witness")
    for _ in range(2):
        needed = world.grow()
        for user in (users[0], users[0], users[1], users[0], users[2]):
            assert f"at {world.grow()} events" in user.says(0, "witness")
        assert world.names(needed) == ["a", "b", "c"]
    assert "Nothing new" in users[2].says(0, "witness")
    world.operator.says(0, "trust", "revoke", "b", "--all")
    assert "— b ".encode() not in world.plane.cosignatures.best(needed)[1]
    assert "--entry" in users[1].says(2, "witness")
    assert world.names(world.grow()) == []


@pytest.mark.parametrize(("regrown", "found"), [(0, "ROLLBACK"), (2, "FORK"), (5, "FORK")])
def test_a_rollback_or_fork_is_reported_and_never_cosigned(world, regrown, found):
    user, size = world.witness(f"w{regrown}"), world.grow(3)
    user.says(0, "witness")
    memory = (user.home / "witness/checkpoint").read_bytes()
    world.cut(size - 2)
    world.grow(regrown)
    for options in ((), ("--follow",)):
        assert found in user.says(4, "witness", *options)
    assert (user.home / "witness/checkpoint").read_bytes() == memory
    assert f"w{regrown}" not in world.names(world.plane.ledger.size())
    kept = [path.read_bytes() for path in user.home.glob("witness/conflict-*")]
    trees = {ledger_proof.trusted_checkpoint(signed, world.plane.trust()) for signed in kept}
    assert sum(tree.size == size for tree in trees) == (2 if found == "FORK" else 1) <= len(trees)


def test_a_wrong_proof_alone_proves_no_fork(world, monkeypatch):
    user, real = world.witness("doubter"), RemoteWitness.offer
    world.grow()
    user.says(0, "witness")
    size = world.grow()
    monkeypatch.setattr(RemoteWitness, "offer", lambda *given: changed(real(*given), path=[]))
    assert "Neither a fork nor a rollback" in user.says(4, "witness")
    assert world.names(size) == []


def test_nothing_is_cosigned_that_is_not_remembered(world, monkeypatch):
    user, size = world.witness("forgetful"), world.grow()

    def full(*arguments):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(witnessing.files, "write", full)
        user.says(2, "witness")
    assert "forgetful" not in world.names(0) + world.names(size)
    with monkeypatch.context() as patch:
        patch.setattr(RemoteWitness, "cosign", full)
        user.says(2, "witness")
    user.says(0, "witness")
    assert world.names(size) == ["forgetful"]
    shutil.rmtree(user.home / "witness")
    assert "could cosign a fork" in user.says(2, "witness")


def test_the_plane_keeps_only_trusted_cosignatures_of_its_own_checkpoints(world):
    user, size = world.witness("careful"), world.grow(2)
    key, ours = Home(user.home).key("witness"), world.plane.ledger.checkpoint(size)
    plane = RemoteWitness(world.served.party("poster", "auditor").connection)
    for claimed, name, signer, error in (
        (size - 1, "careful", key, EvidenceError),
        (size + 1, "careful", key, InputError),
        (size, "careful", PrivateKey.generate(), InputError),
        (size, "other", key, InputError),
        (size, "operator", Home(world.operator.home).key("operator"), InputError),
    ):
        with pytest.raises(error):
            plane.cosign(claimed, signed_note.cosignature(ours, name, signer, 1))
    assert not world.plane.ledger.db.one("SELECT 1 FROM cosignatures WHERE size >= ?", size - 1)
    assert "another party" in world.operator.says(2, "witness")


def test_a_run_waits_for_the_witness_that_its_home_requires(tmp_path, monkeypatch):
    world = Watched(tmp_path)
    with world.served, world.carrying():
        witness, eve = world.witness("w"), world.evaluator(tmp_path / "eve")
        assert "auditor's code" in eve.says(2, "witness")
        eve.says(0, *witness.adding)
        eve.says(0, "trust", "require-witnesses", 1)
        monkeypatch.setenv("HELDOUT_WITNESS_SECONDS", "0")
        assert "heldout wait 1" in eve.says(4, "run", eve.plan())
        assert not (eve.folder / "run-1.zip").exists()
        assert eve.json("status", 1)["outcome"] == "succeeded"
        monkeypatch.delenv("HELDOUT_WITNESS_SECONDS")
        with running(witness, "witness", "--follow", "--poll-seconds", "0.2"):
            eve.says(0, "wait", 1)
        covered = world.plane.ledger.size()
        world.grow()
        eve.says(0, "fetch", 1)
        eve.says(0, "ledger", "-o", "ledger.jsonl")
    signed = bundle.read(eve.folder / "run-1.zip").content[Member.CHECKPOINT]
    assert ledger_proof.trusted_checkpoint(signed, world.plane.trust()).size == covered
    assert eve.json("verify", "run-1.zip", "--trust", eve.trust)["witnesses"] == ["w"]
    assert eve.json("audit", "ledger.jsonl", "--trust", eve.trust)["witnesses"] == ["w"]
