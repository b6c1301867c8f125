"""A provider and an evaluator, each in a home of their own, and a service between them."""

import json
import os
import re
import secrets

import pytest
import tomli_w

from evaluator_rig import HELD, User, World, running
from heldout_app.home import creation
from heldout_app.home.home import Home
from heldout_control.interface import NotFound, RunStatus
from heldout_control.service.evaluator_routes import _in_known_words
from offer_rig import ANY_HOST, BUILTIN, MODEL
from rig import SERVE, until

ALLOWED = [word for name in ANY_HOST for word in ("--allow", name)]


class Deal:
    """A new provider's offer to a new evaluator, and that evaluator's plan on it."""

    def __init__(self, world, folder, *options, **terms):
        tag = secrets.token_hex(4)
        self.provider = provider = world.provider(folder / f"vendor-{tag}")
        self.evaluator = evaluator = world.evaluator(folder / f"tester-{tag}")
        (provider.folder / "weights").mkdir()
        (provider.folder / "weights/w.txt").write_text("the-weights")
        model = {"image": str(provider.image(MODEL + SERVE)), "routes": ["POST /predict"]}
        model |= {"inputs": {"weights": "weights"}, "env": {"ANSWER": "pos"}}
        [key] = re.findall(r"ssh-ed25519 \S+", evaluator.says(0, "trust", "show"))
        terms |= {"evaluators": [key], "min_level": "simulated", "allow": ANY_HOST}
        typed = {
            "name": f"model-{tag}",
            "model": model,
            "terms": {"harnesses": ["builtin"]} | terms,
        }
        (provider.folder / "offer.toml").write_text(tomli_w.dumps(typed))
        self.name, self.offer = typed["name"], provider.folder / "model.offer"
        provider.says(0, "offer", "offer.toml", "-o", self.offer, *options)
        (evaluator.folder / "data.jsonl").write_text('{"text": "the-data", "label": "pos"}\n')
        evaluator.says(0, "seal", "data.jsonl", "-o", "data.sealed", *HELD, *ALLOWED)
        plan = {"name": "blind", "dataset": {"sealed": "data.sealed"}, "metrics": {"accuracy": {}}}
        plan |= {"model": {"offer": str(self.offer)}, "harness": {"builtin": BUILTIN}}
        (evaluator.folder / "plan.toml").write_text(tomli_w.dumps(plan))

    def submit(self):
        return self.evaluator.json("submit", "plan.toml")["run"]

    def serving(self):
        return running(self.provider, "broker", "--poll-seconds", "0.2")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("providers"))
    with world.served:
        yield world


@pytest.fixture(scope="module")
def done(world, tmp_path_factory):
    """A deal of three runs, of which one has succeeded, as `number`."""
    deal = Deal(world, tmp_path_factory.mktemp("done"), max_runs=3)
    with world.carrying(), deal.serving():
        deal.number = deal.evaluator.json("run", "plan.toml", "--bundle", "first.zip")["run"]
    return deal


def test_a_provider_joins_with_a_key_and_a_broker_of_their_own(world, done):
    home, listed = Home(done.provider.home), Home(world.operator.home).trust.keys
    assert {(k.role, k.key) for k in listed if k.name == done.provider.folder.name} == {
        (role, home.key(role).public.text) for role in ("provider", "broker")
    }
    assert not list(home.path.glob("keys/evaluator.*"))
    done.provider.says(0, *world.joining(done.provider.folder.name, "provider"))
    assert done.provider.json("list")["runs"][-1]["outcome"] == "succeeded"


def test_a_code_for_the_other_side_is_refused_and_not_spent(world, done, tmp_path):
    for user, role in ((done.provider, "evaluator"), (done.evaluator, "provider")):
        joining = world.joining(f"new-{role}", role)
        assert "at a new folder" in user.says(2, *joining)
        assert f"({role})" in User(tmp_path / role).says(0, *joining)


def test_a_first_client_is_sent_no_provider_and_no_offer(world, done):
    auditor = world.served.party("first-auditor", "auditor").connection
    for path in ("/site", "/datasets"):
        asked = (auditor.ask(object, "GET", path, versions=n) for n in (0, 1))
        assert ['"provider"' in json.dumps(reply) for reply in asked] == [False, True]


def test_a_first_client_is_sent_no_reason_that_it_lacks():
    fields = dict.fromkeys(RunStatus.model_fields) | {"reason": "offer-spent", "detail": ""}
    run = RunStatus.model_construct(**fields)
    assert _in_known_words(run, versions=True).reason == "offer-spent"
    first = _in_known_words(run, versions=False)
    assert (first.reason, "the offer has used all" in first.detail) == ("key-refused", True)


def test_a_provider_checks_every_run_of_their_offer(world, done, tmp_path):
    provider, evaluator = done.provider, done.evaluator
    with world.carrying(), done.serving():
        again = evaluator.json("replay", "first.zip")["run"]
    before = provider.trust.read_text()
    assert "added the broker" in provider.says(0, "fetch", again, "--bundle", "again.zip")
    assert "VERIFIED" in provider.says(0, "verify", "again.zip", "--trust", provider.trust)
    logs = provider.says(0, "logs", again)
    assert "loaded the-weights" in logs and "the-data" not in logs
    assert "the-weights" not in evaluator.says(0, "logs", again)
    provider.trust.write_text(before)  # an export alone must bring the key too
    provider.says(0, "ledger", "-o", "history", "--dataset", done.offer)
    audit = ("audit", "history", "--trust", provider.trust, "--dataset", done.offer)
    assert "again.zip is run 2 of 2" in provider.says(0, *audit, "--bundle", "again.zip")
    [held] = provider.json("datasets")["datasets"]
    assert (held["name"], held["releases"], held["max_runs"]) == (done.name, 2, 3)


def test_a_broker_named_by_terms_that_no_trusted_evaluator_signed_is_not_adopted(done):
    provider = done.provider
    provider.says(0, "fetch", done.number)
    kept, home = provider.trust.read_text(), Home(provider.home)
    theirs = {Home(done.evaluator.home).key(role).public for role in ("evaluator", "broker")}
    rest = [key for key in home.trust.keys if key.public not in theirs]
    creation.write_toml(provider.trust, home.trust.model_copy(update={"keys": rest}))
    provider.says(4, "fetch", done.number)
    assert home.trust.keys == rest
    provider.trust.write_text(kept)


def test_nobody_sees_what_is_not_theirs(world, done, tmp_path):
    other = Deal(world, tmp_path)
    ours = Home(done.provider.home), Home(done.evaluator.home)
    sealed = [dataset.ciphertext for home in ours for dataset in home.view.datasets()]
    assert len(sealed) == 2
    for user in (other.provider, other.evaluator):
        view = Home(user.home).view
        assert view.runs() == [] and len(view.datasets()) == 1
        for ask in (view.status, view.plan, lambda n, v=view: v.write_bundle(n, tmp_path / "x")):
            with pytest.raises(NotFound):
                ask(done.number)
        for ask in (view.dataset, view.revoke, lambda c, v=view: v.write_ledger(c, tmp_path / "x")):
            for ciphertext in sealed:
                with pytest.raises(NotFound):
                    ask(ciphertext)
    with pytest.raises(NotFound):
        Home(other.provider.home).view.approve(done.number, False)
    for home, across in zip(ours, reversed(sealed), strict=True):
        with pytest.raises(NotFound):
            home.view.revoke(across)

    def names(user):
        shown = Home(user.home).site_view.trust.keys
        return {(k.role, k.name) for k in shown if k.name.startswith(("vendor-", "tester-"))}

    assert names(other.provider) == set()
    assert names(done.provider) == {("broker", done.evaluator.folder.name)}
    assert not any(name.startswith("tester-") for _, name in names(other.evaluator))
    assert "Only its provider" in done.evaluator.says(2, "send", done.offer)
    assert "not an offer that this home" in other.provider.says(2, "revoke", done.offer, "--yes")


def test_an_evaluators_commands_say_that_this_is_a_providers_home(done):
    plan, bundle = done.evaluator.folder / "plan.toml", done.evaluator.folder / "first.zip"
    for command in (
        *((name, plan) for name in ("check", "submit", "run")),
        ("seal", "weights", "-o", "w.sealed"),
        ("replay", bundle),
        ("open", bundle, "-o", "opened"),
        ("cancel", done.number),
    ):
        assert "is a provider's home" in done.provider.says(2, *command)
    # Whatever else it is, such as a SIF, would lie in the spool in the clear.
    assert "is not an offer" in done.provider.says(2, "send", "weights/w.txt", "--to", "unused")


def test_a_run_waits_for_ciphertext_approval_and_broker_and_status_says_which(world, tmp_path):
    deal = Deal(world, tmp_path, "--no-send", approve=True, max_runs=1)
    provider, evaluator = deal.provider, deal.evaluator
    assert world.served.url in provider.says(0, "send", deal.offer)
    declined, number = deal.submit(), deal.submit()
    provider.says(0, "approve", declined, "--decline")
    assert "is over" in provider.says(2, "approve", declined, "--yes")
    with world.carrying(), running(evaluator, "broker", "--poll-seconds", "0.2"):
        until(lambda: f"`heldout approve {number}`" in provider.says(0, "status", number))
        assert "harness: heldout's own" in provider.says(0, "approve", number, "--yes")
        absent = "the provider's key broker has not been seen"
        until(lambda: absent in evaluator.says(0, "status", number))
        assert provider.json("status", number)["needs_broker"]
        assert provider.json("wait", number)["outcome"] == "succeeded"
    assert provider.json("fetch", declined, status=3)["reason"] == "offer-not-approved"
    assert "(offer-spent)" in evaluator.says(2, "replay", provider.folder / f"run-{number}.zip")


def test_a_restored_home_has_the_offers_key_but_not_its_ciphertext(world, tmp_path):
    deal = Deal(world, tmp_path)
    deal.provider.says(0, "backup", "-o", tmp_path / "backup")
    restored = User(tmp_path / "restored")
    key = deal.provider.home / "keys/storage.key"
    assert "Each offer" in restored.says(0, "restore", tmp_path / "backup", "--storage-key", key)
    assert not list(restored.home.glob("offers/*"))
    assert "a backup leaves it out" in restored.says(2, "send", deal.offer)
    assert restored.json("datasets")["datasets"][0]["standing"] == "frozen"
    restored.says(0, "resume", deal.offer, "--releases", 0)
    [held] = restored.json("datasets")["datasets"]
    assert (held["standing"], held["key_here"]) == ("open", True)


def test_prune_keeps_an_offers_ciphertext_until_it_is_revoked(world, tmp_path):
    deal = Deal(world, tmp_path)
    [own] = deal.provider.home.glob("offers/*")
    with world.carrying():
        number = deal.submit()  # so that a plan on an open dataset names it
        deal.evaluator.says(0, "cancel", number)
    for path in (world.operator.home / "blobs").iterdir():
        os.utime(path, (0, 0))
    world.operator.says(0, "prune")
    assert (world.operator.home / "blobs" / own.name).exists()
    deal.provider.says(0, "revoke", deal.offer, "--yes")
    assert "offer-revoked" in deal.evaluator.says(2, "check", "plan.toml")
    assert "was revoked" in deal.provider.says(2, "send", deal.offer)
    world.operator.says(0, "prune")
    assert not own.exists() and not (world.operator.home / "blobs" / own.name).exists()
