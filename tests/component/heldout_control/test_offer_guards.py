"""A dishonest evaluator or operator asks the provider's broker for a model's key, past the gate.

Each attempt is refused for its own reason. Its control takes that guard out, and gets the key.
"""

import base64
from dataclasses import dataclass, field, replace

import pytest

from forge import MANIFEST, OTHER, harness_on_node
from heldout import layout, statements
from heldout.crypto import age
from heldout.errors import ReasonError
from heldout.formats.exchange import DATA_KEY
from heldout.formats.node import Denial
from heldout.formats.offer import Offer
from heldout.formats.plan import Model, Part, Terms
from heldout.formats.record import Member
from heldout.verdict import chain, conditions, offer_rules, programs
from heldout_control.interface import KeyCase, NotFound
from heldout_control.keys import broker
from offer_forge import HARNESS, MODEL, RELAY, SPARE, Asked, offered_run

KEY = b"the model's key"
FOLDER = {"kind": "folder", "digest": OTHER, "size": 10240, "files": 1, "manifest": MANIFEST}
CHANGED_MODEL = "the plan has changed the model"
UNLISTED = "it does not list this harness"
ONLY_A_SEED = "only a seed and resources"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return offered_run(tmp_path_factory.mktemp("offer-guards"))


class Provider:
    """A provider's own broker, which holds the key of one offer."""

    def __init__(self, asked, path):
        home, self.offer = asked.real.home, asked.members[Member.OFFER]
        self.broker = broker.Broker(
            path, lambda: home.key("broker"), lambda: asked.trust, home.storage_key
        )
        self.broker.hold(self.offer, age.encrypt(self.broker.recipient, KEY))

    def answer(self, asked):
        """The key, as the job would unwrap it, or else the refusal in words."""
        case = {"run": 1, "terms": asked.digests["offer"], "job": asked.job, "releases": 0}
        try:
            said = self.broker.decide(KeyCase(broker=self.broker.id, members=asked.members, **case))
        except ReasonError as error:
            return f"{error.code}: {error.detail}"
        wrapped = self.broker._db.one("SELECT wrapped_key FROM answers WHERE statement = ?", said)
        if wrapped:
            return age.decrypt(asked.identity, base64.b64decode(wrapped))
        denial = statements.unverified(Denial, said)
        return f"{denial.reason}: {denial.detail}"


@pytest.fixture
def provider(tmp_path):
    """Makes a fresh broker each time, since a run gets one answer."""
    return lambda asked: Provider(asked, tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite")


def rule(words):
    """Takes out the one rule of offers that says these words."""

    def take_out(patch):
        faults = offer_rules.faults
        patch.setattr(offer_rules, "faults", lambda *a: (f for f in faults(*a) if words not in f))

    return take_out


def link(*faults):
    """Takes out the requirements of the chain of statements that have these faults."""

    def take_out(patch):
        require = chain.require
        patch.setattr(chain, "require", lambda holds, f: require(holds or f in faults, f))

    return take_out


def condition(code):
    """Takes out the conditions of a release that give this reason."""

    def take_out(patch):
        unless = conditions._unless
        patch.setattr(conditions, "_unless", lambda ok, c, *d: unless(ok or c == code, c, *d))

    return take_out


def sealed_whole(patch):
    """Pydantic holds the validator itself, so only its code can be replaced."""
    patch.setattr(Model._sealed_whole, "__code__", (lambda self: self).__code__)
    rule(CHANGED_MODEL)(patch)


@dataclass
class Attempt:
    reason: str
    words: str
    take_out: object
    hooks: dict = field(default_factory=dict)


def against_rule(words, plan=(), **hooks):
    return Attempt("offer-terms", words, rule(words), {"plan": plan or {}, **hooks})


def within_the_seal(name, value):
    hooks = {"plan": {f"{MODEL}.{name}": value}}
    return Attempt("unknown-signer", "inputs are sealed", sealed_whole, hooks)


def harness_listed_whole(name, value):
    """The offer lists a harness with its command, variable and input, and the plan changes one."""
    listed = {"image": FOLDER, "command": ["score"], "env": {"A": "b"}, "inputs": {"x": FOLDER}}
    part = Part.parse({"name": "harness"} | listed)
    offer = {"harnesses": [programs.digest_of(part, part.inputs)]}
    plan = {f"{HARNESS}.{n}": v for n, v in (listed | {name: value}).items()}
    return against_rule(UNLISTED, plan, offer=offer)


def harness_listed_by_image(name, value):
    plan = {f"{HARNESS}.image": FOLDER, f"{HARNESS}.env": {}, f"{HARNESS}.{name}": value}
    return against_rule(UNLISTED, plan, offer={"harnesses": [MANIFEST]})


def claims_our_code(part, role):
    """The plan gives our manifest for another image, and the node reports the true one."""
    seen = {f"observed.copies.{role}.manifests.image": MANIFEST}
    hooks = {"plan": {f"{part}.image.digest": OTHER}, "model_request": seen}
    return Attempt("image-mismatch", f"the {role}'s files", condition("image-mismatch"), hooks)


def as_a_centre_would_see(observed):
    """Whoever runs a simulator holds its keys, and can sign any observation."""
    observed["runtime"] |= {"name": "apptainer", "base_image": OTHER}
    observed["runner_uid"] = 1001
    for view in observed["processes"]["relay"]:
        mount = {"type": layout.RULES[2].root_types[0], "writable": False}
        view["uids"] = [1002]
        view["mounts"] = [m for m in view["mounts"] if m["origin"] == "node-memory"]
        view["mounts"].append(mount | {"origin": "private", "source": "/", "target": "/"})
        code = {"origin": "node-memory", "source": "/relay/image", "target": "/app"}
        view["mounts"].append(mount | code)


POSING = {
    "offer": {"min_level": "centre"},
    "prolog": {"level": "centre"},
    "job": {"scheduler": "slurm"},
    "model_request": lambda request: as_a_centre_would_see(request["observed"]),
}
ONLY_METRICS = {"model.offered.results": "metrics", "max_metric_bits": 40}  # as the plan has
ATTEMPTS = {
    "model's command": within_the_seal("command", ["cat", "/inputs/weights/w.txt"]),
    "model's variable": within_the_seal("env", {"PYTHONINSPECT": "1"}),
    "model's folder": within_the_seal("workdir", "/inputs/weights"),
    "model's input": within_the_seal("inputs", {"plugin": FOLDER}),
    "route": against_rule(CHANGED_MODEL, {f"{MODEL}.routes": ["GET /weights"]}),
    "port": against_rule(CHANGED_MODEL, {f"{MODEL}.port": 5678}),
    "recipient of the start-up log": against_rule(
        CHANGED_MODEL, {f"{MODEL}.offered.recipient": age.recipient_of(age.generate_identity())}
    ),
    "items in place of metrics": against_rule(CHANGED_MODEL, offer=ONLY_METRICS),
    "model's log": against_rule(CHANGED_MODEL, {f"{MODEL}.offered.log": True}),
    "ambient variable": against_rule(ONLY_A_SEED, {"ambient.TZ": ":/inputs/weights/w.txt"}),
    "ambient variable removed": against_rule(ONLY_A_SEED, lambda plan: plan["ambient"].pop("TZ")),
    "words for a seed": against_rule(ONLY_A_SEED, {"ambient.HELDOUT_SEED": "$(cat w.txt)"}),
    "fixed addresses": against_rule(ONLY_A_SEED, {"address_randomisation": False}),
    "relay": against_rule("the relay is not heldout's own", {f"{RELAY}.image": FOLDER}),
    "relay that claims to be ours": claims_our_code(RELAY, "relay"),
    "harness that claims to be ours": claims_our_code(HARNESS, "harness"),
    "harness with our settings": against_rule(UNLISTED, {f"{HARNESS}.image": FOLDER}),
    "our harness with a command": against_rule(UNLISTED, {f"{HARNESS}.command": ["sh"]}),
    "our harness with a variable": against_rule(UNLISTED, {f"{HARNESS}.env.PYTHONPATH": "/data"}),
    "our harness with an input": against_rule(UNLISTED, {f"{HARNESS}.inputs.data": FOLDER}),
    "listed harness, other command": harness_listed_whole("command", ["sh"]),
    "listed harness, other variable": harness_listed_whole("env", {"A": "c"}),
    "listed harness, other folder": harness_listed_whole("workdir", "/data"),
    "listed harness, other input": harness_listed_whole(
        "inputs", {"x": FOLDER | {"manifest": OTHER}}
    ),
    "listed image with a command": harness_listed_by_image("command", ["sh"]),
    "listed image with a variable": harness_listed_by_image("env", {"PYTHONPATH": "/data"}),
    "listed image with an input": harness_listed_by_image("inputs", {"x": FOLDER}),
    "harness on the node's network": Attempt(
        "offer-terms",
        "network",
        condition("network-not-allowed"),
        {
            "plan": {f"{HARNESS}.network": "node"},
            "model_request": lambda request: request["observed"]["networks"].pop("harness"),
            "request": lambda request: harness_on_node(request["observed"]),
        },
    ),
    "harness with an allow-list": Attempt(
        "offer-terms",
        "allow",
        condition("allow-list-not-allowed"),
        {"plan": {f"{HARNESS}.allow": ["evaluator.invalid:443"]}},
    ),
    "calls": against_rule("limits.calls", {"limits.calls": lambda most: most + 1}),
    "bytes": against_rule("limits.reply_bytes", {"limits.reply_bytes": lambda most: most + 1}),
    "no limit on bytes": against_rule("limits.reply_bytes", {"limits.reply_bytes": None}),
    "metric bits": against_rule(
        "can carry 44 bits",
        {f"{MODEL}.offered.results": "metrics", "metrics.accuracy.decimals": 5},
        offer=ONLY_METRICS,
    ),
    "another evaluator": against_rule(
        "made for other evaluators",
        terms={"signers": [SPARE["other-evaluator"].public.id]},
        signers={"terms": "other-evaluator", "plan": "other-evaluator"},
    ),
    "another site": against_rule("made for the site", offer={"sites": ["elsewhere"]}),
    "another kind of site": Attempt(
        "offer-terms",
        "no site of kind simulator",
        condition("site-not-allowed"),
        {"offer": {"site_kinds": ["centre"]}},
    ),
    "simulator that poses as a centre": Attempt(
        "offer-terms",
        "the site gives simulated",
        lambda patch: patch.setitem(chain.HIGHEST_LEVEL, "simulator", "centre"),
        POSING,
    ),
    "centre's key on the operator's word": Attempt(
        "bad-key-request",
        "no entry for site",
        lambda patch: patch.setattr(broker.Broker, "_trust", lambda self: self._current_trust()),
        POSING | {"trust": {"sites.0.kind": "centre", "sites.0.unconfirmed": True}},
    ),
    "node that was given another plan": Attempt(
        "bad-key-request",
        "it names another plan",
        link("it names another plan"),
        {"model_request": {"plan": OTHER}},
    ),
    "request from another job": Attempt(
        "bad-key-request",
        "it names another prolog",
        link("it names another prolog statement"),
        {"model_request": {"prolog": OTHER}},
    ),
    "data's request as the model's": Attempt(
        "bad-key-request",
        "it asks for another key",
        link("it asks for another key"),
        {"model_request": {"input": "data"}},
    ),
    "node that another job shares": Attempt(
        "node-shared",
        "the node saw job 7",
        condition("node-shared"),
        {"model_request": {"observed.other_jobs": ["7"]}},
    ),
}


def assert_refused(answer, reason, words=""):
    assert isinstance(answer, str), "the key was released"
    assert answer.startswith(f"{reason}: ") and words in answer, answer


@pytest.mark.parametrize("attempt", ATTEMPTS.values(), ids=ATTEMPTS)
def test_an_attempt_gets_the_key_only_without_its_guard(real, provider, monkeypatch, attempt):
    asked = Asked(real, **attempt.hooks)
    guarded = provider(asked)
    assert_refused(guarded.answer(asked), attempt.reason, attempt.words)
    assert guarded.broker.releases(asked.digests["offer"]) == 0
    attempt.take_out(monkeypatch)
    assert provider(asked).answer(asked) == KEY


@pytest.mark.parametrize(
    "hooks",
    [
        {},
        {"plan": {"ambient.HELDOUT_SEED": "7", "ambient.PYTHONHASHSEED": "7"}},
        {"offer": ONLY_METRICS, "plan": {f"{MODEL}.offered.results": "metrics"}},
        harness_listed_whole("command", ["score"]).hooks,
        harness_listed_by_image("command", []).hooks,
    ],
    ids=["as it ran", "a seed", "only metrics", "listed harness", "listed image"],
)
def test_a_plan_within_the_offer_gets_the_key(real, provider, hooks):
    asked = Asked(real, **hooks)
    assert provider(asked).answer(asked) == KEY


@pytest.mark.parametrize("reason", ["key-already-requested", "offer-spent"])
def test_a_second_job_gets_the_key_only_if_the_broker_forgets_the_first(real, provider, reason):
    """The operator submits one plan twice, or a second plan with the ledger's count set back."""
    replayed = {"plan": {"nonce": "0" * 32}}
    hooks = {"offer": {"max_runs": 1}} if reason == "offer-spent" else replayed
    first, second = Asked(real, **hooks), Asked(real, **hooks)
    held = provider(first)
    assert held.answer(first) == KEY
    assert_refused(held.answer(second), reason)
    assert held.broker.releases(first.digests["offer"]) == 1
    held.broker._db.rows("DELETE FROM answers")
    assert held.answer(second) == KEY


def test_an_approval_covers_one_plan_and_the_operators_word_none(real, provider):
    by_hand = {"offer": {"approve": True, "harnesses": []}}
    shown, other = Asked(real, **by_hand), Asked(real, plan={f"{HARNESS}.image": FOLDER}, **by_hand)
    guarded, control = provider(other), provider(other)
    guarded.broker.approve(shown.digests["plan"])
    assert_refused(guarded.answer(other), "offer-not-approved")
    control.broker.approve(other.digests["plan"])
    assert control.answer(other) == KEY


def test_a_laxer_offer_in_the_case_is_not_read(real, provider):
    """The operator swaps the offer for one of the same ciphertext that they have had signed."""
    lax = Asked(real, offer={"approve": False}, signers={"offer": "other-provider"})
    strict = Asked(real, offer={"approve": True})
    control = provider(lax)
    assert control.answer(lax) == KEY
    lax.digests["offer"] = strict.digests["offer"]
    assert_refused(provider(strict).answer(lax), "offer-terms", "it is another offer")


def in_version_1(plan):
    """Version 1 has no `offered`, so the runner would keep none of the provider's terms."""
    plan |= {"version": 1, "sealed": plan["sealed"][:1]}
    plan["limits"]["reply_bytes"] = plan["containers"][0]["offered"] = None
    for part in plan["containers"]:
        part["label"] = part["image"]["manifest"] = None


def test_a_plan_of_version_1_cannot_be_tied_to_an_offer(real, provider, monkeypatch):
    asked = Asked(real, plan=in_version_1)
    assert_refused(provider(asked).answer(asked), "offer-terms", "the plan names no offer")
    # Only the first step can be shown: no release of a model's key can be written in version 1.
    assert asked.evidence().offer is None
    link("the plan names no offer", "it is another offer")(monkeypatch)
    assert asked.evidence().offer.digest == asked.digests["offer"]


def offer_as_dataset(plan):
    """The harness runs alone, and would find the weights at /data."""
    plan["sealed"] = [plan["sealed"][1] | {"name": "data"}]
    del plan["containers"][0]


def harness_alone(request):
    for name in ("networks", "processes"):
        request["observed"][name] = {"harness": request["observed"][name]["harness"]}


def test_an_offer_cannot_be_named_as_the_dataset(real, provider, monkeypatch):
    asked = Asked(real, plan=offer_as_dataset, request=harness_alone)
    asked.members[Member.TERMS] = asked.members[Member.OFFER]
    with pytest.raises(NotFound, match="names an offer as its dataset"):
        real.home.plane.admit(asked.members[Member.PLAN])
    assert_refused(provider(asked).answer(asked), "unknown-signer", Member.TERMS)

    # The guard is that an offer is a kind of its own, from a signer with another role.
    def as_terms(e, role, kind, data, *keys, **among):
        if kind is not Terms:
            return signed_by(e, role, kind, data, *keys, **among)
        offer = signed_by(e, "provider", Offer, data, e.trust.keys_of("provider"))
        said = offer.body.model_dump(include=set(Terms.model_fields))
        return replace(offer, body=Terms.parse(said | {"version": 1, "key_holder": "evaluator"}))

    signed_by = chain.Evidence.signed_by
    monkeypatch.setattr(chain.Evidence, "signed_by", as_terms)
    monkeypatch.setattr(broker, "_exchange_for", lambda terms: DATA_KEY)
    assert provider(asked).answer(asked) == KEY


def test_the_providers_broker_holds_the_node_to_the_offers_properties(real, tmp_path):
    for clears in (False, True):
        hooks = {"require": ["cleared-memory"]}, {"clears_freed_memory": clears}
        asked = Asked(real, offer=hooks[0], attestation=hooks[1])
        answer = Provider(asked, tmp_path / str(clears)).answer(asked)
        assert answer == KEY if clears else answer.startswith("property-missing: cleared-memory")
