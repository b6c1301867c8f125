"""The evaluator's commands, in an embedded home and against a real service and courier."""

import json
import os
import shutil
import time
import tomllib
from pathlib import Path

import pytest

from evaluator_rig import HELD, User, World, running
from heldout import statements
from heldout.crypto.keys import PrivateKey, PublicKey
from heldout.encoding import sha256
from heldout.formats.plan import Plan, Terms
from heldout.formats.record import Job
from heldout_app.evaluator import dataset_checks
from heldout_app.evaluator.broker_loop import BrokerLoop
from heldout_app.home import joining
from heldout_app.home.home import Home
from heldout_cli import api
from heldout_control.client.remote import RemoteView
from heldout_control.evaluator_view import EvaluatorView as LocalView
from heldout_control.interface import Deferred, KeyCase, Report
from office import changed
from rig import predicate, until


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    made = World(tmp_path_factory.mktemp("world"))
    with made.served:
        yield made


@pytest.fixture
def eve(world, tmp_path):
    user = world.evaluator(tmp_path)
    yield user
    desk = LocalView(Home(world.operator.home).plane, None)
    for run in desk.runs():  # so that no later courier starts them
        desk.cancel(run.run)


@pytest.fixture
def embedded(tmp_path):
    user = User(tmp_path)
    user.says(0, "init")
    return user


def lose_reply(monkeypatch, owner, name, arrives=True):
    real = getattr(owner, name)

    def once(*arguments):
        monkeypatch.setattr(owner, name, real)
        if arrives:
            real(*arguments)
        raise OSError("the connection was cut")

    monkeypatch.setattr(owner, name, once)


def sequences(operator, runs):
    plane = Home(operator.home).plane
    return [statements.unverified(Plan, plane.plan(run["run"])).sequence for run in runs]


def test_submit_status_wait_list_and_fetch_in_an_embedded_home(embedded):
    plan = embedded.plan()
    submitted = embedded.json("submit", plan)
    assert submitted["job"] and submitted["state"] != "admitted"
    assert "heldout wait 1" in embedded.says(0, "status", 1)
    assert "no record yet" in embedded.says(2, "fetch", 1)
    waited = embedded.json("wait", 1)
    assert (waited["metrics"], waited["key_holder"]) == ({"accuracy": 1}, "operator")
    assert embedded.json("fetch", 1) == waited
    assert (
        api.wait(
            api.submit(plan, home=embedded.home), embedded.folder / "2.zip", home=embedded.home
        ).run
        == 2
    )
    assert [run["run"] for run in embedded.json("list")["runs"]] == [2, 1]
    assert [run["run"] for run in embedded.json("list", "--before", 2)["runs"]] == [1]
    assert embedded.json("datasets")["datasets"][0]["releases"] == 2
    assert "no run 3" in embedded.says(2, "status", 3)


def test_an_embedded_home_has_no_second_party_to_hold_a_key(embedded):
    assert "heldout join" in embedded.says(2, "seal", __file__, "-o", "x.sealed", *HELD)
    assert "own broker" in embedded.says(2, "broker")
    assert "of its own" in embedded.says(2, "join", "http://127.0.0.1:1", "--code", "x")


def test_an_embedded_home_notices_its_older_ledger(embedded):
    sealed, ledger = embedded.seal(), embedded.home / "ledger.sqlite"
    older = ledger.read_bytes()
    later = embedded.seal()
    embedded.says(0, "list")
    ledger.write_bytes(older)
    plan = embedded.plan(sealed=sealed)
    assert "heldout resume" in embedded.says(4, "submit", plan)
    assert embedded.json("submit", plan, status=3)["reason"] == "dataset-frozen"
    assert "heldout resume" in embedded.says(2, "check", embedded.plan(sealed=later))
    for dataset in (sealed, later):
        embedded.says(0, "resume", dataset, "--releases", 0)
        embedded.says(0, "check", embedded.plan(sealed=dataset))


def test_join_survives_a_lost_reply_and_renews_with_the_same_keys(world, tmp_path, monkeypatch):
    user, command = User(tmp_path), world.joining("lossy")
    lose_reply(monkeypatch, joining, "sign_in")
    assert "was cut" in user.says(2, *command)
    assert "unconfirmed" in user.says(0, *command[:-2], stdin=command[-1] + "\n")
    home = Home(user.home)
    key = home.key("evaluator").public
    assert home.trust.keys_of("evaluator") == [key]
    assert key in Home(world.operator.home).trust.keys_of("evaluator")
    for path in (user.home / "credential.toml", *user.home.glob("keys/*.key"), user.home):
        assert not path.stat().st_mode & 0o077, path
    world.served.credentials.revoke("lossy")
    assert "join" in user.says(2, "list")
    user.says(0, *world.joining("lossy"))
    assert (user.json("list"), home.key("evaluator").public) == ({"runs": []}, key)
    assert "operator's home" in user.says(2, "invite", "x", "--role", "auditor")


def test_a_site_is_confirmed_only_by_its_own_key(world, tmp_path):
    user, command, wrong = User(tmp_path), world.joining("careful"), PrivateKey.generate().public
    assert "none was confirmed" in user.says(2, *command, "--site-key", wrong.text)
    assert not (user.home / "home.toml").exists()
    user.says(0, *command)
    seal = ("seal", __file__, "-o", "x.sealed", "--key-holder", "evaluator")
    assert "--site-key" in user.says(2, *seal)
    user.trust.write_text("# my note\n" + user.trust.read_text())
    user.says(2, "join", "--site-key", wrong.id)
    assert Home(user.home).trust.sites[0].unconfirmed
    user.says(0, "join", "--site-key", PublicKey.from_text(world.site_key).id)
    assert user.trust.read_text().startswith("# my note")
    assert "minimum level: centre" in user.says(0, *seal)


@pytest.mark.parametrize("whose", ["operator", "site"])
def test_a_changed_key_is_not_taken(world, eve, whose):
    old = world.site_key if whose == "site" else Home(eve.home).trust.keys_of(whose)[0].text
    text = eve.trust.read_text().replace(old, PrivateKey.generate().public.text)
    eve.trust.write_text(text)
    assert old in eve.says(4, *world.joining(eve.folder.name))
    assert eve.trust.read_text() == text


def test_a_courier_gets_the_site_file_without_ssh(world, tmp_path, monkeypatch):
    real = RemoteView.site_view

    def far(desk):
        view = real(desk)
        site = view.site.model_dump() | {
            "spool": "/s",
            "slurm": {"partition": "p", "ssh": "centre"},
        }
        return changed(view, site=type(view.site).parse(site))

    monkeypatch.setattr(RemoteView, "site_view", far)
    user = User(tmp_path)
    user.says(0, *world.joining("carrier", "courier"))
    assert tomllib.loads((user.home / "site.toml").read_text())["slurm"] == {"partition": "p"}
    assert Home(user.home).courier_plane.work().now


def test_a_failed_seal_leaves_no_file_and_no_key(eve, monkeypatch):
    lose_reply(monkeypatch, RemoteView, "register", arrives=False)
    eve.says(2, "seal", __file__, "-o", "x.sealed", *HELD)
    assert [path.name for path in eve.folder.iterdir()] == ["home"]
    assert eve.json("datasets") == {"datasets": []}


@pytest.mark.parametrize("arrives", [True, False])
def test_a_submit_that_was_cut_off_makes_one_run_and_no_gap(world, eve, monkeypatch, arrives):
    sealed = eve.seal()
    plan, other = eve.plan(sealed=sealed), eve.plan(sealed=sealed, name="other")
    lose_reply(monkeypatch, RemoteView, "admit", arrives)
    assert "will not make a second run" in eve.says(2, "submit", plan)
    eve.says(0, "submit", plan)
    assert len(eve.json("list")["runs"]) == 1
    lose_reply(monkeypatch, RemoteView, "admit", arrives)
    eve.says(2, "submit", plan)
    assert "was cut off" in eve.says(0, "submit", other)
    assert sequences(world.operator, eve.json("list")["runs"]) == [3, 2, 1]


def test_a_submit_killed_before_it_counted_leaves_no_gap(world, eve):
    plan = eve.plan()
    first = eve.json("submit", plan)
    signed = statements.unverified(Plan, Home(world.operator.home).plane.plan(first["run"]))
    unsent = changed(signed, nonce="1" * 32, sequence=2)
    kept = eve.home / "outbox" / f"{signed.terms}.json"
    kept.write_bytes(statements.sign(Home(eve.home).key("evaluator"), unsent))
    for _ in range(2):
        eve.says(0, "submit", plan)
    assert sequences(world.operator, eve.json("list")["runs"]) == [3, 2, 1]


def test_status_says_what_a_run_waits_for(world, eve):
    said = eve.says(0, "submit", eve.plan(sealed=eve.seal(*HELD)))
    assert "will need your broker" in said and "No courier has been heard" in said
    plane, number = Home(world.operator.home).plane, eve.json("list")["runs"][0]["run"]
    job = {"scheduler": "slurm", "id": "7", "state": "PENDING", "partition": "p", "sharing": ""}
    job |= {"exit_code": None, "node": None, "exclusive": True, "config": None}
    plane.note(number, "submitted", job=Job.parse(job))
    plane.report({number: Report(doing="queued \u202e", pending_reason="Priority")})
    said = eve.says(0, "status", number)
    assert "queued (Priority)" in said and "\u202e" not in said and "No courier" not in said
    assert eve.json("status", number)["pending_reason"] == "Priority"
    assert eve.json("cancel", number, "--no-wait")["state"] == "stopping"
    plane.close(number, {}, None)


def test_other_terms_from_the_plane_are_refused(eve, monkeypatch):
    sealed, home = eve.seal("--max-runs", 1), Home(eve.home)
    view = home.view.dataset(sha256(sealed.read_bytes()))
    looser = changed(statements.unverified(Terms, view.envelope), max_runs=None)
    forged = changed(view, envelope=statements.sign(home.key("evaluator"), looser))
    monkeypatch.setattr(RemoteView, "dataset", lambda *_: forged)
    assert "other terms" in eve.says(4, "submit", eve.plan(sealed=sealed))


def test_fetch_keeps_only_a_true_bundle_of_that_run(eve, monkeypatch):
    plan = eve.plan(sealed=eve.seal("--min-level", "centre"))
    first, second = (eve.json("submit", plan, status=3)["run"] for _ in range(2))
    assert eve.json("fetch", first, "--bundle", "a.zip", status=3)["outcome"] == "refused"
    kept = (eve.folder / "a.zip").read_bytes()
    (eve.home / "runs" / str(first)).write_text("0" * 64)
    assert "not of your run" in eve.says(4, "fetch", first)
    shutil.rmtree(eve.home / "runs")
    for given, fault in ((kept, "not of your run"), (kept[:-99], "")):
        monkeypatch.setattr(RemoteView, "write_bundle", lambda _, n, p, b=given: p.write_bytes(b))
        assert fault in eve.says(4, "fetch", second, "--bundle", "a.zip")
    assert [path.read_bytes() for path in eve.folder.glob("*.zip")] == [kept]
    assert not list(eve.folder.glob(".*"))


def test_a_key_that_the_evaluator_holds(world, eve):
    sealed = eve.seal(*HELD, "--max-runs", 2, text="a canary item")
    plan, key = eve.plan(sealed=sealed), eve.key(sealed)
    with world.carrying():
        ran = eve.json("run", plan, "--bundle", "a.zip")
        assert (ran["metrics"], eve.verify("a.zip")[1]["key_holder"]) == (
            {"accuracy": 1},
            "evaluator",
        )
        number = eve.json("submit", plan)["run"]
        until(lambda: Home(eve.home).view.status(number).state == "awaiting-key")
        assert "is waiting for your broker" in eve.says(0, "status", number)
        with running(eve, "broker", "--poll-seconds", 0.2) as broker:
            broker.stdout.readline()
            assert "release 2 of 2" in broker.stdout.readline()
            until(lambda: Home(eve.home).view.status(number).outcome)
        assert broker.returncode == 0
    assert eve.json("fetch", number)["outcome"] == "succeeded"
    terms = predicate(eve.folder / "a.zip", "plan.json")["terms"]
    assert Home(world.operator.home).broker.data_key(terms) is None
    for path in filter(Path.is_file, world.operator.home.rglob("*")):
        assert not any(s in path.read_bytes() for s in (key.encode(), b"a canary item")), path


def test_an_unconfirmed_site_gets_no_key(world, eve):
    plan = eve.plan(sealed=eve.seal(*HELD))
    number = eve.json("submit", plan)["run"]
    eve.trust.write_text(eve.trust.read_text() + "unconfirmed = true\n")
    assert "unconfirmed" in eve.says(2, "submit", plan)
    with world.carrying():
        assert "denied the key" in eve.says(3, "wait", number)
    assert eve.json("datasets")["datasets"][0]["releases_known_here"] == 0


def test_the_broker_goes_on_past_a_bad_case(eve, monkeypatch):
    home, said = Home(eve.home), []
    case = {"terms": "0" * 64, "members": {}, "job": None, "releases": 0}
    brokers = (home.broker.id, home.site_view.broker, home.broker.id)
    cases = [KeyCase(run=n, broker=broker, **case) for n, broker in enumerate(brokers, 1)]
    monkeypatch.setattr(RemoteView, "key_cases", lambda _: cases)
    broker_loop = BrokerLoop(home, said.append)
    broker_loop.step()
    broker_loop.step()
    assert [line.partition(":")[0] for line in said] == ["run 1", "run 3"]


def test_the_broker_does_not_believe_a_list_from_before_it_slept(eve, monkeypatch):
    home, said, real = Home(eve.home), [], time.time
    case = {"terms": "0" * 64, "members": {}, "job": None, "releases": 0, "broker": home.broker.id}
    monkeypatch.setattr(RemoteView, "key_cases", lambda _: [KeyCase(run=n, **case) for n in (1, 2)])

    def sleep(line):
        said.append(line)
        monkeypatch.setattr(time, "time", lambda: real() + 600)

    BrokerLoop(home, sleep).step()
    assert [line.partition(":")[0] for line in said] == ["run 1"]


def test_a_remote_courier_is_told_to_wait_for_the_broker(world, eve):
    number = eve.json("submit", eve.plan(sealed=eve.seal(*HELD)))["run"]
    with pytest.raises(Deferred, match=f"`heldout wait {number}`"):
        world.served.party("waiting-courier", "courier").courier.claim(number, "token")


def test_a_revocation_after_a_lost_answer_leaves_a_history_that_audits(world, eve, monkeypatch):
    sealed, operator = eve.seal(*HELD), Home(world.operator.home)
    number = eve.json("submit", eve.plan(sealed=sealed))["run"]
    courier, broker_loop = operator.courier(number), BrokerLoop(Home(eve.home), lambda line: None)
    broker_loop.step()
    until(lambda: "evaluator's key broker" in courier.step())
    lose_reply(monkeypatch, RemoteView, "log_answer", arrives=False)
    broker_loop.step()
    eve.says(0, "revoke", sealed, "--yes")
    assert list(operator.plane.runs.get(number).events)[-2:] == ["released", "stopping"]
    courier.follow(lambda words: None)
    assert eve.json("wait", number, status=3)["reason"] == "dataset-revoked"
    assert predicate(eve.folder / f"run-{number}.zip", "run.json")["release"] is None
    eve.says(0, "ledger", "-o", "ledger.jsonl")
    assert eve.json("audit", "ledger.jsonl", "--trust", eve.trust)["datasets"][0]["releases"] == 1


def test_revoke_and_wait_with_the_service_down(world, eve):
    sealed = eve.seal()
    plan, operator = eve.plan(sealed=sealed), Home(world.operator.home)
    submitted = eve.json("submit", plan)
    assert "--yes" in eve.says(2, "revoke", sealed) and eve.key(sealed)
    with world.down():
        assert "operator still has a copy" in eve.says(2, "revoke", sealed, "--yes")
        assert eve.key(sealed) is None
        waiter = eve.start("wait", submitted["run"], "--json")
        assert "still trying" in waiter.stderr.readline()
    (listed,) = eve.json("datasets")["datasets"]
    assert listed["standing"] == "revoked-here-only" and operator.broker.data_key(
        submitted["terms"]
    )
    eve.says(0, "revoke", listed["sha256"][:16], "--yes")
    assert operator.broker.data_key(submitted["terms"]) is None
    operator.courier(submitted["run"]).follow(lambda words: None)
    assert json.loads(waiter.communicate(timeout=60)[0])["reason"] == "dataset-revoked"
    assert eve.json("submit", plan, status=3)["reason"] == "dataset-revoked"


def test_send_goes_past_the_control_plane(world, eve, monkeypatch):
    ssh = eve.folder / "bin/ssh"  # runs the far end here
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/sh\nfor last; do :; done\nexec sh -c "$last"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    sealed, spool = eve.seal(), world.operator.home / "spool"
    digest, to = sha256(sealed.read_bytes()), f"--to=centre:{spool}"
    assert "nothing was sent" in eve.says(2, "send", sealed, __file__, to)
    assert "whole path" in eve.says(2, "send", sealed, "--to=centre")
    assert not list(spool.rglob(digest))
    eve.says(0, "send", sealed, to)
    (copy,) = spool.rglob(digest)
    assert copy.read_bytes() == sealed.read_bytes()
    copy.write_bytes(bytes(copy.stat().st_size))
    plan = eve.plan(sealed=sealed)
    number = eve.json("submit", plan)["run"]
    assert not (world.operator.home / "blobs" / digest).exists()
    with world.carrying():  # the copy was spoilt, so the next submit uploads it
        assert eve.json("wait", number, status=3)["reason"] == "ciphertext-mismatch"
    eve.says(0, "submit", plan)
    assert (world.operator.home / "blobs" / digest).exists()


def test_a_home_restored_in_secret_gets_no_spent_release_again(tmp_path):
    world = World(tmp_path)
    with world.served:
        eve, theirs = world.evaluator(tmp_path / "eve"), world.operator.home
        sealed, shared, gone = eve.seal(*HELD, "--max-runs", 1), eve.seal(), eve.seal()
        plan, second = eve.plan(sealed=sealed), eve.plan(sealed=shared)
        backup = {path: path.read_bytes() for path in theirs.glob("*.sqlite")}
        with world.carrying():
            eve.says(0, "run", plan)
            eve.says(0, "run", second)
        eve.says(0, "revoke", gone, "--yes")
        with world.down():
            for path, data in backup.items():
                path.write_bytes(data)
        for command in (("submit", plan), ("broker",), ("wait", 1)):
            assert "heldout resume" in eve.says(4, *command)
        assert "heldout resume" in eve.says(0, "list")
        for dataset in (sealed, shared):
            assert "knows of 1 releases" in eve.says(2, "resume", dataset, "--releases", 0)
        assert "Accepted" in eve.says(0, "resume")
        (evidence,) = (eve.home / "rewinds").iterdir()
        assert evidence.read_text().startswith(Home(theirs).settings.origin)
        assert eve.json("datasets")["datasets"][2]["standing"] == "revoked"
        assert "counts 0 releases" in eve.says(4, "submit", second)
        terms = predicate(eve.folder / "run-1.zip", "plan.json")["terms"]
        Home(eve.home).broker._db.rows("UPDATE datasets SET heard = 0 WHERE terms = ?", terms)
        with world.carrying():  # the gate has forgotten the release, and the broker has not
            assert eve.json("run", plan, status=3)["reason"] == "max-runs-reached"
        eve.says(0, "resume", shared, "--releases", 1)
        assert "used: 1 of" in eve.says(0, "check", second)


def test_a_restored_evaluator_gives_the_count_and_the_operator_cannot_lower_it(world, eve):
    sealed, ledger = eve.seal(*HELD, "--max-runs", 2), Home(world.operator.home).plane.ledger
    plan = eve.plan(sealed=sealed)
    eve.says(0, "backup", "-o", "backup")
    waiting, later = (eve.json("submit", plan)["run"] for _ in range(2))
    eve.home.rename(eve.folder / "old")
    assert "frozen" in eve.says(0, "restore", "backup", "--storage-key", "old/keys/storage.key")
    assert "heldout resume" in eve.says(2, "submit", plan)
    LocalView(Home(world.operator.home).plane, None).cancel(later)
    with world.carrying():
        assert eve.json("wait", waiting, status=3)["reason"] == "dataset-frozen"
    eve.says(0, "resume", sealed, "--releases", 1)
    last = eve.json("submit", plan)["run"]
    assert sequences(world.operator, [{"run": last}]) == [3]
    eve.says(0, "resume", sealed, "--releases", 2)
    ledger.db.rows(
        "UPDATE datasets SET releases = 0 WHERE ciphertext = ?", sha256(sealed.read_bytes())
    )
    with world.carrying():
        assert eve.json("wait", last, status=3)["reason"] == "max-runs-reached"


def test_a_cancel_that_the_operator_ignores_still_gets_no_key(world, eve, monkeypatch):
    run = eve.json("submit", eve.plan(sealed=eve.seal(*HELD)))["run"]
    monkeypatch.setattr(RemoteView, "cancel", RemoteView.status)
    eve.says(0, "cancel", run, "--no-wait")
    with world.carrying():
        assert eve.json("wait", run, status=3)["reason"] == "cancelled"
    assert eve.json("datasets")["datasets"][0]["releases_known_here"] == 0


def test_a_plane_that_hangs_cannot_put_off_a_revocation(eve, monkeypatch):
    sealed, real = eve.seal(*HELD), RemoteView.consistency

    def meanwhile(desk, since):
        monkeypatch.setattr(RemoteView, "consistency", real)
        eve.says(0, "revoke", sealed, "--yes")
        return real(desk, since)

    monkeypatch.setattr(RemoteView, "consistency", meanwhile)
    dataset_checks.follow(Home(eve.home))
    assert eve.key(sealed) is None


def test_submit_remembers_a_checkpoint_that_holds_its_run(world, eve):
    eve.json("submit", eve.plan())
    size = Home(world.operator.home).plane.ledger.size()
    assert Home(eve.home).broker.checkpoint().split()[1] == b"%d" % size
