"""A provider and an evaluator, each in a home of their own, and a service between them."""

import json
import secrets

import pytest
import tomli_w

from evaluator_rig import HELD, User, World, running
from heldout_app.home.home import Home
from offer_rig import ANY_HOST, BUILTIN, MODEL
from rig import SERVE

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
        key = Home(evaluator.home).key("evaluator").public.text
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
