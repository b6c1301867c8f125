"""What both adapters write: metrics with their intervals, items, and a shard's counts."""

import json

import pytest
from scipy.stats import binomtest

import stock_tools
from heldout import shipped

results = stock_tools.modules("lm-eval", "heldout_results").heldout_results


def write(out, marks, names=("acc", "acc_low", "acc_high"), value=None, **env):
    value = sum(marks) / len(marks) if value is None else value
    result = results.mean_of(value, dict(enumerate(marks, 1)))
    scored = results.Scored({"acc": result}, {n: {} for n in range(1, len(marks) + 1)})
    results.write(out, scored, lambda key: [key], env | {"HELDOUT_METRICS": json.dumps(names)})
    return json.loads((out / ("counts.json" if env else "metrics.json")).read_bytes())


def test_both_adapters_hold_the_same_file():
    ours, theirs = shipped.CONTAINERS.glob("*/heldout_results.py")
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(("right", "of"), [(0, 1), (0, 7), (7, 8), (12, 12), (431, 1000)])
def test_a_share_gets_wilsons_interval(tmp_path, right, of):
    low, high = binomtest(right, of).proportion_ci(method="wilson")
    found = write(tmp_path, [True] * right + [0.0] * (of - right))
    assert found == pytest.approx({"acc": right / of, "acc_low": low, "acc_high": high})
    assert 0 <= found["acc_low"] <= found["acc"] <= found["acc_high"] <= 1


def test_another_mean_gets_a_bootstrap_interval_and_only_its_declared_ends(tmp_path):
    found = write(tmp_path, [0.25, 0.75] * 50, ["acc", "acc_high"])
    assert found == pytest.approx({"acc": 0.5, "acc_high": 0.5 + 1.96 * 0.025}, abs=0.01)


def test_a_figure_that_is_not_its_items_mean_has_no_marks_and_no_interval(tmp_path):
    assert write(tmp_path, [0, 1], ["acc"], value=0.7) == {"acc": 0.7}
    assert [item["metrics"] for item in stock_tools.items(tmp_path)] == [{}, {}]
    with pytest.raises(results.Failed, match="Remove acc_low and acc_high"):
        write(tmp_path, [0, 1], value=0.7)


def test_a_shard_writes_counts_and_only_of_a_share(tmp_path):
    assert write(tmp_path, [1, 0, 1], HELDOUT_SHARD="1") == {"acc": {"right": 2, "of": 3}}
    for marks, value in ([1, 0.5], None), ([1, 0], 0.7):
        with pytest.raises(results.Failed, match="cannot be combined across shards"):
            write(tmp_path, marks, value=value, HELDOUT_SHARD="1")


@pytest.mark.parametrize("total", [1, 2, 3, 7])
def test_items_are_dealt_out_in_turn_across_tasks(total):
    for shard in range(1, total + 1):
        env = {"HELDOUT_SHARD": str(shard), "HELDOUT_SHARDS": str(total)}
        tasks = [(0, 4), (4, 1), (5, 6)]
        own = [first + n for first, size in tasks for n in results.share(first, size, env)]
        assert own == [n for n in range(11) if n % total + 1 == shard]
