"""Invitations and credentials: single use, renewal, expiry, revocation and enrolment."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from heldout.crypto.keys import PrivateKey
from heldout.errors import InputError
from heldout_app.home import home as homes
from heldout_cli.commands.operator.service import credentials_of
from heldout_control.client.remote import Denied, RemoteView, sign_in
from heldout_control.service.credentials import DAY
from heldout_control.service.wire import SignIn
from office import changed
from service_rig import Served


def new_keys():
    return PrivateKey.generate(), PrivateKey.generate()


@pytest.fixture
def home(tmp_path):
    homes.create(tmp_path / "home")
    return homes.Home(tmp_path / "home")


@pytest.fixture
def book(home):
    return credentials_of(home)


def join(book, name, keys, token, role="evaluator"):
    return book.sign_in(SignIn.signed(book.invite(name, role, 30), token, *keys))


def test_only_an_evaluators_keys_are_enrolled_and_nothing_secret_is_stored(home, book):
    keys, before = new_keys(), home.trust.keys
    join(book, "carrier", new_keys(), "courier's token", "courier")
    assert home.trust.keys == before
    code = book.invite("alice", "evaluator", 1)
    assert book.sign_in(SignIn.signed(code, "a long token", *keys)).owner == keys[0].public.id
    added = [(k.role, k.name, k.key) for k in home.trust.keys if k not in before]
    roles = zip(("evaluator", "broker"), keys, strict=True)
    assert added == [(role, "alice", key.public.text) for role, key in roles]
    stored = (home.path / "credentials.sqlite").read_bytes()
    assert code.encode() not in stored
    assert b"a long token" not in stored


@pytest.mark.parametrize("role", ["evaluator", "auditor"])
def test_a_code_serves_one_party_who_may_repeat_it(book, role):
    code, racers = book.invite("ann", role, 1), [new_keys() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        requests = [SignIn.signed(code, f"token-{i}", *keys) for i, keys in enumerate(racers)]
        errors = [done.exception() for done in [pool.submit(book.sign_in, r) for r in requests]]
    assert sum(isinstance(error, Denied) for error in errors) == 7
    won = errors.index(None)
    assert book.sign_in(requests[won]) == book.check(f"token-{won}")
    assert book.sign_in(SignIn.signed(code, "again", *racers[won])) == book.check("again")
    with pytest.raises(Denied, match="not known"):
        book.check(f"token-{won}")


def test_both_keys_must_be_proved_for_this_code_and_token(home, book):
    code, keys, before = book.invite("ann", "evaluator", 1), new_keys(), home.trust
    good, other = SignIn.signed(code, "token", *keys), PrivateKey.generate().public.text
    for bad in (
        changed(good, evaluator=other),
        changed(good, broker=other),
        changed(good, evaluator_signature=good.broker_signature),
        changed(good, broker_signature=good.evaluator_signature),
        changed(good, token_digest="0" * 64),
        changed(SignIn.signed("another", "token", *keys), code=code),
        SignIn.signed(code, "token", keys[0], keys[0]),
    ):
        with pytest.raises(Denied, match="not signed"):
            book.sign_in(bad)
    assert home.trust == before
    assert book.sign_in(good).name == "ann"


def test_nobody_takes_over_a_name_a_key_or_a_token(home, book):
    keys, untouched = new_keys(), (home.path / "trust.toml").read_text()
    alice = join(book, "alice", keys, "hers")
    before = home.trust
    for name, offered, token, said in (
        ("alice", new_keys(), "his", "belongs to other keys"),
        ("operator", new_keys(), "his", "belongs to other keys"),
        ("bob", keys, "his", "under another name"),
        ("bob", (home.key("simulator"), new_keys()[1]), "his", "under another name"),
        ("bob", new_keys(), "hers", "token is in use"),
    ):
        with pytest.raises(InputError, match=said):
            join(book, name, offered, token)
    with pytest.raises(InputError, match="has the role evaluator"):
        book.invite("alice", "operator", 1)
    assert (home.trust, book.check("hers")) == (before, alice)
    (home.path / "trust.toml").write_text(untouched)
    with pytest.raises(InputError, match="belongs to other keys"):
        join(book, "alice", new_keys(), "his")


def test_codes_and_credentials_expire_and_a_new_invitation_renews(book, monkeypatch):
    keys, now = new_keys(), time.time()
    owner = join(book, "alice", keys, "old").owner
    replaced, late = book.invite("bob", "auditor", 30), book.invite("bob", "auditor", 30)
    for code, days in ((replaced, 0), (late, 8)):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * DAY)
        with pytest.raises(Denied, match="wrong, used or expired"):
            book.sign_in(SignIn.signed(code, "his", *new_keys()))
    assert book.check("old").standing == "active"
    monkeypatch.setattr(time, "time", lambda: now + 31 * DAY)
    with pytest.raises(Denied, match="has expired"):
        book.check("old")
    assert join(book, "alice", keys, "new").owner == owner
    with pytest.raises(Denied, match="not known"):
        book.check("old")


@pytest.mark.parametrize("ending", ["revoked", "evaluator key", "broker key"])
def test_a_used_code_does_not_bring_back_what_the_operator_ended(home, book, ending):
    keys, trust = new_keys(), home.path / "trust.toml"
    request = SignIn.signed(book.invite("alice", "evaluator", 1), "token", *keys)
    book.sign_in(request)
    if ending == "revoked":
        book.revoke("alice")
    else:
        gone, tables = keys[ending == "broker key"].public.text, trust.read_text().split("\n\n")
        trust.write_text("\n\n".join(table for table in tables if gone not in table))
    before = trust.read_text()
    for attempt in (lambda: book.sign_in(request), lambda: book.check("token")):
        with pytest.raises(Denied):
            attempt()
    assert trust.read_text() == before


def test_the_commands_act_on_a_running_service_at_once(simulated):
    with Served(simulated.home) as served:
        invited = simulated.heldout("invite", "ann", "--role", "auditor", "--days", 2, "--json")
        connection, replies = served.connection(), []
        send = connection.send

        def lose_the_first_reply(*arguments):
            replies.append(send(*arguments))
            if len(replies) == 1:
                raise OSError("cut off")

        connection.send = lose_the_first_reply
        ann = sign_in(connection, json.loads(invited.stdout)["code"], *new_keys())
        assert (ann.name, ann.role, len(replies)) == ("ann", "auditor", 2)
        assert DAY < ann.expires - time.time() <= 2 * DAY
        desk = RemoteView(served.connection(ann.token))
        assert desk.runs() == []
        listed = json.loads(simulated.heldout("credentials", "--revoke", "ann", "--json").stdout)
        assert [(row["name"], row["standing"]) for row in listed] == [("ann", "revoked")]
        with pytest.raises(InputError, match=r"was revoked.*heldout join"):
            desk.runs()
    assert simulated.heldout("credentials", "--revoke", "nobody").returncode == 2
    assert simulated.heldout("invite", "two words", "--role", "auditor").returncode == 2
