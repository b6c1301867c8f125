"""What broker and verifier ask of a service and a sandbox, and what a plan file may say of them."""

import pytest

from forge import Forged, frozen_run, with_gpus
from further_forge import ITS_RELAY, SERVICE, further
from heldout.config import planfile
from heldout.errors import InputError


def failure(hooks):
    found = Forged(frozen_run(2), **hooks).verdict()
    return next((f"{c.id}: {c.detail}" for c in found.checks if c.status == "failed"), None)


def lent(name, source, target, origin="node-memory"):
    mount = {"source": source, "target": target, "origin": origin, "type": "tmpfs"}
    return {f"processes.{name}.0.mounts": lambda mounts: [*mounts, mount | {"writable": False}]}


def like_the_model(name, field, *kinds):
    def observe(observed):
        model, view = observed["processes"]["model"][0], observed["processes"][name][0]
        view[field] = view[field] | {k: model[field][k] for k in kinds} if kinds else model[field]

    return observe


def test_the_control_verifies():
    assert failure(further()) is None


@pytest.mark.parametrize(
    ("observe", "said"),
    [
        (like_the_model(SERVICE, "uids"), "user of its own"),
        (like_the_model("sandbox", "uids"), "user of its own"),
        (like_the_model(SERVICE, "namespaces", "net"), f"the {SERVICE} is not in its loopback"),
        (like_the_model(ITS_RELAY, "namespaces", "net"), f"the {ITS_RELAY} is not in its loopback"),
        (like_the_model("sandbox", "namespaces", "net"), "the sandbox is not in its loopback"),
        (lambda o: o["processes"].pop(SERVICE), f"the {SERVICE} was not observed"),
        (lambda o: o["processes"].pop("sandbox"), "the sandbox was not observed"),
        (lambda o: o["networks"].pop("sandbox"), "network: "),
        (lambda o: o["copies"].pop(SERVICE), "images: "),
        ({"service_probes": {}}, "probes: "),
        ({f"service_probes.{SERVICE}.0.result": "open"}, "probes: "),
        (lent("sandbox", "/harness/data", "/data"), "the sandbox has a mount that the plan lacks"),
        (lent("sandbox", "/tmp", "/mnt", "sandbox-disk"), "the sandbox has a mount that"),
        (lent("model", "/tmp", "/tmp", "sandbox-disk"), "the model has a mount that"),
        (lent("model", "/harness/run", "/run/heldout"), "the model has a mount that"),
    ],
)
def test_what_was_seen_must_be_as_planned(observe, said):
    assert said in failure(further(observe=observe))


def test_the_service_must_have_the_gpus_that_the_plan_gives_it():
    def hooks(holder):
        observe = with_gpus(role=holder)["request"]["observed"]
        shares = {"resources.gpus": 1, "service.gpus": 1}
        return further(shares, lambda observed: observed.update(observe(observed)))

    assert failure(hooks(SERVICE)) is None
    assert "the model has a mount that the plan lacks" in failure(hooks("model"))
    assert "has no GPU device" in failure(
        further(
            {"resources.gpus": 1, "service.gpus": 1},
            {"gpus": [{"vendor": "amd", "model": "", "driver": "", "device": "/dev/amd/renderD1"}]},
        )
    )


def test_later_terms_release_no_key_to_a_plan_of_version_1():
    found = Forged(frozen_run(1), versions={"terms": 2}).verdict()
    assert "need a plan of that version" in next(
        c.detail for c in found.checks if c.status == "failed"
    )


PLAN = """name = "p"
dataset.sealed = "d"
harness.image = "h"
metrics.m = { min = 0, max = 1 }
"""
MODEL, SERVED = 'model.offer = "o"\n', '{ image = "j", protocol = "openai" }'


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ('sandbox.image = "s"', "add [model]"),
        (MODEL + 'sandbox = { image = "s", command = ["sh"] }', "remove command"),
        (MODEL + 'sandbox = { image = "s", disk = "lots" }', "is not a size"),
        (MODEL + 'services.image = "j"', "like [services.judge]"),
        (MODEL + f'services."my judge" = {SERVED}', "letters, digits"),
        (MODEL + f"services.a_b = {SERVED}\nservices.A-B = {SERVED}", "rename one"),
        (MODEL + 'services.judge.offer = "j"', "only one offer"),
        (
            MODEL + 'services.j = { image = "j", protocol = "openai", gpus = 1 }',
            "raise it to cover",
        ),
    ],
)
def test_a_plan_file_names_its_mistake(tmp_path, more, said):
    (tmp_path / "plan.toml").write_text(PLAN + more)
    with pytest.raises(InputError) as caught:
        planfile.read(tmp_path / "plan.toml")
    assert said in str(caught.value)
