"""A plan that cannot be read spends nothing, and one that is refused blocks no later plan."""

import json
import typing

import pytest

from evaluator_rig import User
from heldout import bundle, statements
from heldout.config import planfile
from heldout.crypto import dsse
from heldout.encoding import sha256
from heldout.errors import InputError
from heldout.formats.base import SiteKind
from heldout.formats.node import KeyRequest
from heldout.formats.observed import Copies, Observed, Runtime
from heldout.formats.plan import MOST_INPUTS, Expected, Validation
from heldout_app.evaluator import dataset_checks, outbox, pin_plan, sealing
from heldout_app.home.home import Home
from heldout_app.progress import silent
from heldout_control.evaluator_view import EvaluatorView as LocalView
from office import changed

SCHEMA = json.dumps({"enum": [f"class-{n:06}" for n in range(4000)]}, separators=(",", ":"))
FILES = [f"{n}.json" for n in range(14)]


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    user.says(0, "init")
    return user


@pytest.fixture
def home(user):
    return Home(user.home)


@pytest.fixture
def plan(user, home):
    return pin_plan.resolve(home, planfile.read(user.plan()), user.folder, silent).plan


def too_large(plan):
    files = dict.fromkeys(FILES, Expected(json_schema=SCHEMA))
    return changed(plan, validation=Validation(files=files))


def nothing_was_spent(user):
    return not (
        user.json("list")["runs"] or [*user.home.glob("outbox/*"), *user.home.glob("seq*/*")]
    )


def audited(user):
    """Each run's sequence number, name and outcome, from an audit that passes."""
    user.says(0, "ledger", "-o", "ledger.jsonl")
    (dataset,) = user.json("audit", "ledger.jsonl", "--trust", user.trust)["datasets"]
    return [(run["sequence"], run["name"], run["outcome"]) for run in dataset["runs"]]


def test_every_command_refuses_a_plan_that_is_too_large_to_sign(user):
    (user.folder / "schema.json").write_text(SCHEMA)
    big = user.plan(validation={"files": {name: {"json_schema": "schema.json"} for name in FILES}})
    (user.folder / "sweep.toml").write_text(
        f'plan = "{big.name}"\nrepeats = 2\nbetter = "higher"\n'
    )
    for command in (
        ["check", big],
        ["submit", big],
        ["run", big],
        ["sweep", "sweep.toml", "-o", "s"],
    ):
        said = user.says(2, *command)
        assert "too large" in said and "[validation]" in said
    assert nothing_was_spent(user)


def test_a_sweep_is_measured_with_the_names_that_it_gives_its_plans(user, home, monkeypatch):
    path = user.plan()
    plan = pin_plan.resolve(home, planfile.read(path), user.folder, silent).plan
    size = len(statements.sign(home.key("evaluator"), plan))
    monkeypatch.setattr(dsse, "MAX_ENVELOPE_BYTES", size + 30)
    user.says(0, "check", path)
    (user.folder / "sweep.toml").write_text(f'plan = "{path.name}"\nrepeats = 2\nbetter = "higher"')
    assert "too large" in user.says(2, "sweep", "sweep.toml", "-o", "sweep")
    assert not (user.folder / "sweep").exists()


@pytest.mark.parametrize(
    ("spoil", "fault"), [(too_large, "too large"), (lambda p: changed(p, name="x" * 201), "name")]
)
def test_no_plan_is_signed_that_could_not_be_read(user, home, plan, spoil, fault):
    """Sweeps and replays come here with plans that they have changed or not resolved."""
    with pytest.raises(InputError, match=fault):
        outbox.admit(home, spoil(plan))
    assert nothing_was_spent(user)


def test_the_most_inputs_of_version_2_leave_room_in_the_key_request(user, home, plan):
    inputs = {f"{n:064}": plan.model.image for n in range(MOST_INPUTS)}
    more = changed(plan, model=changed(plan.model, inputs=inputs | {"more": plan.model.image}))
    with pytest.raises(InputError, match="more than 1,000 inputs"):
        outbox.admit(home, more)
    assert outbox.admit(home, changed(plan, model=changed(plan.model, inputs=inputs)))
    digests = dict.fromkeys(inputs, plan.terms)
    manifests = {f"inputs/{name}": plan.terms for name in inputs}
    copies = Copies(image=plan.terms, inputs=digests, manifests=manifests)
    assert request_size(home, plan, copies) < 0.8 * bundle.MAX_MEMBER_BYTES
    typed = user.plan(model={"inputs": dict.fromkeys(inputs, "absent")})
    assert "put some into one folder" in user.says(2, "check", typed)


def request_size(home, plan, copies):
    runtime = Runtime(name="apptainer", version="")
    seen = Observed(runtime=runtime, runner_uid=0, runner_namespaces={}, copies={"model": copies})
    links = {"plan": plan.terms, "prolog": plan.terms, "nonce": plan.nonce}
    request = KeyRequest(version=plan.version, recipient=plan.recipient, observed=seen, **links)
    return len(statements.sign(home.key("evaluator"), request))


def test_the_largest_plan_leaves_room_in_the_key_request_and_gives_a_readable_record(user):
    """Of all that the node signs, only the list of inputs grows with a plan of version 1."""
    site = user.home / "site.toml"
    site.write_text("plan_versions = [1]\n" + site.read_text())
    home = Home(user.home)
    plan = pin_plan.resolve(home, planfile.read(user.plan()), user.folder, silent).plan
    inputs = {f"{n:064}": plan.model.image for n in range(4250)}
    largest = changed(plan, model=changed(plan.model, inputs=inputs))
    number = outbox.admit(home, largest)
    assert len(home.plane.plan(number)) > 0.98 * dsse.MAX_ENVELOPE_BYTES
    copies = Copies(image=plan.terms, inputs=dict.fromkeys(inputs, plan.terms))
    assert request_size(home, plan, copies) < 0.8 * bundle.MAX_MEMBER_BYTES
    assert user.json("cancel", number)["reason"] == "cancelled"
    assert audited(user) == [(1, "test", "failed")]


@pytest.mark.parametrize("length", [None, 100])
def test_a_home_that_an_unreadable_plan_has_blocked_goes_on_and_audits(user, home, plan, length):
    outbox.admit(home, plan)
    stuck = changed(too_large(plan), sequence=home.next_sequence(plan.terms))
    kept = user.home / "outbox" / f"{plan.terms}.json"
    kept.write_bytes(statements.sign(home.key("evaluator"), stuck)[:length])
    assert outbox.admit(home, plan) == 3
    assert audited(user) == [(1, "test", None), (2, "given up", "refused"), (3, "test", None)]
    assert not kept.exists()


def test_a_plan_is_given_up_only_if_the_plane_refuses_it_and_takes_others(
    user, home, plan, monkeypatch
):
    real, most = LocalView.admit, 0

    def behind_a_proxy(desk, envelope):
        if len(envelope) > most:
            raise InputError("413")
        return real(desk, envelope)

    monkeypatch.setattr(LocalView, "admit", behind_a_proxy)
    long = changed(plan, name="long", ambient={"TEXT": "x" * 30000})
    for refused in (long, long, plan):
        with pytest.raises(InputError, match="413"):
            outbox.admit(home, refused)
    (kept,) = user.home.glob("outbox/*")
    envelope, most = kept.read_bytes(), 20000
    assert outbox.admit(home, plan) == 2
    assert audited(user) == [(1, "given up", "refused"), (2, "test", None)]
    assert home.view.status(real(home.view, envelope)).reason == "plan-reused"
    assert home.broker._db.rows("SELECT plan FROM withdrawn") == [(sha256(envelope),)]


def test_terms_are_small_whatever_is_asked_for(user, home):
    (user.folder / "items").write_text("an item")
    kinds = typing.get_args(SiteKind) * 30000
    sealing.seal(home, user.folder / "items", user.folder / "sealed", silent, site_kinds=kinds)
    (terms,) = dataset_checks.own(home).values()
    assert terms.body.site_kinds == list(typing.get_args(SiteKind))
