"""What a verifier and an audit make of shards that were signed by hand."""

import json
import random

import pytest
from scipy.stats import binomtest

from books import audit_both_ways
from forge import KEYS, Forged, frozen_run, lacking
from further_forge import as_shard
from heldout import archive, shards, statements
from heldout.audit.auditor import Asked
from heldout.audit.shard_sets import Attempt, ShardSets
from heldout.encoding import sha256
from heldout.errors import ReasonError
from heldout.formats.plan import Metric, Plan
from heldout.formats.record import Member
from heldout.formats.shard import Share
from heldout.verdict import result, shard_set
from heldout.verdict.metric_bits import metric_bits
from heldout_cli.output import verdict_text
from heldout_node.runner import outputs

TWO_SIGNERS = {"signers": [KEYS[name].public.id for name in ("evaluator", "other-evaluator")]}


def examined(hooks):
    forged = Forged(frozen_run(2), **{"terms": TWO_SIGNERS} | hooks)
    digests = {name: sha256(data) for name, data in forged.members.items()}
    return result.check_run(forged.members, digests, forged.trust)


def combined(*all_hooks):
    checked = (shard_set.Checked.of(*examined(hooks)) for hooks in all_hooks)
    return shard_set.combine({f"{n}.zip": each for n, each in enumerate(checked)})


def fault(verdict):
    assert not verdict.verified and not verdict.metrics
    return next(f"{c.id}: {c.detail}" for c in verdict.checks if c.status == "failed")


def test_the_score_is_that_of_all_items_and_not_the_mean_of_the_shards():
    claim = {"claims": {"c": {"metric": "accuracy", "value": 0.1, "tolerance": 0.01}}}
    one, two = as_shard(1, 1, 1, claim), as_shard(2, 0, 9, claim, attempt=2)
    whole = combined(two, one)
    assert (whole.verified, whole.metrics, whole.level) == (True, {"accuracy": 0.1}, "centre")
    assert [claim.status for claim in whole.claims] == ["within"] and not examined(one)[0].claims
    assert [caution.id for caution in whole.cautions] == ["repeated-shards"]
    said = " ".join(verdict_text.whole(whole).split())
    assert "shard 2 of 2: run 1, attempt 2, accuracy 0 of 9" in said
    assert "only an audit shows them all" in said


def test_the_weakest_shard_gives_the_level():
    weaker = as_shard(2) | {"prolog": {"level": "operator"}}
    low = {"terms": TWO_SIGNERS | {"min_level": "simulated"}}
    assert combined(as_shard(1) | low, weaker | low).level == "operator"


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (None, "each-shard-once: shard 2 of 2 is missing"),
        (as_shard(1, attempt=2), "each-shard-once: shard 1 is repeated, in 0.zip and 1.zip"),
        (as_shard(2) | lacking(Member.RECEIPT), "shard 2 has no score, since 1.zip ended with"),
        (as_shard(2, set="1" * 32), "one-set: 1.zip is of another evaluation"),
        (as_shard(2, total=3), "one-set: "),
        (as_shard(2, plan={"model.env": {"MODE": "easy"}}), "one-set: "),
        (as_shard(2) | {"signers": {"plan": "other-evaluator"}}, "one-set: "),
        ({}, "one-set: 1.zip is no shard"),
        (as_shard(2) | {"signers": {"run": "stranger"}}, "shard-bundles: 1.zip: run-statement"),
    ],
)
def test_a_set_with_a_defect_has_no_score(second, said):
    assert said in fault(combined(as_shard(1), *([] if second is None else [second])))


def test_an_empty_folder_does_not_verify():
    assert "no bundle" in fault(shard_set.combine({}))


@pytest.mark.parametrize(
    ("hooks", "said"),
    [
        (as_shard(1, run={"metrics": {"accuracy": 1}}), "do not follow from the shard's counts"),
        (as_shard(1, run={"shares": {}}), "not those that the plan calls for"),
        (as_shard(1, plan={"shard": None}), "not those that the plan calls for"),
        (as_shard(1, plan={"limits.calls": 3}), "more items than limits.calls"),
        (as_shard(1, 5, 4), "more items are right than there are"),
        (as_shard(1, plan={"metrics.accuracy.max": 100}), "plan-rules: "),
        (as_shard(1, plan={"metrics.accuracy.pattern": "(.)"}), "plan-rules: "),
        (as_shard(1, plan={"validation.relations": ["accuracy > 0"]}), "plan-rules: "),
        (
            as_shard(1) | {"terms": {"max_bits": 64}, "versions": {"terms": 2}},
            "can carry 65 bits",
        ),
    ],
)
def test_one_shard_with_a_defect_does_not_verify(hooks, said):
    assert said in fault(examined(hooks)[0])


def audited(*all_hooks):
    sets, cautions = ShardSets(), []
    for hooks in all_hooks:
        attempt = Attempt.of(examined(hooks)[1])
        cautions.append([caution.id for caution in sets.add(attempt)] if attempt else [])
    return sets.close(), cautions


def test_an_audit_counts_the_first_score_of_each_shard_whatever_its_attempt_says():
    crashed = as_shard(1, run={"reason": "harness-crashed", "metrics": {}, "shares": {}})
    [found], cautions = audited(crashed, as_shard(1, 0, attempt=9), as_shard(1, 4), as_shard(2, 2))
    assert found.metrics == {"accuracy": 0.25}
    assert cautions == [[], [], ["shard-not-counted"], []]


def test_an_audit_with_workers_counts_a_shard():
    forged = Forged(frozen_run(2), **as_shard(1))
    [found] = audit_both_ways(forged.export(), forged.trust, Asked()).datasets[0].shard_sets
    assert found.counted == [1]


def test_a_score_that_was_buried_still_counts_and_is_unconfirmed():
    buried = as_shard(1, 0) | lacking(Member.RESULTS)
    [found], _ = audited(buried, as_shard(1, 4, attempt=2), as_shard(2, 2))
    assert (found.metrics, found.unconfirmed_metrics) == ({}, {"accuracy": 0.25})
    assert "UNCONFIRMED accuracy = 0.25" in found.in_words()


def test_an_audit_joins_no_shards_of_different_plans():
    found, _ = audited(as_shard(1), as_shard(2, plan={"model.env": {"MODE": "easy"}}))
    assert [each.metrics for each in found] == [{}, {}]


def test_the_interval_is_wilsons_over_all_items():
    chance = random.Random(0)
    declared = dict.fromkeys(("a/b", "a/b_low", "a/b_high"), Metric(min=0, max=1, decimals=10))
    for _ in range(50):
        sizes = [chance.randrange(1, 50), 0, chance.randrange(50)]
        parts = [{"a/b": Share(right=chance.randint(0, of), of=of)} for of in sizes]
        test = binomtest(sum(part["a/b"].right for part in parts), sum(sizes))
        expected = (test.statistic, *test.proportion_ci(method="wilson"))
        found = shards.metrics_of(parts, declared)
        assert tuple(found.values()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        (None, "metrics-missing"),
        ({"accuracy": 0.5}, "metrics-invalid"),
        ({"accuracy": {"right": 0.5, "of": 1}}, "metrics-invalid"),
        ({"accuracy": {"right": 1, "of": 100_001}}, "metrics-out-of-range"),
        ({"accuracy": {"right": 1, "of": 1}, "other": {}}, "metrics-undeclared"),
    ],
)
def test_the_runner_takes_only_counts_that_the_plan_bounds(tmp_path, counts, reason):
    plan = statements.unverified(Plan, Forged(frozen_run(2), **as_shard(1)).members[Member.PLAN])
    assert metric_bits(plan) == 65
    if counts:
        (tmp_path / "counts.json").write_text(json.dumps(counts))
    with pytest.raises(ReasonError) as caught:
        outputs.read_shares(archive.scan(tmp_path), plan)
    assert caught.value.code == reason
