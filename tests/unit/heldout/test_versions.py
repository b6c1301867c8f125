"""A plan's version decides all of its run, and one version never passes for another."""

import json
import re
from pathlib import Path

import pytest

import heldout_node
from forge import KEYS, MANIFEST, OTHER, Forged, frozen_run, lacking, on_base, seen, with_input
from heldout import archive, layout, manifest, statements
from heldout.crypto import dsse
from heldout.errors import EvidenceError
from heldout.formats import node, plan, record
from heldout.formats.ledger import Entry, Event
from heldout.formats.plan import Plan
from heldout.formats.record import Member
from heldout.formats.v1 import words
from heldout.formats.v1.convert import STATEMENTS, NeedsLaterVersion
from heldout.reasons import REASONS
from heldout.verdict import programs
from heldout.verdict.requirements import Demands
from heldout.verdict.verifier import first_failed
from heldout_images import readers

OURS = {name: next(iter(known)) for name, known in programs.OUR_CODE.items()}
NOT_OURS = "its image was the evaluator's choice"


def failure(verdict):
    failed = first_failed(verdict.checks)
    return failed and f"{failed.id}: {failed.detail}"


def plan_of(version, **hooks):
    return statements.unverified(Plan, Forged(frozen_run(version), **hooks).members[Member.PLAN])


@pytest.mark.parametrize(("version", "other"), [(1, 2), (2, 1)])
@pytest.mark.parametrize(
    ("statement", "check", "more"),
    [
        ("request", "key-request", {}),
        ("release", "key-release", {}),
        ("denial", "key-denial", {"without": (Member.RELEASE, Member.RUN, Member.RESULTS)}),
        ("run", "run-statement", {}),
        ("record", "outcome", {}),
    ],
)
def test_a_statement_of_another_version_than_its_plan_is_refused(
    version, other, statement, check, more
):
    assert Forged(frozen_run(version), **more).verdict().verified
    mixed = Forged(frozen_run(version), versions={statement: other}, **more).verdict()
    assert failure(mixed).startswith(check)
    assert f"of version {other}, and its plan is of version {version}" in failure(mixed)


def test_a_node_that_could_not_read_the_plan_may_say_so_in_version_1():
    unread = dict.fromkeys(("plan", "request", "release", "results", "counts"))
    hooks = {"run": unread | {"reason": "spool-error", "metrics": {}}, "versions": {"run": 1}}
    gone = lacking(Member.REQUEST, Member.RELEASE, Member.RESULTS)
    verdict = Forged(frozen_run(2), **hooks, **gone).verdict()
    assert (verdict.verified, verdict.reason) == (True, "spool-error")


def test_a_later_version_is_refused_with_both_named():
    verdict = Forged(frozen_run(2), versions={"record": 3}).verdict()
    assert re.search(r"record:v3.* reads .*record:v1 and .*record:v2\. Upgrade", failure(verdict))


@pytest.mark.parametrize(("version", "claimed"), [(1, 2), (2, 1), (1, 1)])
def test_a_plan_cannot_claim_a_version_in_its_own_fields(version, claimed):
    verdict = Forged(frozen_run(version), plan={"version": claimed}).verdict()
    assert "only the predicate type" in failure(verdict)


@pytest.mark.parametrize(
    "hooks",
    [
        {"plan": {"model.label": "x"}},
        with_input("model", manifest=MANIFEST),
        seen({"runtime.base_image": OTHER}),
    ],
)
def test_version_1_has_none_of_the_later_fields(hooks):
    assert "Extra inputs" in failure(Forged(frozen_run(1), **hooks).verdict())


@pytest.mark.parametrize("member", ["terms", "plan", "request", "release", "run", "record"])
def test_reading_and_writing_version_1_leaves_the_released_bytes(member):
    envelope = frozen_run().members[f"{member}.json"]
    kinds = {
        k.KIND: k for m in (node, plan, record) for k in vars(m).values() if hasattr(k, "KIND")
    }
    kind = kinds[{"request": "key-request"}.get(member, member)]
    again = statements.sign(KEYS["job"], statements.unverified(kind, envelope))
    assert dsse.split(again)[0] == dsse.split(envelope)[0]
    assert kinds.keys() == STATEMENTS.keys()


def test_what_version_1_cannot_say_is_not_dropped():
    labelled = plan_of(2, plan={"model.label": "x"}).model_copy(update={"version": 1})
    with pytest.raises(NeedsLaterVersion, match=r"model\.label"):
        statements.sign(KEYS["evaluator"], labelled)


def test_every_reason_of_version_1_still_has_its_words():
    assert REASONS.keys() >= words.REASONS


def test_a_leaf_is_made_of_the_stored_bytes():
    event = Event(kind="revoked", time=1, ciphertext=OTHER, terms=OTHER, run=None)
    entry = Entry.new(0, "0" * 32, event)
    spaced = Entry.load(0, "0" * 32, json.dumps(json.loads(entry.stored)).encode())
    assert spaced.event == event and spaced.leaf() != entry.leaf()
    assert Entry.parse(entry.as_json()).leaf() == entry.leaf()


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("one sealed input", lambda plan: plan["sealed"].append(plan["sealed"][0])),
        ("one sealed input", lambda plan: plan["sealed"].clear()),
        ("containers must be", lambda plan: plan["containers"].pop(1)),
        ("containers must be", lambda plan: plan["containers"].insert(0, plan["containers"][0])),
        ("name of its own", lambda plan: plan["containers"][0].update(name="harness")),
    ],
)
def test_lists_that_this_release_cannot_run_are_refused(words, change):
    fields = plan_of(2).model_dump() | {"version": 2}
    change(fields)
    with pytest.raises(EvidenceError, match=words):
        Plan.parse(fields)


def test_a_container_that_the_plan_lacks_is_refused():
    def another(observed):
        [view] = observed["processes"]["model"][:1]
        apart = {kind: number + 10**6 for kind, number in view["namespaces"].items()}
        observed["processes"]["helper"] = [view | {"uids": [77], "namespaces": apart}]

    assert "no container named helper" in failure(Forged(frozen_run(2), **seen(another)).verdict())


def test_a_plan_gives_its_containers():
    on_node = {"plan": {"harness.network": "node", "resources.gpus": 2}}
    found = layout.containers(plan_of(2, **on_node))
    assert {name: (c.user, c.network, c.gpus) for name, c in found.items()} == {
        "model": (0, "model", 2),
        "relay": (1, "model", 0),
        "harness": (2, None, 0),
    }
    assert ["/data" in [b.target for b in c.binds] for c in found.values()] == [False, False, True]
    alone = layout.containers(plan_of(2, plan={"model": None, "resources.gpus": 1}))
    assert {name: (c.network, c.gpus) for name, c in alone.items()} == {
        "relay": ("harness", 0),
        "harness": ("harness", 1),
    }


@pytest.mark.parametrize("name", ["relay", "harness"])
def test_this_release_knows_its_own_code(name):
    digest = manifest.digest(archive.scan_image(Path(heldout_node.__file__).with_name(name)))
    assert digest in programs.OUR_CODE[name], f"put {digest} into programs.OUR_CODE[{name!r}]"


@pytest.mark.parametrize("name", readers.PACKAGES)
def test_this_release_knows_its_readers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path))
    digest = manifest.digest(archive.scan_image(readers.folder(name)))
    assert digest in programs.OUR_READERS[name], f"put {digest} into programs.OUR_READERS"


def with_ours(role, version=2, base=OTHER, **fields):
    """A run in which this container is a folder with our code's manifest."""

    def observe(observed):
        on_base(role, base=base)(observed)
        observed["copies"][role]["manifests"] = {"image": OURS[role]}

    plan = {f"{role}.image.kind": "folder", f"{role}.image.manifest": OURS[role]}
    plan |= {f"{role}.{name}": value for name, value in fields.items()}
    return Forged(frozen_run(version), plan=plan, **seen(observe))


def test_our_relay_is_recognised_and_another_is_not():
    ours = with_ours("relay").verdict(Demands(relay="builtin"))
    assert ours.verified and ours.programs["relay"].builtin
    assert NOT_OURS not in " ".join(ours.not_established)
    for version, why in [(1, "version 1 cannot show"), (2, "not heldout's own")]:
        theirs = Forged(frozen_run(version))
        assert NOT_OURS in " ".join(theirs.verdict().not_established)
        assert why in failure(theirs.verdict(Demands(relay="builtin")))


def test_our_code_counts_only_on_a_base_that_the_node_saw():
    assert "base image that was not observed" in failure(with_ours("relay", base=None).verdict())


@pytest.mark.parametrize(
    ("fields", "builtin"),
    [
        ({"env": {"HELDOUT_BUILTIN": "{}"}}, True),
        ({"env": {"HELDOUT_BUILTIN": "{}", "LD_PRELOAD": "/data/x.so"}}, False),
        ({"command": ["sh", "/data/x"]}, False),
        ({"workdir": "/data"}, False),
    ],
)
def test_the_built_in_harness_is_ours_only_unchanged(fields, builtin):
    forged = with_ours("harness", **fields)
    assert forged.verdict().programs["harness"].builtin == builtin
    assert forged.verdict(Demands(harness="builtin")).verified == builtin


def test_an_input_of_the_evaluators_makes_the_harness_theirs():
    hooks = with_input("harness")
    hooks["plan"] |= {"harness.image.kind": "folder", "harness.image.manifest": OURS["harness"]}
    plan = plan_of(2, **hooks)
    assert not programs.is_builtin(plan, plan.harness)


def test_only_our_readers_under_their_own_names_leave_the_harness_ours():
    plan = plan_of(2, **with_input("harness"))
    [blob], [xlsx] = plan.harness.inputs.values(), programs.OUR_READERS["xlsx"]

    def is_ours(role, name, digest):
        part = plan.parts()[role]
        image = part.image.model_copy(update={"manifest": OURS[role]})
        inputs = {name: blob.model_copy(update={"manifest": digest})}
        return programs.is_builtin(plan, part.model_copy(update={"image": image, "inputs": inputs}))

    assert is_ours("harness", "xlsx", xlsx)
    assert not is_ours("harness", "xlsx", OTHER)
    assert not is_ours("harness", "parquet", xlsx)
    assert not is_ours("relay", "xlsx", xlsx)


def test_the_whole_digest_covers_all_that_makes_a_model_and_not_its_label():
    def whole(**hooks):
        plan = plan_of(2, **hooks)
        return programs.whole_digest(plan, plan.model)

    changes = [{"model.image.digest": OTHER}, {"model.command": ["x"]}, {"model.env": {"A": "b"}}]
    changes.append({"model.workdir": "/x"})
    others = [whole(plan=change) for change in changes]
    others += [whole(**with_input("model")), whole(**with_input("model", manifest=OTHER))]
    assert len({whole(), *others}) == 7
    assert whole(plan={"model.label": "x", "name": "y", "harness.command": ["z"]}) == whole()
    pinned = Demands(model=whole())
    assert Forged(frozen_run(2)).verdict(pinned).verified
    changed = Forged(frozen_run(2), plan={"model.env": {"A": "b"}}).verdict(pinned)
    assert failure(changed).startswith("required-model")


def test_a_folder_is_pinned_by_either_of_its_digests():
    forged = Forged(frozen_run(2), **with_input("model"))
    for digest, met in [(OTHER, True), (MANIFEST, True), ("0" * 64, False)]:
        assert forged.verdict(Demands(model_inputs={"w": digest})).verified == met
