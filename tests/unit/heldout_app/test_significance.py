"""The paired tests and the intervals agree with SciPy's."""

import random
from statistics import fmean

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn.metrics import f1_score

from heldout_app.evaluator.paired import distributions, items, significance
from heldout_app.evaluator.sweep import ranking
from heldout_node.harness import metrics

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
counts = st.integers(0, 30) | st.integers(0, 500_000)
numbers = st.integers(-10_000, 10_000).map(lambda n: n / 100)


def close(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-290)


@seeded
@given(counts, counts)
@example(250_000, 251_000)
def test_mcnemar_is_the_exact_binomial_test(gained, lost):
    expected = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert significance.of_marks(gained, lost, gained + lost + 5).p == close(expected)


@seeded
@given(counts, counts)
def test_the_harness_gives_wilsons_interval(right, wrong):
    assume(right + wrong)
    expected = stats.binomtest(right, right + wrong).proportion_ci(method="wilson")
    assert metrics._wilson(right, right + wrong)[1:] == pytest.approx(tuple(expected), abs=1e-9)


@seeded
@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 3000))
@example(0, 0, 20)
def test_each_end_of_tangos_interval_is_where_the_score_test_rejects(gained, lost, same):
    """SciPy lacks this interval, so its optimiser fits the counts, and Pearson's test judges."""
    seen = np.array([gained, lost, same])
    found = significance.of_marks(gained, lost, int(seen.sum()))
    assert -1 < found.low < found.difference < found.high < 1
    for gap in (found.low, found.high):

        def shares(losing, gap=gap):
            return np.array([losing + gap, losing, 1 - 2 * losing - gap])

        fit = optimize.minimize_scalar(
            lambda losing: -special.xlogy(seen, shares(losing)).sum(),
            bounds=(max(0, -gap), (1 - gap) / 2),
            options={"xatol": 1e-12},
        )
        test = stats.chisquare(seen, shares(fit.x) * seen.sum(), ddof=1)
        assert test.pvalue == pytest.approx(0.05, abs=1e-4)


@seeded
@given(st.lists(st.tuples(numbers, numbers), min_size=2, max_size=60))
def test_means_get_the_paired_t_test(pairs):
    first, second = zip(*pairs, strict=True)
    assume(np.std(np.subtract(second, first)) > 1e-3 and not {*first, *second} <= {0, 1})
    found, expected = significance.of_means(first, second), stats.ttest_rel(second, first)
    assert found.p == close(expected.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()), abs=1e-8)


@seeded
@given(st.floats(-40, 40), counts)
def test_students_distribution_for_any_number_of_items(t, more):
    assert distributions.t_tails(t, more + 1) == close(2 * stats.t.sf(abs(t), more + 1))
    assert distributions.t_quantile(more + 1) == close(stats.t.ppf(0.975, more + 1))


@pytest.mark.parametrize(("second", "p"), [([2.0, 3.0], 1), ([2.5, 3.5], 0.5)])
def test_a_constant_difference_is_not_taken_for_certainty(second, p):
    assert significance.of_means([2.0, 3.0], second).p == pytest.approx(p)


@settings(seeded, max_examples=10)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=3, max_size=8))
def test_macro_f1_gets_the_exact_permutation_test(rows):
    truths, a, b = zip(*rows, strict=True)

    def f1(guesses):
        return items.macro_f1(list(zip(truths, map(int, guesses), strict=True)))

    sides = (list(zip(truths, side, strict=True)) for side in (a, b))
    found = significance.by_resampling(items.macro_f1, *sides)
    first, second = (f1_score(truths, g, labels=list({*truths}), average="macro") for g in (a, b))
    assert found.difference == pytest.approx(second - first)
    expected = stats.permutation_test(
        (a, b), lambda x, y: round(f1(y) - f1(x), 12), permutation_type="samples"
    )
    assert found.p == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("seed", range(3))
def test_resampling_agrees_with_scipys_within_its_own_noise(seed):
    draws = random.Random(seed)
    first = [draws.gauss(0, 5) for _ in range(60)]
    second = [value + draws.gauss(0.2, 1) for value in first]
    gaps, found = np.subtract(second, first), significance.by_resampling(fmean, first, second)
    ends = stats.bootstrap((gaps,), np.mean, method="percentile", rng=seed).confidence_interval
    assert (found.low, found.high) == pytest.approx(tuple(ends), abs=0.03)
    test = stats.permutation_test((gaps,), np.mean, permutation_type="samples", rng=seed)
    assert found.p == pytest.approx(test.pvalue, abs=0.04)


def test_the_harness_gives_the_percentile_bootstrap():
    """One end is off by about 0.09 standard errors by chance, and a 90% interval's by 0.31."""
    offsets = []
    for seed in range(20):
        sample = np.random.default_rng(seed).normal(size=40)
        theirs = stats.bootstrap((sample,), np.mean, method="percentile", rng=seed)
        ours = metrics._bootstrap(fmean, sample.tolist())[1:]
        offsets.append(np.subtract(ours, theirs.confidence_interval) / theirs.standard_error)
    assert np.mean(offsets, axis=0) == pytest.approx([0, 0], abs=0.07)


@seeded
@given(st.lists(numbers, min_size=2, max_size=9, unique=True))
def test_a_sweeps_interval_over_seeds_is_students_and_widens_that_over_items(scores):
    expected = tuple(stats.ttest_1samp(scores, 0).confidence_interval())
    for own in ([], [(score - 1e-4, score + 1e-4) for score in scores]):
        [found] = ranking.rank({"a": scores}, "higher", {"a": own})
        assert (found.low, found.high) == pytest.approx(expected, abs=1e-8)


def test_equal_scores_never_get_an_interval_of_no_width():
    own = {"a": [(0.3, 0.7)] * 3, "b": [None] * 3, "c": [(0.0, 0.0)]}
    found = ranking.rank({"a": [0.5] * 3, "b": [0.4] * 3, "c": [0.0]}, "higher", own)
    assert [(s.low, s.high) for s in found] == [(0.3, 0.7), (None, None), (None, None)]
