"""Every field of the plan, the terms and the record, changed by the party that signs it.

Each change is refused, is shown in the verdict, or is harmless for a stated reason. A new field
fails `test_every_field_is_classed` until it is listed here.
"""

from dataclasses import dataclass
from typing import get_args, get_origin

import pytest

from forge import (
    BASE,
    KEYS,
    MANIFEST,
    OTHER,
    ROLES,
    Forged,
    frozen_run,
    harness_on_node,
    lacking,
    on_base,
    seen,
    with_gpus,
    with_input,
)
from further_forge import MACHINE, SERVICE, as_shard, further, in_microvm
from heldout.crypto import age
from heldout.formats.base import Format
from heldout.formats.plan import Limits, Plan, Terms
from heldout.formats.record import Member, Record
from heldout.formats.v1 import plan as v1
from heldout.formats.v1 import record as v1_record
from heldout_cli.output import verdict_text


@dataclass
class Refused:
    check: str
    hooks: dict


@dataclass
class Shown:
    words: str
    hooks: dict


@dataclass
class Harmless:
    reason: str
    hooks: dict


def plan(path, value):
    return {"plan": {path: value}}


def both(path, value):
    """The evaluator signs terms and plan, so they can change the two together."""
    return {"terms": {path: value}, "plan": {path: value}}


def metric(**fields):
    return plan("metrics.accuracy", lambda declared: declared | fields)


def claim(**fields):
    return plan("claims", {"c": {"metric": "accuracy", "value": 0.5, "tolerance": 0.25} | fields})


def validated(**expected):
    return plan("validation.files", {"curve.json": expected})


def misstated(path, value):
    return Refused("outcome", {"record": {f"summary.{path}": value}})


def more(count):
    return count + 1


OFFERED = {"recipient": age.recipient_of(age.generate_identity()), "results": "items", "log": True}
A_BOUND = "It only bounds a copy. The node hashes what it copied, and a short copy fails the run."
SEALED_CHECK = (
    "It can only fail the run, and the verdict then says that the plan's checks rejected a result."
)
SCHEDULERS_WORD = "The verdict puts all that the scheduler reported on the operator's word."


def part(role):
    image, given = f"{role}.image", f"{role}.inputs.*"
    fields = {
        f"{image}.digest": Shown(
            f"{role}: sha256 {OTHER}",
            plan(f"{image}.digest", OTHER) | seen({f"copies.{role}.image": OTHER}),
        ),
        f"{image}.size": Harmless(A_BOUND, plan(f"{image}.size", more)),
        f"{image}.files": Harmless(A_BOUND, plan(f"{image}.files", more)),
    }
    command, env = plan(f"{role}.command", ["cat", "/x"]), plan(f"{role}.env", {"MODE": "easy"})
    folder = plan(f"{image}.kind", "folder")
    if role == "relay":
        return fields | {
            f"{image}.kind": Harmless("Bytes that are not of that kind cannot be started.", folder),
            f"{role}.command": Refused("plan-rules", command),
            f"{role}.env": Refused("plan-rules", env),
            **{
                f"{given}.{field}": Refused("plan-rules", with_input(role))
                for field in ("kind", "digest", "size", "files")
            },
        }
    return fields | {
        f"{image}.kind": Shown(f"the {role} is a folder", folder),
        f"{role}.command": Shown("The command was: cat /x", command),
        f"{role}.env": Shown("It set: MODE=easy", env),
        f"{given}.kind": Refused("plan-rules", with_input(role, kind="sif")),
        f"{given}.digest": Shown(f"{role} input w: sha256 {OTHER}", with_input(role)),
        f"{given}.size": Harmless(A_BOUND, with_input(role, size=1 << 20)),
        f"{given}.files": Harmless(A_BOUND, with_input(role, files=9)),
    }


def alone(observed):
    del observed["networks"]["model"], observed["copies"]["model"]
    del observed["processes"]["model"], observed["processes"]["relay"]


PLAN = {
    "name": Shown("plan best-model", plan("name", "best-model")),
    "nonce": Refused("prolog", plan("nonce", "0" * 32)),
    "sequence": Harmless("An audit refuses a repeat or a gap.", plan("sequence", 7)),
    "site": Refused("node-certificate", plan("site", "elsewhere")),
    "terms": Refused("plan", plan("terms", OTHER)),
    "ciphertext": Refused("plan", plan("ciphertext", OTHER)),
    "data.size": Refused("plan", plan("data.size", more)),
    "data.files": Refused("plan", plan("data.files", more)),
    "recipient": Harmless(
        "It says who may open the results, and the terms trust this signer with the data.",
        plan("recipient", age.recipient_of(age.generate_identity())),
    ),
    "model": Shown("the plan has no model", plan("model", None) | seen(alone)),
    **part("model"),
    "model.routes": Shown("POST /update_weights", plan("model.routes", ["POST /update_weights"])),
    "model.ready": Shown("asked for /reset", plan("model.ready", ["/reset"])),
    "model.port": Shown("port 9001", plan("model.port", 9001)),
    "model.startup_seconds": Shown("within 7 s", plan("model.startup_seconds", 7)),
    **part("relay"),
    **part("harness"),
    "harness.network": Shown(
        "the harness had a network",
        plan("harness.network", "node")
        | seen(harness_on_node)
        | {"terms": {"allow": ["node-network"]}},
    ),
    "harness.allow": Shown(
        "it could reach answers.invalid:443",
        plan("harness.allow", ["answers.invalid:443"]) | {"terms": {"allow": ["allow-list"]}},
    ),
    "metrics.*.min": Shown("accuracy from 0.9 to 1", metric(min=0.9)),
    "metrics.*.max": Shown("accuracy from 0 to 100", metric(max=100)),
    "metrics.*.decimals": Shown(
        "rounded accuracy to 0 decimals", metric(decimals=0) | {"run": {"metrics.accuracy": 1}}
    ),
    "metrics.*.tolerance": Harmless(
        "Only `compare` reads it, which prints it and takes the stricter of two.",
        metric(tolerance=0.5),
    ),
    **{
        f"limits.{name}": Shown(f"{name} 1234", plan(f"limits.{name}", 1234))
        for name in ("seconds", "calls", "call_seconds", "body_bytes", "out_bytes", "out_files")
    },
    **{
        f"limits.{name}": Shown(f"{name} 2345", plan(f"limits.{name}", 2345))
        for name in ("log_bytes", "processes", "open_files")
    },
    "resources.cpus": Shown("cpus 3", plan("resources.cpus", 3)),
    "resources.memory": Shown("memory 12345", plan("resources.memory", 12345)),
    "resources.gpus": [
        Shown("gpus 1", with_gpus()),
        Shown("has no GPU device", plan("resources.gpus", 1)),
    ],
    "ambient": [
        Refused("plan-rules", plan("ambient.LD_PRELOAD", "/inputs/w/x.so")),
        Shown("It set: LC_ALL=tr_TR", plan("ambient.LC_ALL", "tr_TR")),
        Shown("TZ is not pinned", {"plan": lambda body: body["ambient"].pop("TZ")}),
        Shown("seed: 7", {"plan": {"ambient.HELDOUT_SEED": "7", "ambient.PYTHONHASHSEED": "7"}}),
    ],
    "address_randomisation": Refused("containers", plan("address_randomisation", False)),
    "validation.files.*.json_schema": Shown("validated: curve.json", validated(json_schema="{}")),
    **{
        f"validation.files.*.ranges.*.{end}": Harmless(
            SEALED_CHECK, validated(ranges={"/loss": {"min": 0, "max": 1} | {end: 0.5}})
        )
        for end in ("min", "max")
    },
    "validation.relations": [
        Shown("validated: accuracy > 0.9", plan("validation.relations", ["accuracy > 0.9"])),
        Refused("metrics", plan("validation.relations", ["accuracy > 0.999"])),
    ],
    "claims.*.metric": Refused("plan", claim(metric="undeclared")),
    "claims.*.value": Shown("claimed 0.125", claim(value=0.125)),
    "claims.*.tolerance": Shown("+/- 0.75", claim(tolerance=0.75)),
    "claims.*.relative": Shown("+/- 0.45", claim(tolerance=None, relative=0.9)),
    "claims.*.source": Harmless("It is a remark, which no verdict repeats.", claim(source="p. 3")),
}

TERMS = {
    "name": Shown("dataset mmlu", {"terms": {"name": "mmlu"}}),
    "ciphertext": Shown(
        f"dataset: sha256 {OTHER}", both("ciphertext", OTHER) | seen({"ciphertext": OTHER})
    ),
    "data.size": Harmless(A_BOUND, both("data.size", more)),
    "data.files": Shown("data: public, not held out", both("data.files", 0)),
    "signers": Refused("plan", {"terms": {"signers": [KEYS["other-evaluator"].public.id]}}),
    "min_level": Harmless(
        "The level is derived from the evidence, and shown.", {"terms": {"min_level": "simulated"}}
    ),
    "site_kinds": Refused("within-terms", {"terms": {"site_kinds": ["centre"]}}),
    "max_runs": [
        Refused("within-terms", {"terms": {"max_runs": 1}, "release": {"number": 2}}),
        Harmless("An audit shows it beside every run.", {"terms": {"max_runs": 1000}}),
    ],
    "allow": Shown("active swap", {"terms": {"allow": ["swap"]}, "prolog": {"swap": True}}),
    "broker": Refused("key-release", {"terms": {"broker": KEYS["other-broker"].public.id}}),
    "key_holder": Shown("that is what their terms say", {"terms": {"key_holder": "evaluator"}}),
    "salt": Harmless("It only keeps a digest from being guessed.", {"terms": {"salt": "0" * 32}}),
}

BURIED = "the node signed the score accuracy = 0.9861"
RECORD = {
    "run": Refused("ledger", {"record": {"run": 2}}),
    "admitted": Refused("ledger", {"record": {"admitted": False}}),
    "policy": Refused("outcome", {"record": {"policy": OTHER}}),
    "stop": Shown(BURIED, {"stop": "cancelled"}),
    "stop.reason": Shown(BURIED, {"stop": "dataset-revoked"}),
    "stop.detail": Shown(
        "Why the run was stopped",
        {"stop": "cancelled", "record": {"stop.detail": "asked", "summary.detail": "asked"}},
    ),
    "job": Refused("within-terms", {"job": None, **lacking(Member.SCHEDULER_CONFIG)}),
    "job.scheduler": Refused("same-job", {"job": {"scheduler": "simulator"}}),
    "job.id": Refused("same-job", {"job": {"id": "999"}}),
    "job.state": Shown(BURIED, {"job": {"state": "NODE_FAIL"}}),
    "job.exit_code": Shown(BURIED, {"job": {"exit_code": "1:0"}}),
    "job.partition": Refused("within-policy", {"job": {"partition": "debug"}}),
    **{
        f"job.{name}": [
            Refused("within-policy", {"job": {name: "x"}, "policy": {listed: ["y"]}}),
            Harmless(SCHEDULERS_WORD, {"job": {name: "x"}}),
        ]
        for name, listed in {
            "account": "accounts",
            "qos": "qos",
            "reservation": "reservations",
        }.items()
    },
    "job.node": Refused("same-job", {"job": {"node": "elsewhere"}}),
    "job.exclusive": Refused("exclusive", {"job": {"exclusive": False}}),
    "job.sharing": Harmless(SCHEDULERS_WORD, {"job": {"sharing": "anything"}}),
    "job.config": Refused("scheduler", {"job": {"config": OTHER}}),
    "summary.outcome": misstated("outcome", "failed"),
    "summary.reason": misstated("reason", "cancelled"),
    "summary.detail": misstated("detail", "anything"),
    "summary.level": misstated("level", "operator"),
    "summary.runtime": misstated("runtime", None),
    "summary.runtime.name": misstated("runtime.name", "namespaces"),
    "summary.runtime.version": misstated("runtime.version", "9"),
    "summary.images.*.digest": misstated("images.model.digest", OTHER),
    "summary.images.*.uid": misstated("images.model.uid", more),
    "summary.probes.*.id": misstated("probes.0.id", "other"),
    "summary.probes.*.target": misstated("probes.0.target", "other"),
    "summary.probes.*.result": misstated("probes.0.result", "open"),
    "summary.probes.*.error": misstated("probes.0.error", "other"),
    "summary.counts": misstated("counts", None),
    **{
        f"summary.counts.{name}": misstated(f"counts.{name}", more)
        for name in ("sent", "answered", "refused", "too_large", "over_budget", "failed")
    },
    "summary.wipe": misstated("wipe", None),
    "summary.wipe.receipt": misstated("wipe.receipt", OTHER),
    "summary.wipe.clean": misstated("wipe.clean", False),
    "summary.metrics": misstated("metrics.accuracy", 1),
    "members": [
        Refused("members", {"record": lambda record: record["members"].pop(Member.RESULTS)}),
        Shown(BURIED, lacking(Member.RESULTS)),
        Shown("may have signed a score", lacking(Member.RUN, Member.RESULTS)),
    ],
}

CLASSED = {v1.Plan: PLAN, v1.Terms: TERMS, v1_record.Record: RECORD}


def ours(**changes):
    """The relay is a folder on the site's base image, as version 2 has it."""
    image = plan("relay.image", lambda blob: blob | {"kind": "folder"} | changes)
    return image | seen(on_base("relay"))


def further_part(role, name):
    """A service or the sandbox. They share the model's code, so these are the same few changes."""
    folder = {"kind": "folder", "digest": OTHER, "size": 10240, "files": 1}

    def edit(path, value):
        return further({f"{role}.{path}": value})

    return {
        "name": Refused("plan", edit("name", "model")),
        "role": Refused("plan", edit("role", "harness")),
        "label": Shown(f"{name} label: gpt-9", edit("label", "gpt-9")),
        "image.digest": Refused("images", edit("image.digest", OTHER)),
        "image.kind": Refused("containers", edit("image.kind", "folder")),
        "image.manifest": Refused("plan", edit("image.manifest", OTHER)),
        "image.size": Harmless(A_BOUND, edit("image.size", more)),
        "image.files": Harmless(A_BOUND, edit("image.files", more)),
        "workdir": Shown(f"{name}'s working folder", edit("workdir", "/x")),
        "env": Shown(f"{name}'s environment", edit("env", {"MODE": "easy"})),
        **{
            f"inputs.*.{field}": Refused("images", edit("inputs", {"w": folder}))
            for field in (*folder, "manifest")
        },
    }


FURTHER = {
    **{f"service.{path}": case for path, case in further_part("service", SERVICE).items()},
    **{f"sandbox.{path}": case for path, case in further_part("sandbox", "sandbox").items()},
    "service.command": Shown("was: cat /x", further({"service.command": ["cat", "/x"]})),
    "service.routes": Shown("GET /labels", further({"service.routes": ["GET /labels"]})),
    "service.ready": Shown("asked for /reset", further({"service.ready": ["/reset"]})),
    "service.port": Shown("port 9001", further({"service.port": 9001})),
    "service.startup_seconds": Shown("within 7 s", further({"service.startup_seconds": 7})),
    "service.gpus": Refused("plan", further({"service.gpus": 1})),
    **{
        f"service.offered{path}": Refused("plan", further({"service.offered": OFFERED}))
        for path in ("", ".recipient", ".results", ".log")
    },
    "sandbox.command": Refused("plan-rules", further({"sandbox.command": ["sh"]})),
    **{
        f"sandbox.limits.{name}": Shown(f"{name} {n}", further({f"sandbox.limits.{name}": n}))
        for name, n in {
            "at_once": 7,
            "command_seconds": 7,
            "processes": 77,
            "memory": 7**11,
            "disk": 7**9,
            "output_bytes": 7777,
        }.items()
    },
}
SEALED = {"terms": OTHER, "ciphertext": OTHER, "extent": {"size": 1, "files": 1}}
MICROVM = {
    "": [
        Shown("QEMU 7.2.0 under emulation, booted", in_microvm()),
        Refused("containers", in_microvm(observe={"microvm": None})),
    ],
    ".kernel.kind": Refused("plan", in_microvm({"kernel.kind": "sif"})),
    ".kernel.digest": Refused("images", in_microvm({"kernel.digest": BASE})),
    ".kernel.manifest": Refused("images", in_microvm({"kernel.manifest": BASE})),
    **{
        f".kernel.{name}": Harmless(
            "it only bounds what the node unpacks", in_microvm({f"kernel.{name}": 77777})
        )
        for name in ("size", "files")
    },
    **{
        f".{name}": Shown(f"{name} {value}", in_microvm({name: value}))
        for name, value in {"memory": 7**11, "disk": 7**9, "cpus": 7, "boot_seconds": 77}.items()
    },
    ".snapshot": Refused("plan-rules", in_microvm({"snapshot": True})),
}
# Only the program under test may have one, so its other fields do not matter elsewhere.
NO_MICROVM = {
    role: Refused("plan-rules", further({f"{role}.microvm": MACHINE}))
    for role in ("harness", "relay", "service", "sandbox")
}
# What version 2 adds or changes. It has the fields above too, in its lists.
VERSION_2 = {
    "plan.sealed.*.name": Refused("plan", plan("sealed", [SEALED | {"name": "weights"}])),
    **{
        f"plan.{role}.{field}": Refused("plan", plan(f"{role}.{field}", "judge"))
        for role in ROLES
        for field in ("name", "role")
    },
    **{
        f"plan.{role}.label": Shown(f"{role} label: gpt-9", plan(f"{role}.label", "gpt-9"))
        for role in ROLES
    },
    **{
        f"plan.{role}.image.manifest": Refused("plan", plan(f"{role}.image.manifest", OTHER))
        for role in ("model", "harness")
    },
    **{
        f"plan.{role}.workdir": Shown("set it to: /inputs/w", plan(f"{role}.workdir", "/inputs/w"))
        for role in ("model", "harness")
    },
    "plan.resources.gpus": [
        Shown("1 x NVIDIA H100", with_gpus()),
        Refused("gpus", plan("resources.gpus", 1)),
    ],
    **{f"plan.{path}": case for path, case in FURTHER.items()},
    **{f"plan.model.microvm{path}": case for path, case in MICROVM.items()},
    **{f"plan.{role}.microvm{path}": c for role, c in NO_MICROVM.items() for path in MICROVM},
    "plan.shard": [
        Shown("covers only part of the items", as_shard(1)),
        Refused("metrics", as_shard(1) | {"run": {}}),
    ],
    "plan.shard.set": Shown(
        "Verify the folder of all shards", as_shard(1, set="1" * 32)
    ),  # test_shard_sets.py shows that a folder with another set's shard fails
    "plan.shard.number": [Shown("shard 2 of 2", as_shard(2)), Refused("plan", as_shard(3))],
    "plan.shard.total": Shown("shard 1 of 9", as_shard(1, total=9)),
    "plan.shard.attempt": Shown("attempt 7", as_shard(1, attempt=7)),
    "terms.max_bits": Refused(
        "within-terms", {"terms": {"max_bits": 13}, "versions": {"terms": 2}}
    ),
    "terms.require": Refused(
        "properties", {"terms": {"require": ["cleared-memory"]}, "versions": {"terms": 2}}
    ),
    "terms.node_releases": [
        Refused("within-terms", {"terms": {"node_releases": [OTHER]}, "versions": {"terms": 2}}),
        Shown(
            f"node release: sha256 {OTHER}",
            {
                "terms": {"node_releases": [OTHER]},
                "versions": {"terms": 2},
                "prolog": {"code": OTHER},
            },
        ),
    ],
    "terms.endorsement_keys": Refused(
        "properties", {"terms": {"endorsement_keys": [OTHER]}, "versions": {"terms": 2}}
    ),
    "plan.metrics.*.pattern": [
        Shown("It read: accuracy by best (.*)", metric(pattern="best (.*)")),
        Refused(
            "plan-rules",
            {"plan": metric(pattern="(.)")["plan"] | {"harness.env": {"HELDOUT_BUILTIN": "{}"}}},
        ),
    ],
    "plan.limits.reply_bytes": Shown("reply_bytes 1234", plan("limits.reply_bytes", 1234)),
    # test_offer_evidence.py changes these in a plan that has an offer.
    **{
        f"plan.model.offered{path}": Refused("plan", plan("model.offered", OFFERED))
        for path in ("", ".recipient", ".results", ".log")
    },
    "plan.relay.workdir": Refused("plan-rules", plan("relay.workdir", "/tmp")),
    "plan.relay.image.manifest": Refused("images", ours(manifest=OTHER)),
    **{
        f"plan.{role}.inputs.*.manifest": [
            Refused("images", with_input(role, manifest=OTHER)),
            Refused("plan", with_input(role, manifest=None)),
            Shown(f"{role} input w manifest: sha256 {MANIFEST}", with_input(role)),
        ]
        for role in ("model", "harness")
    },
    "plan.relay.inputs.*.manifest": Refused("plan-rules", with_input("relay")),
    **{
        f"plan.{role}.image.kind": [
            Refused("containers", plan(f"{role}.image.kind", "folder")),
            Shown(
                f"base image: sha256 {BASE}",
                plan(f"{role}.image.kind", "folder") | seen(on_base(role)),
            ),
        ]
        for role in ROLES
    },
    "record.summary.runtime.base_image": misstated("runtime.base_image", OTHER),
}
IN_VERSION = {
    1: {f"{k.KIND}.{path}": c for k, table in CLASSED.items() for path, c in table.items()}
}
IN_VERSION[2] = IN_VERSION[1] | VERSION_2


def paths(annotation, path=""):
    """The path of each field. A table that may be absent counts as a field too."""
    if isinstance(annotation, type) and issubclass(annotation, Format):
        fields = [(name, f) for name, f in annotation.model_fields.items() if not f.exclude]
        return [p for name, f in fields for p in paths(f.annotation, f"{path}.{name}".lstrip("."))]
    inner = get_args(annotation)
    if get_origin(annotation) in (dict, list):
        within = paths(inner[-1], f"{path}.*")
        return [path] if within == [f"{path}.*"] else within
    if type(None) in inner:
        return list(dict.fromkeys([path, *(p for each in inner for p in paths(each, path))]))
    return [path]


@pytest.mark.parametrize("kind", CLASSED, ids=lambda kind: kind.KIND)
def test_every_field_is_classed(kind):
    assert set(paths(kind)) == set(CLASSED[kind])


def flat_paths(plan_format):
    """A plan's paths, with its lists laid out as the hooks see them."""
    found = {"model"}  # it may be absent
    renamed = {"sealed.*.terms": "terms", "sealed.*.ciphertext": "ciphertext"}
    for path in set(paths(plan_format)) - {"containers"}:
        found.add(renamed.get(path, path.replace("sealed.*.extent", "data")))
    [listed] = get_args(plan_format.model_fields["containers"].annotation)
    for part in get_args(get_args(listed)[0]):
        found |= set(paths(part, part.__name__.lower()))
    return found


def test_every_field_of_version_2_is_classed():
    fields = {f"plan.{path}" for path in flat_paths(Plan)}
    fields |= {f"{kind.KIND}.{path}" for kind in (Terms, Record) for path in paths(kind)}
    assert fields == set(IN_VERSION[2])


def test_a_new_field_is_found_at_any_depth():
    class WiderLimits(Limits):
        disk: int = 0

    class WiderPlan(Plan):
        limits: WiderLimits
        judges: dict[str, Terms] | None = None

    new = flat_paths(WiderPlan) - flat_paths(Plan)
    assert {"limits.disk", "judges", "judges.*.data.size"} <= new


def cases(outcome):
    return [
        pytest.param(version, case, id=f"version-{version}-{path}")
        for version, table in IN_VERSION.items()
        for path, classed in table.items()
        for case in (classed if isinstance(classed, list) else [classed])
        if isinstance(case, outcome)
    ]


def verdict(version, hooks):
    return Forged(frozen_run(version), **hooks).verdict()


def said(found):
    """The verdict's text, less its list of checks, where a reader would overlook a change."""
    before, _, rest = verdict_text.whole(found).partition("\nChecks:\n")
    return " ".join((before + rest.partition("\n\n")[2]).split())


@pytest.fixture(scope="module")
def unchanged():
    return {version: verdict(version, {}) for version in IN_VERSION}


@pytest.mark.parametrize(("version", "case"), cases(Refused))
def test_the_change_is_refused(version, case):
    found = verdict(version, case.hooks)
    assert not found.verified
    assert next(check.id for check in found.checks if check.status == "failed") == case.check


@pytest.mark.parametrize(("version", "case"), cases(Shown))
def test_the_change_is_shown(version, case, unchanged):
    found = verdict(version, case.hooks)
    assert found.verified, found.checks
    assert case.words in said(found)
    assert case.words not in said(unchanged[version])


@pytest.mark.parametrize(("version", "case"), cases(Harmless))
def test_the_change_leaves_the_result_as_it_was(version, case, unchanged):
    found = verdict(version, case.hooks)
    for field in ("outcome", "metrics", "level", "site", "public", "key_holder", "calls"):
        assert getattr(found, field) == getattr(unchanged[version], field), case.reason
